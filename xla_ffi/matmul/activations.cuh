// The named activations and their derivatives, as jax_ep/matmul/activations.py defines them.
#pragma once

#include "xla_ffi/matmul/matmul.h"
#include "xla_ffi/matmul/ptx.cuh"

namespace jax_ep::matmul {

template <Activation kActivation>
constexpr bool has_gate_v = has_gate(kActivation);

// A function's value and derivative at one point. A kernel that needs no slope never computes it.
struct Point {
  float value, slope;
};

// x * sigmoid(scale * inner(x))
__device__ __forceinline__ Point times_sigmoid(float x, float scale, Point inner) {
  constexpr float kLog2E = 1.4426950409f;
  const float s =
      ptx::approximate_reciprocal(1 + ptx::approximate_exp2(-kLog2E * scale * inner.value));
  const float value = x * s;
  return {value, s + value * (1 - s) * (scale * inner.slope)};
}

// With the tanh approximation, since (1 + tanh(z)) / 2 is sigmoid(2 z).
__device__ __forceinline__ Point gelu(float x) {
  constexpr float kTwiceRootOfTwoOverPi = 1.5957691216f, kCubic = 0.044715f;
  const float square = x * x;
  return times_sigmoid(x, kTwiceRootOfTwoOverPi,
                       {x * (1 + kCubic * square), 1 + 3 * kCubic * square});
}

// Keeps a NaN, unlike fminf. At the limit the slope is a half, as in JAX.
__device__ __forceinline__ Point at_most(float x, float limit) {
  return {x > limit ? limit : x, x < limit ? 1 : x == limit ? 0.5f : 0};
}

// An activation is one factor of the gate, if it has one, times one of the up projection.
template <Activation kActivation>
__device__ __forceinline__ Point gate_factor(float x) {
  if constexpr (kActivation == Activation::kSwiglu) {
    return times_sigmoid(x, 1, {x, 1});
  } else if constexpr (kActivation == Activation::kGeglu) {
    return gelu(x);
  } else if constexpr (kActivation == Activation::kSwigluOai) {
    const Point g = at_most(x, 7), outer = times_sigmoid(g.value, 1.702f, {g.value, 1});
    return {outer.value, outer.slope * g.slope};
  } else {
    return {1, 0};
  }
}

template <Activation kActivation>
__device__ __forceinline__ Point up_factor(float x) {
  if constexpr (kActivation == Activation::kSwigluOai) {
    const Point size = at_most(fabsf(x), 7);
    return {copysignf(size.value, x) + 1, size.slope};
  } else if constexpr (kActivation == Activation::kGelu) {
    return gelu(x);
  } else if constexpr (kActivation == Activation::kRelu2) {
    const float positive = x < 0 ? 0 : x;
    return {positive * positive, 2 * positive};
  } else {
    return {x, 1};
  }
}

}  // namespace jax_ep::matmul
