// Conversions between float32 and 16-bit floats that are packed in words.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jax_ep::matmul {

template <class T>
__device__ __forceinline__ uint32_t pack(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T>
__device__ __forceinline__ float2 unpack(uint32_t word) {
  if constexpr (std::is_same_v<T, __half>) {
    return {__half2float(__ushort_as_half(word)), __half2float(__ushort_as_half(word >> 16))};
  } else {
    return {__uint_as_float(word << 16), __uint_as_float(word & 0xFFFF0000)};
  }
}

// What a vector of 16 bytes holds.
struct Eight {
  float values[8];

  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <class T>
__device__ __forceinline__ uint4 pack(const Eight& x) {
  return {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]), pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
}

template <class T>
__device__ __forceinline__ Eight unpack(uint4 vector) {
  const float2 a = unpack<T>(vector.x), b = unpack<T>(vector.y);
  const float2 c = unpack<T>(vector.z), d = unpack<T>(vector.w);
  return {a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y};
}

}  // namespace jax_ep::matmul
