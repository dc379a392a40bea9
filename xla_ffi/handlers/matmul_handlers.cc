// The grouped products' FFI targets. Each takes the groups' bounds first, and its first result is
// scratch memory. matmul.h describes the arrays.
#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/handlers/handlers.h"
#include "xla_ffi/matmul/matmul.h"

namespace jax_ep {
namespace {

namespace ffi = xla::ffi;
using matmul::Activation;
using matmul::Problem;
using matmul::Product;
using Array = ffi::AnyBuffer;
using Result = ffi::Result<Array>;
using Sizes = std::initializer_list<int64_t>;

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

int size_of(const Array& array, size_t dimension) {
  require(dimension < array.dimensions().size(), "an array has too few dimensions");
  const int64_t size = array.dimensions()[dimension];
  require(0 < size && size <= INT32_MAX, "each dimension must be from 1 to 2**31 - 1");
  return size;
}

template <class T = void>
T* data_of(const Array& array, ffi::DataType type, Sizes shape) {
  const auto dimensions = array.dimensions();
  require(std::equal(shape.begin(), shape.end(), dimensions.begin(), dimensions.end()),
          "the arrays' shapes do not match");
  require(array.element_type() == type, "the arrays' dtypes do not match");
  const uintptr_t alignment = shape.size() == 1 ? 4 : 16;
  require(reinterpret_cast<uintptr_t>(array.untyped_data()) % alignment == 0,
          "an array is not aligned");
  return static_cast<T*>(array.untyped_data());
}

Array at(const ffi::RemainingArgs& arrays, size_t index) {
  require(index < arrays.size(), "there are too few operands");
  return *arrays.get<Array>(index);
}

Array at(const ffi::RemainingRets& arrays, size_t index) {
  require(index < arrays.size(), "there are too few results");
  return **arrays.get<Array>(index);
}

// A call may write into an earlier call's results, whose other groups' rows it leaves as they are.
// They are then its last operands, and have the addresses of its own results. Counts the others.
size_t count_read(const ffi::RemainingArgs& arrays, const Array& first_result) {
  size_t count = 0;
  while (count < arrays.size() && at(arrays, count).untyped_data() != first_result.untyped_data()) {
    ++count;
  }
  return count;
}

// What all targets have, and checked ways to add the rest.
struct Call : Problem {
  ffi::DataType type;

  Call(Product kind, const Array& all_bounds, const Array& rows, int result_width, Result& scratch)
      : Problem{}, type(rows.element_type()) {
    product = kind;
    is_float16 = type == ffi::F16;
    num_rows = size_of(rows, 0);
    num_groups = size_of(all_bounds, 0) - 1;
    depth = size_of(rows, 1);
    width = result_width;
    require(is_float16 || type == ffi::BF16, "the factors must be bfloat16 or float16");
    require(depth % 8 == 0 && width % 8 == 0, "the matrices' sides must be multiples of 8");
    require(num_groups > 0, "there must be a group");
    bounds = data_of<int32_t>(all_bounds, ffi::S32, {num_groups + 1});
    counter = data_of<uint32_t>(*scratch, ffi::U32, {1});
    left[0] = as_left(rows);
  }

  void* as_left(const Array& array) const { return data_of(array, type, {num_rows, depth}); }
  void* as_rows(const Array& array) const { return data_of(array, type, {num_rows, width}); }
  float* as_bias(const Array& array) const {
    return data_of<float>(array, ffi::F32, {num_groups, width});
  }
  void* as_matrices(const Array& array) const {
    return product == Product::kInputs ? data_of(array, type, {num_groups, width, depth})
                                       : data_of(array, type, {num_groups, depth, width});
  }

  // The first result says whether they are float32.
  void set_result(int index, const Array& array) {
    if (index == 0) has_float32_results = array.element_type() == ffi::F32;
    const ffi::DataType wanted = has_float32_results ? ffi::F32 : type;
    results[index] = product == Product::kWeights
                         ? data_of(array, wanted, {num_groups, depth, width})
                         : data_of(array, wanted, {num_rows, width});
  }

