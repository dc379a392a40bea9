// The FFI targets of the grouped products, and of quantising. matmul.h describes the arrays.
//
// A product's first operands are the groups' bounds and the rows, and its first result is scratch
// memory. An array in FP8 is followed by its scales.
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
using matmul::Quantization;
using Array = ffi::AnyBuffer;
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

// A call's operands and results, which are taken in order.
class Arrays {
 public:
  Arrays(ffi::RemainingArgs operands, ffi::RemainingRets results)
      : operands_(operands), results_(results) {}

  Array peek(size_t distance = 0) const {
    require(num_operands_taken_ + distance < operands_.size(), "there are too few operands");
    return *operands_.get<Array>(num_operands_taken_ + distance);
  }
  Array take_operand() {
    const Array array = peek();
    ++num_operands_taken_;
    return array;
  }
  Array take_result() {
    require(has_result(), "there are too few results");
    return **results_.get<Array>(num_results_taken_++);
  }

  // A product may write into an earlier one's results, whose other groups' rows it leaves as they
  // are. They are then its last operands, and have the addresses of its own results.
  bool has_operand() const {
    return num_operands_taken_ < operands_.size() && results_.size() > 1 &&
           peek().untyped_data() != (*results_.get<Array>(1))->untyped_data();
  }
  bool has_result() const { return num_results_taken_ < results_.size(); }

 private:
  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  size_t num_operands_taken_ = 0, num_results_taken_ = 0;
};

bool is_fp8(const Array& array) { return array.element_type() == ffi::F8E4M3FN; }

int64_t count_blocks(int64_t length) { return (length - 1) / matmul::kBlockSide + 1; }

// What all products have, and checked ways to add the rest.
struct Call : Problem {
  Arrays& arrays;
  ffi::DataType type;  // Of the 16-bit arrays.
  bool left_is_fp8, right_is_fp8;

  Call(Product kind, Arrays& all, int32_t num_sms) : Problem{}, arrays(all) {
    const Array all_bounds = arrays.take_operand(), rows = arrays.peek();
    left_is_fp8 = is_fp8(rows);
    const Array first_right = arrays.peek(1 + left_is_fp8);
    right_is_fp8 = is_fp8(first_right);
    type = right_is_fp8 ? ffi::BF16 : first_right.element_type();
    product = kind;
    num_shared_sms = std::clamp(num_sms, 0, 1 << 16);
    is_float16 = type == ffi::F16;
    num_rows = size_of(rows, 0);
    num_groups = size_of(all_bounds, 0) - 1;
    depth = size_of(rows, 1);
    width = size_of(first_right, kind == Product::kOutputs ? 2 : 1);
    const int multiple = right_is_fp8 ? 16 : 8;
    require(is_float16 || type == ffi::BF16, "the factors must be bfloat16, float16 or E4M3");
    require(right_is_fp8 || !left_is_fp8, "rows in FP8 need matrices in FP8");
    require(depth % multiple == 0 && width % multiple == 0,
            "the matrices' sides must be multiples of 8, or of 16 in FP8");
    require(num_groups > 0, "there must be a group");
    bounds = data_of<int32_t>(all_bounds, ffi::S32, {num_groups + 1});
    counter = data_of<uint32_t>(arrays.take_result(), ffi::U32, {1});
    take_left(0);
  }

  void* as_rows(const Array& array) const { return data_of(array, type, {num_rows, width}); }

  void take_left(int index) {
    const ffi::DataType wanted = left_is_fp8 ? ffi::F8E4M3FN : type;
    left[index] = data_of(arrays.take_operand(), wanted, {num_rows, depth});
    if (!left_is_fp8) return;
    left_scales[index] =
        data_of<float>(arrays.take_operand(), ffi::F32, {num_rows, count_blocks(depth)});
  }

  void take_matrices(int index) {
    const int down = product == Product::kInputs ? width : depth;
    const int across = product == Product::kInputs ? depth : width;
    const ffi::DataType wanted = right_is_fp8 ? ffi::F8E4M3FN : type;
    right[index] = data_of(arrays.take_operand(), wanted, {num_groups, down, across});
    if (!right_is_fp8) return;
    right_scales[index] = data_of<float>(arrays.take_operand(), ffi::F32,
                                         {num_groups, count_blocks(down), count_blocks(across)});
  }

  void take_bias(int index) {
    biases[index] = data_of<float>(arrays.take_operand(), ffi::F32, {num_groups, width});
  }

  // The first result says whether they are float32.
  void take_result(int index) {
    const Array array = arrays.take_result();
    if (index == 0) has_float32_results = array.element_type() == ffi::F32;
    const ffi::DataType wanted = has_float32_results ? ffi::F32 : type;
    results[index] = product == Product::kWeights
                         ? data_of(array, wanted, {num_groups, depth, width})
                         : data_of(array, wanted, {num_rows, width});
  }

  void take_quantized(int index) {
    quantized[index].values = data_of(arrays.take_result(), ffi::F8E4M3FN, {num_rows, width});
    quantized[index].scales =
        data_of<float>(arrays.take_result(), ffi::F32, {num_rows, count_blocks(width)});
  }

  // Returns how many projections it takes.
  int set_activation(int64_t number) {
    require(0 <= number && number < static_cast<int>(Activation::kNone), "unknown activation");
    activation = static_cast<Activation>(number);
    return has_gate(activation) ? 2 : 1;
  }
};

// The matrices, and perhaps a bias.
Problem outputs(Arrays& arrays, int32_t num_shared_sms, bool zero_tail) {
  Call call(Product::kOutputs, arrays, num_shared_sms);
  call.take_matrices(0);
  if (arrays.has_operand()) call.take_bias(0);
  call.take_result(0);
  call.zero_tail = zero_tail;
  return call;
}

