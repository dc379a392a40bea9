// What a writer does with a slab of rounded sums: store it, or apply an activation or its gradient.
//
// It takes two rows at a time, with 16 lanes for each. A lane has a vector of 8 values in each half
// of the tile.
#pragma once

#include "xla_ffi/matmul/activations.cuh"
#include "xla_ffi/matmul/scheduler.cuh"
#include "xla_ffi/matmul/values.cuh"

namespace jax_ep::matmul {

// Where a lane's two vectors belong.
struct Place {
  int row;
  int64_t index;
  bool is_real[2];  // In each half, whether the row is the group's and the column the array's.
};

// One filling of one worker warp's slab.
template <Product kProduct>
struct SlabReader {
  const Params& params;
  Shared& shared;
  const Tile& tile;
  Strip strip;
  int warp;
  int is_lower;  // A tile fills a slab twice, so this is also the parity of the filling.

  // Pairs with the arrival in `Handover::fill_slab`.
  __device__ void open() const { ptx::wait(shared.slab_filled[warp], is_lower); }

  __device__ void close() const {
    __syncwarp();  // Puts every lane's reads before the arrival, which `Handover` awaits.
    if (ptx::lane_id() == 0) ptx::arrive(shared.slab_freed[warp]);
  }

  __device__ uint4 read(int pair, int half) const {
    const int row = 2 * pair + ptx::lane_id() / 16;
    return shared.slabs[warp][row][half * 16 + (ptx::lane_id() % 16 ^ row)];
  }

  __device__ Place place(int pair) const {
    const int row = warp % 4 * 16 + is_lower * kSlabRows + 2 * pair + ptx::lane_id() / 16;
    const int column = ptx::lane_id() % 16 * 8;
    const auto is_real = [&](int half) {
      return strip.has(row) && column < params.halves[half].width - tile.column;
    };
    return {strip.origin + row,
            index_of<kProduct>(params.problem, tile, strip.origin + row) + column,
            {is_real(0), is_real(1)}};
  }
};

constexpr int kPairsPerSlab = kSlabRows / 2;

__device__ __forceinline__ void store_if(bool is_real, void* array, int64_t index, uint4 vector) {
  ptx::store_if(is_real, static_cast<uint16_t*>(array) + index, vector);
}

__device__ __forceinline__ uint4 load_vector(const void* array, int64_t index) {
  return __ldcs(reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(array) + index));
}

template <Product kProduct>
__device__ __forceinline__ void store(const SlabReader<kProduct>& slab) {
  uint4 vectors[kPairsPerSlab][2];
  slab.open();
#pragma unroll
  for (int i = 0; i < 2 * kPairsPerSlab; ++i) vectors[i / 2][i % 2] = slab.read(i / 2, i % 2);
  slab.close();
#pragma unroll
  for (int pair = 0; pair < kPairsPerSlab; ++pair) {
    const Place place = slab.place(pair);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      store_if(place.is_real[half], slab.params.halves[half].result, place.index,
               vectors[pair][half]);
    }
  }
}

template <class T, Activation kActivation>
__device__ __forceinline__ uint4 activate_vector(uint4 gate_vector, uint4 up_vector) {
  const Eight gate = unpack<T>(gate_vector), up = unpack<T>(up_vector);
  Eight result;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    result[i] = gate_factor<kActivation>(gate[i]).value * up_factor<kActivation>(up[i]).value;
  }
  return pack<T>(result);
}

// The activation is that of the rounded sums, so the backward pass finds the same one from them.
template <class T, Activation kActivation>
__device__ __forceinline__ void activate(const SlabReader<Product::kOutputs>& slab) {
  slab.open();
#pragma unroll 2
  for (int pair = 0; pair < kPairsPerSlab; ++pair) {
    const Place place = slab.place(pair);
    const uint4 vectors[2] = {slab.read(pair, 0), slab.read(pair, 1)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Half& half = slab.params.halves[i];
      store_if(place.is_real[i] && half.result, half.result, place.index, vectors[i]);
      if (has_gate_v<kActivation> && i == 0) continue;
      const uint4 activated = activate_vector<T, kActivation>(vectors[0], vectors[i]);
      store_if(place.is_real[i], half.activated, place.index, activated);
    }
  }
  slab.close();
}

// What the gradient needs from memory, for a lane's two vectors.
struct Saved {
  uint4 gate[2], up[2];
  float weight;
};

template <Activation kActivation>
__device__ __forceinline__ Saved load_saved(const Problem& problem, const Place& place) {
  Saved saved = {};
  if (place.is_real[0]) saved.weight = __ldg(problem.row_weights + place.row);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (!place.is_real[half]) continue;
    const int64_t index = place.index + half * kHalfWidth;
    if (has_gate_v<kActivation>) saved.gate[half] = load_vector(problem.preactivations[0], index);
    saved.up[half] = load_vector(problem.preactivations[has_gate_v<kActivation>], index);
  }
  return saved;
}

