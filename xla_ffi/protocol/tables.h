// Filling and copying plain arrays, with all lanes together.
#pragma once

#include "xla_ffi/protocol/portable.h"

namespace jax_ep {

// All bits set is NaN in the usual floating-point types (not FP8 "fnuz"), and -1 in signed
// integers.
inline constexpr uint8_t kPoisonByte = 0xff;

JAX_EP_WORKER void fill_bytes(void* destination, int64_t num_bytes, uint8_t value) {
  struct alignas(16) Block {
    uint64_t low, high;
  };
  uint8_t* bytes = static_cast<uint8_t*>(destination);
  const int64_t head = lesser<int64_t>(-reinterpret_cast<uintptr_t>(bytes) % 16, num_bytes);
  const int64_t num_blocks = (num_bytes - head) / 16;
  const uint64_t word = value * 0x0101010101010101ull;
  JAX_EP_ROLLED
  for (int64_t i = Warp::lane(); i < head; i += Warp::kLanes) bytes[i] = value;
  JAX_EP_ROLLED
  for (int64_t i = Warp::lane(); i < num_blocks; i += Warp::kLanes) {
    reinterpret_cast<Block*>(bytes + head)[i] = {word, word};
  }
  JAX_EP_ROLLED
  for (int64_t i = head + 16 * num_blocks + Warp::lane(); i < num_bytes; i += Warp::kLanes) {
    bytes[i] = value;
  }
}

// Copies a table, with several loads in flight per lane.
template <class T>
JAX_EP_WORKER void copy_table(T* to, const T* from, int count) {
  constexpr int kInFlight = 8;
  JAX_EP_ROLLED
  for (int base = Warp::lane(); base < count; base += kInFlight * Warp::kLanes) {
    T values[kInFlight];
    JAX_EP_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (base + i * Warp::kLanes < count) values[i] = from[base + i * Warp::kLanes];
    }
    JAX_EP_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (base + i * Warp::kLanes < count) to[base + i * Warp::kLanes] = values[i];
    }
  }
}

// The items into which the copy of a [tokens, K] table is cut.
JAX_EP_SHARED int num_table_parts(int num_entries) { return clamped(num_entries / 256, 1, 64); }

}  // namespace jax_ep
