// Unpacks what all of our FFI calls have in common. Everything here throws on bad input.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/runtime/network_library.h"
#include "xla_ffi/runtime/session.h"

namespace jax_ep {

namespace ffi = xla::ffi;

template <class T>
T value_of(ffi::ErrorOr<T> maybe) {
  if (!maybe.has_value()) throw std::invalid_argument(maybe.error().message());
  return *std::move(maybe);
}

inline ElementType element_type(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::BF16:
      return ElementType::kBfloat16;
    case ffi::F16:
      return ElementType::kFloat16;
    case ffi::F32:
      return ElementType::kFloat32;
    case ffi::F64:
      return ElementType::kFloat64;
    default:
      throw std::invalid_argument("rows must have a floating-point type of 16 bits or more");
  }
}

inline int64_t row_bytes_of(const ffi::AnyBuffer& buffer) {
  int64_t num_bytes = ffi::ByteWidth(buffer.element_type());
  for (size_t i = 1; i < buffer.dimensions().size(); ++i) num_bytes *= buffer.dimensions()[i];
  return num_bytes;
}

inline Rows rows_of(const ffi::AnyBuffer& buffer) {
  return {static_cast<char*>(buffer.untyped_data()), row_bytes_of(buffer)};
}

// A plan's four tables, in the order of `Routing`. `table(i)` returns the i-th.
template <class Table>
Routing routing_of(Table table, int64_t capacity) {
  const auto data = [&](int i) { return static_cast<int32_t*>(table(i).untyped_data()); };
  const auto size = [&](int i, int axis) { return static_cast<int>(table(i).dimensions()[axis]); };
  return {data(0),    data(1),    data(2),    data(3),
          size(0, 0), size(0, 1), size(2, 0), static_cast<int>(capacity)};
}

// The last result of every operation is its scratch memory.
class Invocation {
 public:
  Invocation(cudaStream_t stream, ffi::RemainingArgs arguments, ffi::RemainingRets results,
             ffi::Dictionary attributes)
      : stream_(stream),
        launcher_(stream),
        arguments_(arguments),
        results_(results),
        attributes_(attributes) {}

  cudaStream_t stream() const { return stream_; }
  size_t num_arguments() const { return arguments_.size(); }
  size_t num_results() const { return results_.size() - 1; }
  ffi::AnyBuffer argument(size_t index) const {
    return value_of(arguments_.get<ffi::AnyBuffer>(index));
  }
  ffi::AnyBuffer result(size_t index) const {
    return *value_of(results_.get<ffi::AnyBuffer>(index));
  }
  int64_t attribute(const char* name) const { return value_of(attributes_.get<int64_t>(name)); }

  // Null if the call has no such argument, or no such result before the scratch memory.
  template <class T = char>
  T* input(size_t index) const {
    return index < arguments_.size() ? static_cast<T*>(argument(index).untyped_data()) : nullptr;
  }
  template <class T = char>
  T* output(size_t index) const {
    return index < num_results() ? static_cast<T*>(result(index).untyped_data()) : nullptr;
  }

  Context context() {
    const auto count_sms = [&](const char* name) {  // 0 means all.
      const int64_t all = current_device_info().num_sms, wanted = attribute(name);
      return static_cast<int>(wanted > 0 ? std::min(wanted, all) : all);
    };
    Tuning tuning{count_sms("num_sms"), static_cast<int>(attribute("chunk_tokens"))};
    tuning.max_sms = count_sms("max_sms");
    if (group_.spans_domains()) network_launcher_ = network_library::launcher(stream_);
    return {network_launcher_ ? *network_launcher_ : launcher_, group_, tuning,
            attribute("call_site"), static_cast<char*>(result(num_results()).untyped_data())};
  }

  // All processes compile the same program, so `processes` lists every group, one after another.
  // `domains` labels each of them.
  const Group& join_group(const Endpoint& endpoint) {
    const int size = attribute("num_ranks");
    const auto processes = value_of(attributes_.get<ffi::Span<const int32_t>>("processes"));
    const size_t position =
        std::find(processes.begin(), processes.end(), endpoint.process) - processes.begin();
    if (position == processes.size()) throw std::invalid_argument("this GPU is not in the mesh");
    const auto domains = value_of(attributes_.get<ffi::Span<const int32_t>>("domains"));
    const size_t first = position / size * size;
    return group_ = endpoint.group(processes.begin() + first, domains.begin() + first, size,
                                   attribute("timeout_ns"));
  }

 private:
  cudaStream_t stream_;
  StreamLauncher launcher_;
  std::unique_ptr<Launcher> network_launcher_;
  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
  Group group_;
};

}  // namespace jax_ep