// Brings a slab's preactivations to L2, since a writer has too few loads in flight to wait for
// DRAM.
__device__ __forceinline__ void prefetch_saved(const SlabReader<Product::kInputs>& slab) {
  const Problem& problem = slab.params.problem;
  const int row = slab.warp % 4 * 16 + slab.is_lower * kSlabRows + ptx::lane_id() / 4;
  const int column = ptx::lane_id() % 4 * kSide;
  if (!slab.strip.has(row) || column >= problem.width - slab.tile.column) return;
  const int64_t index = index_of<Product::kInputs>(problem, slab.tile, slab.strip.origin + row);
#pragma unroll
  for (const void* array : problem.preactivations) {
    if (array) ptx::prefetch_to_l2(static_cast<const uint16_t*>(array) + index + column);
  }
}

// Returns the vector's share of <u, a>.
template <class T, Activation kActivation>
__device__ __forceinline__ float differentiate_vector(const Problem& problem, const Place& place,
                                                      int half, const Saved& saved, uint4 sums) {
  const Eight u = unpack<T>(sums);
  const Eight gate = unpack<T>(saved.gate[half]), up = unpack<T>(saved.up[half]);
  Eight for_gate, for_up, weighted;
  float dot = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const Point first = gate_factor<kActivation>(gate[i]), second = up_factor<kActivation>(up[i]);
    const float activated = first.value * second.value, cotangent = saved.weight * u[i];
    dot += u[i] * activated;
    weighted[i] = saved.weight * activated;
    for_gate[i] = cotangent * second.value * first.slope;
    for_up[i] = cotangent * first.value * second.slope;
  }
  const uint4 vectors[] = {pack<T>(for_gate), pack<T>(for_up), pack<T>(weighted)};
  const int64_t index = place.index + half * kHalfWidth;
  const bool is_real = place.is_real[half];
  if (has_gate_v<kActivation>) store_if(is_real, problem.results[0], index, vectors[0]);
  store_if(is_real, problem.results[has_gate_v<kActivation>], index, vectors[1]);
  store_if(is_real, problem.activated, index, vectors[2]);
  return is_real ? dot : 0;
}

template <class T, Activation kActivation>
__device__ __forceinline__ void differentiate(const SlabReader<Product::kInputs>& slab) {
  const Problem& problem = slab.params.problem;
  // All at once, because each round trip to L2 waits behind the loader's copies.
  Saved queue[kPairsPerSlab];
#pragma unroll
  for (int pair = 0; pair < kPairsPerSlab; ++pair) {
    queue[pair] = load_saved<kActivation>(problem, slab.place(pair));
  }
  slab.open();
#pragma unroll 1
  for (int pair = 0; pair < kPairsPerSlab; ++pair) {
    const Saved saved = queue[0];
#pragma unroll
    for (int i = 1; i < kPairsPerSlab; ++i) queue[i - 1] = queue[i];
    const Place place = slab.place(pair);
    const uint4 sums[2] = {slab.read(pair, 0), slab.read(pair, 1)};
    float dot = differentiate_vector<T, kActivation>(problem, place, 0, saved, sums[0]);
    dot += differentiate_vector<T, kActivation>(problem, place, 1, saved, sums[1]);
#pragma unroll
    for (int distance = 8; distance > 0; distance /= 2) dot += __shfl_xor_sync(~0u, dot, distance);
    if (ptx::lane_id() % 16 == 0 && place.is_real[0]) {
      problem.dots[int64_t{slab.tile.across} * problem.num_rows + place.row] = dot;
    }
  }
  slab.close();
}

template <class T, Activation kActivation, Product kProduct>
__device__ __forceinline__ void finish_with(const SlabReader<kProduct>& slab) {
  if constexpr (kProduct == Product::kOutputs) activate<T, kActivation>(slab);
  if constexpr (kProduct == Product::kInputs) differentiate<T, kActivation>(slab);
}

template <class T, Product kProduct>
__device__ __forceinline__ void finish(const SlabReader<kProduct>& slab) {
  switch (kProduct == Product::kWeights ? Activation::kNone : slab.params.problem.activation) {
    case Activation::kSwiglu:
      return finish_with<T, Activation::kSwiglu>(slab);
    case Activation::kGeglu:
      return finish_with<T, Activation::kGeglu>(slab);
    case Activation::kSwigluOai:
      return finish_with<T, Activation::kSwigluOai>(slab);
    case Activation::kGelu:
      return finish_with<T, Activation::kGelu>(slab);
    case Activation::kRelu2:
      return finish_with<T, Activation::kRelu2>(slab);
    case Activation::kNone:
      return store(slab);
  }
}

}  // namespace jax_ep::matmul
