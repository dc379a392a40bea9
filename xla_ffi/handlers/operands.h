// The types in which XLA hands us a call's attributes and buffers. What cannot be said in a type is
// checked here, by throwing std::invalid_argument.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "xla/ffi/api/ffi.h"
#include "xla_ffi/protocol/endpoint.h"
#include "xla_ffi/protocol/operations.h"

namespace jax_ep {

namespace ffi = xla::ffi;

// Every operation has all of these. jax_ep/backends/cuda.py fills them in.
struct Attributes {
  // All processes compile the same program, so these list every group, one after another.
  ffi::Span<const int32_t> processes, domains;
  int64_t num_ranks, capacity, alignment;
  int64_t num_sms, max_sms;  // 0 means all.
  int64_t chunk_tokens, timeout_ns, call_site;
  Encoding encoding;
  bool zero_tail, is_direct, is_planned;

  Group find_group(const Endpoint& endpoint) const {
    const size_t position =
        std::find(processes.begin(), processes.end(), endpoint.process) - processes.begin();
    if (position == processes.size()) throw std::invalid_argument("this GPU is not in the mesh");
    const size_t first = position / num_ranks * num_ranks;
    return endpoint.group(processes.begin() + first, domains.begin() + first, num_ranks,
                          timeout_ns);
  }
};

template <size_t kRank>
using Integers = ffi::Buffer<ffi::S32, kRank>;
using EntryFloats = ffi::BufferR2<ffi::F32>;  // [T, K]
using Scratch = ffi::BufferR1<ffi::U8>;
using Matrix = ffi::AnyBuffer;  // Tokens or rows, of any type.

inline ElementType element_type(const Matrix& buffer) {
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

inline Rows rows_of(const Matrix& buffer) {
  int64_t num_bytes = ffi::ByteWidth(buffer.element_type());
  for (size_t i = 1; i < buffer.dimensions().size(); ++i) num_bytes *= buffer.dimensions()[i];
  return {static_cast<char*>(buffer.untyped_data()), num_bytes};
}

template <class T>
T value_of(ffi::ErrorOr<T> maybe) {
  if (!maybe.has_value()) throw std::invalid_argument(maybe.error().message());
  return *std::move(maybe);
}

inline RoutingTables routing_of(Integers<2> owners, Integers<3> entry_rows, Integers<1> group_sizes,
                                Integers<1> expert_counts, const Attributes& attributes) {
  return {owners.typed_data(),
          entry_rows.typed_data(),
          group_sizes.typed_data(),
          expert_counts.typed_data(),
          static_cast<int>(owners.dimensions()[0]),
          static_cast<int>(owners.dimensions()[1]),
          static_cast<int>(group_sizes.dimensions()[0]),
          static_cast<int>(attributes.capacity),
          attributes.is_planned};
}

}  // namespace jax_ep

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jax_ep::Encoding);
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(
    jax_ep::Attributes, StructMember<Span<const int32_t>>("processes"),
    StructMember<Span<const int32_t>>("domains"), StructMember<int64_t>("num_ranks"),
    StructMember<int64_t>("capacity"), StructMember<int64_t>("alignment"),
    StructMember<int64_t>("num_sms"), StructMember<int64_t>("max_sms"),
    StructMember<int64_t>("chunk_tokens"), StructMember<int64_t>("timeout_ns"),
    StructMember<int64_t>("call_site"), StructMember<jax_ep::Encoding>("encoding"),
    StructMember<bool>("zero_tail"), StructMember<bool>("is_direct"),
    StructMember<bool>("is_planned"));