// The matrices, and perhaps other rows and matrices, whose product is added.
Problem inputs(Arrays& arrays, int32_t num_shared_sms, bool zero_tail) {
  Call call(Product::kInputs, arrays, num_shared_sms);
  call.take_matrices(0);
  if (arrays.has_operand()) {
    call.take_left(1);
    call.take_matrices(1);
  }
  call.take_result(0);
  call.zero_tail = zero_tail;
  return call;
}

// One or two arrays of rows, and a result for each.
Problem weights(Arrays& arrays, int32_t num_shared_sms) {
  Call call(Product::kWeights, arrays, num_shared_sms);
  for (int i = 0; i == 0 || arrays.has_operand(); ++i) {
    require(i < 2, "there are too many operands");
    call.right[i] = call.as_rows(arrays.take_operand());
    call.take_result(i);
  }
  return call;
}

// Each projection's matrices, and then all their biases or none. It gives the activation, and then
// all the preactivations or none.
Problem activation(Arrays& arrays, int32_t num_shared_sms, int64_t number) {
  Call call(Product::kOutputs, arrays, num_shared_sms);
  const int count = call.set_activation(number);
  for (int i = 0; i < count; ++i) call.take_matrices(i);
  const int num_biases = arrays.has_operand() ? count : 0;
  for (int i = 0; i < num_biases; ++i) call.take_bias(i);
  if (call.left_is_fp8) {
    call.take_quantized(0);
  } else {
    call.activated = call.as_rows(arrays.take_result());
  }
  if (!arrays.has_result()) return call;
  for (int i = 0; i < count; ++i) call.results[i] = call.as_rows(arrays.take_result());
  return call;
}

// The matrices, the rows' weights and the preactivations. It gives the preactivations' gradients,
// the weighted activation, the dots and, from rows in FP8, the gradients in FP8.
Problem activation_grad(Arrays& arrays, int32_t num_shared_sms, int64_t number) {
  Call call(Product::kInputs, arrays, num_shared_sms);
  const int count = call.set_activation(number);
  call.take_matrices(0);
  call.row_weights = data_of<float>(arrays.take_operand(), ffi::F32, {call.num_rows});
  for (int i = 0; i < count; ++i) {
    call.preactivations[i] = call.as_rows(arrays.take_operand());
    call.results[i] = call.as_rows(arrays.take_result());
  }
  call.activated = call.as_rows(arrays.take_result());
  const int num_across = (call.width - 1) / matmul::kTileWidth + 1;
  call.dots = data_of<float>(arrays.take_result(), ffi::F32, {num_across, call.num_rows});
  for (int i = 0; i < count && call.left_is_fp8; ++i) call.take_quantized(i);
  return call;
}

// An array [count, height, width] gives its values and scales.
Quantization quantize(Arrays& arrays, bool has_square_blocks) {
  const Array array = arrays.take_operand();
  const ffi::DataType type = array.element_type();
  const int count = size_of(array, 0), height = size_of(array, 1), width = size_of(array, 2);
  require(type == ffi::BF16 || type == ffi::F16 || type == ffi::F32,
          "the array must be bfloat16, float16 or float32");
  require(width % 8 == 0, "the array's width must be a multiple of 8");
  const int64_t num_down = has_square_blocks ? count_blocks(height) : height;
  return {type == ffi::BF16  ? Quantization::Type::kBfloat16
          : type == ffi::F16 ? Quantization::Type::kFloat16
                             : Quantization::Type::kFloat32,
          data_of(array, type, {count, height, width}),
          count,
          height,
          width,
          has_square_blocks,
          {data_of(arrays.take_result(), ffi::F8E4M3FN, {count, height, width}),
           data_of<float>(arrays.take_result(), ffi::F32, {count, num_down, count_blocks(width)})}};
}

template <auto kDescribe>
struct Handler;

template <class Job, class... Attributes, Job (*kDescribe)(Arrays&, Attributes...)>
struct Handler<kDescribe> {
  static ffi::Error run(cudaStream_t stream, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, Attributes... attributes) try {
    Arrays arrays(operands, results);
    matmul::launch(kDescribe(arrays, attributes...), stream);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(std::string("jax_ep's grouped product: ") + error.what());
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_ep: ") + error.what());
  }
};

auto bind_arrays() {
  return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>().RemainingArgs().RemainingRets();
}
auto bind_product() { return bind_arrays().Attr<int32_t>("num_shared_sms"); }
auto bind_tail() { return bind_product().Attr<bool>("zero_tail"); }
auto bind_activation() { return bind_product().Attr<int64_t>("activation"); }
auto bind_blocks() { return bind_arrays().Attr<bool>("has_square_blocks"); }

template <auto kDescribe, auto kBind>
FfiTarget target(const char* name) {
  XLA_FFI_DEFINE_HANDLER(kExecute, Handler<kDescribe>::run, kBind(),
                         {ffi::Traits::kCmdBufferCompatible});
  return {name, nullptr, kExecute};
}

}  // namespace

std::vector<FfiTarget> matmul_targets() {
  return {target<outputs, bind_tail>("jax_ep_grouped_outputs"),
          target<inputs, bind_tail>("jax_ep_grouped_inputs"),
          target<weights, bind_product>("jax_ep_grouped_weights"),
          target<activation, bind_activation>("jax_ep_grouped_activation"),
          target<activation_grad, bind_activation>("jax_ep_grouped_activation_grad"),
          target<quantize, bind_blocks>("jax_ep_quantize")};
}

}  // namespace jax_ep