  // Returns how many projections it takes.
  size_t set_activation(int64_t number) {
    require(0 <= number && number < static_cast<int>(Activation::kNone), "unknown activation");
    activation = static_cast<Activation>(number);
    return has_gate(activation) ? 2 : 1;
  }
};

// The rest is a bias, or nothing.
Call outputs(Array bounds, Array rows, Array w, ffi::RemainingArgs rest, Result scratch,
             Result result, bool zero_tail) {
  Call call(Product::kOutputs, bounds, rows, size_of(w, 2), scratch);
  call.right[0] = call.as_matrices(w);
  if (count_read(rest, *result) > 0) call.biases[0] = call.as_bias(at(rest, 0));
  call.set_result(0, *result);
  call.zero_tail = zero_tail;
  return call;
}

// The rest is other rows and matrices, whose product is added, or nothing.
Call inputs(Array bounds, Array rows, Array w, ffi::RemainingArgs rest, Result scratch,
            Result result, bool zero_tail) {
  Call call(Product::kInputs, bounds, rows, size_of(w, 1), scratch);
  call.right[0] = call.as_matrices(w);
  if (count_read(rest, *result) > 0) {
    call.left[1] = call.as_left(at(rest, 0));
    call.right[1] = call.as_matrices(at(rest, 1));
  }
  call.set_result(0, *result);
  call.zero_tail = zero_tail;
  return call;
}

Call weights(Array bounds, Array left, ffi::RemainingArgs rights, Result scratch,
             ffi::RemainingRets results) {
  Call call(Product::kWeights, bounds, left, size_of(at(rights, 0), 1), scratch);
  require(rights.size() <= 2, "there are too many operands");
  for (size_t i = 0; i < rights.size(); ++i) {
    call.right[i] = call.as_rows(at(rights, i));
    call.set_result(i, at(results, i));
  }
  return call;
}

// The rest is each projection's matrices, and then all their biases or none.
Call activation(Array bounds, Array rows, ffi::RemainingArgs rest, Result scratch, Result activated,
                ffi::RemainingRets preactivations, int64_t number) {
  Call call(Product::kOutputs, bounds, rows, size_of(at(rest, 0), 2), scratch);
  const size_t count = call.set_activation(number);
  const bool has_biases = count_read(rest, *activated) > count;
  for (size_t i = 0; i < count; ++i) {
    call.right[i] = call.as_matrices(at(rest, i));
    if (has_biases) call.biases[i] = call.as_bias(at(rest, count + i));
    if (!preactivations.empty()) call.results[i] = call.as_rows(at(preactivations, i));
  }
  call.activated = call.as_rows(*activated);
  return call;
}

// Any operands after the preactivations are an earlier call's results.
Call activation_grad(Array bounds, Array rows, Array w, Array row_weights,
                     ffi::RemainingArgs preactivations, Result scratch, Result weighted,
                     Result dots, ffi::RemainingRets gradients, int64_t number) {
  Call call(Product::kInputs, bounds, rows, size_of(w, 1), scratch);
  call.right[0] = call.as_matrices(w);
  for (size_t i = 0, count = call.set_activation(number); i < count; ++i) {
    call.preactivations[i] = call.as_rows(at(preactivations, i));
    call.results[i] = call.as_rows(at(gradients, i));
  }
  call.row_weights = data_of<float>(row_weights, ffi::F32, {call.num_rows});
  call.activated = call.as_rows(*weighted);
  const int num_across = (call.width - 1) / matmul::kTileWidth + 1;
  call.dots = data_of<float>(*dots, ffi::F32, {num_across, call.num_rows});
  return call;
}

template <auto kDescribe>
struct Handler;

template <class... Arguments, Call (*kDescribe)(Arguments...)>
struct Handler<kDescribe> {
  static ffi::Error run(cudaStream_t stream, Arguments... arguments) try {
    matmul::launch(kDescribe(arguments...), stream);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_ep's grouped product: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_ep: ") + error.what());
  }
};

// The stream, the bounds and the rows.
auto bind_rows() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().Arg<Array>().Arg<Array>();
}

auto bind_row_product() {
  return bind_rows().Arg<Array>().RemainingArgs().Ret<Array>().Ret<Array>().Attr<bool>("zero_tail");
}

auto bind_weights() { return bind_rows().RemainingArgs().Ret<Array>().RemainingRets(); }

auto bind_activation() {
  auto operands = bind_rows().RemainingArgs();
  return std::move(operands).Ret<Array>().Ret<Array>().RemainingRets().Attr<int64_t>("activation");
}

auto bind_activation_grad() {
  auto operands = bind_rows().Arg<Array>().Arg<Array>().RemainingArgs();
  auto arrays = std::move(operands).Ret<Array>().Ret<Array>().Ret<Array>().RemainingRets();
  return std::move(arrays).Attr<int64_t>("activation");
}

template <auto kDescribe, auto kBind>
FfiTarget target(const char* name) {
  XLA_FFI_DEFINE_HANDLER(kExecute, Handler<kDescribe>::run, kBind(),
                         {ffi::Traits::kCmdBufferCompatible});
  return {name, nullptr, kExecute};
}

}  // namespace

std::vector<FfiTarget> matmul_targets() {
  return {target<outputs, bind_row_product>("jax_ep_grouped_outputs"),
          target<inputs, bind_row_product>("jax_ep_grouped_inputs"),
          target<weights, bind_weights>("jax_ep_grouped_weights"),
          target<activation, bind_activation>("jax_ep_grouped_activation"),
          target<activation_grad, bind_activation_grad>("jax_ep_grouped_activation_grad")};
}

}  // namespace jax_ep
