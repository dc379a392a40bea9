// The warps that empty the slabs. Each serves every third worker warp.
#pragma once

#include "xla_ffi/matmul/epilogues.cuh"

namespace jax_ep::matmul {

template <class T, Product kProduct>
__device__ __forceinline__ void write_tiles(const Params& params, Shared& shared, int writer) {
  const int slabs_per_half = count_pieces(kNumWorkerWarps - writer, kNumWriters);
  TileQueue queue(shared);
  Tile tile, next;
  if (!queue.take(tile)) return;
  // The last tile is left to `finish_last_tile`.
  for (; queue.take(next); tile = next) {
    if (params.problem.has_float32_results) continue;
    // All upper rows come first, which gives the workers time to follow with the lower ones.
    const auto slab_at = [&](int turn) {
      const int is_lower = turn >= slabs_per_half;
      const int warp = writer + (turn - is_lower * slabs_per_half) * kNumWriters;
      const Strip strip = strip_of<kProduct>(tile, ptx::block_in_cluster(), warp / 4);
      return SlabReader<kProduct>{params, shared, tile, strip, warp, is_lower};
    };
#pragma unroll 1
    for (int turn = 0; turn < 2 * slabs_per_half; ++turn) {
      if constexpr (kProduct == Product::kInputs) {
        if (params.problem.row_weights && turn + 1 < 2 * slabs_per_half) {
          prefetch_saved(slab_at(turn + 1));
        }
      }
      const SlabReader<kProduct> slab = slab_at(turn);
      if (!slab.strip.is_empty()) finish<T>(slab);
    }
  }
}

}  // namespace jax_ep::matmul
