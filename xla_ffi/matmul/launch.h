// What the launches of the two kernels have in common.
#pragma once

#include "xla_ffi/matmul/layout.cuh"

namespace jax_ep::matmul {

struct Extents {
  int count, height, width;
};

// Describes matrices that start `spacing` rows apart, in boxes of `box_height` lines of 128 bytes.
CUtensorMap map_matrices(const void* array, int value_bytes, Extents extents, int spacing,
                         int box_height);

// Starts as many clusters as the GPU holds, or as there can be tiles. More wait for shared SMs.
void launch_tiles(void (*kernel)(Params), Params params, int tile_height, int shared_bytes,
                  cudaStream_t stream);

// These fill in the tensor maps.
void launch_unscaled(Params params, cudaStream_t stream);
void launch_scaled(Params params, cudaStream_t stream);

}  // namespace jax_ep::matmul
