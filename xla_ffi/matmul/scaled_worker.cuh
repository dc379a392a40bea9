// The main loop of the FP8 kernel. A worker takes its half of the columns in two pieces of 64, and
// scales one piece's products while the other worker has the tensor cores.
#pragma once

#include "xla_ffi/matmul/epilogues.cuh"
#include "xla_ffi/matmul/scaled_matrix.cuh"
#include "xla_ffi/matmul/wgmma.cuh"

namespace jax_ep::matmul::scaled {

// A worker warp's share of the slab: every eighth pair of rows. epilogues.cuh has the interface.
template <class Form>
struct SlabShare {
  static constexpr Product kProduct = Form::kProduct;
  static constexpr bool kQuantizes = Form::kIsFp8;
  // An arrival at the other block can overtake this block's loads.
  static constexpr bool kMayCloseEarly = false;
  static constexpr int kNumPairs = Form::kMostRows / 2 / kNumWorkerWarps;
  static constexpr int kNumPairsAhead = 2;

  const Params& params;
  typename Form::Shared& shared;
  const Tile& tile;
  Strip strip;
  int warp, slot;

  // All worker warps have left their sums in the slab.
  __device__ void open() const { ptx::meet_warps<kNumWorkerWarps>(1); }

  __device__ void close() const {
    __syncwarp();
    free_stage(shared.rings, slot);
  }

  __device__ bool has(int pair) const { return first_row(pair) < strip.end; }

  __device__ uint4 read(int pair, int half) const {
    return read_vector(shared.stages[slot].slab, first_row(pair) + ptx::lane_id() / 16, half);
  }

  __device__ Place place(int pair) const {
    return place_of<kProduct>(params, tile, strip, first_row(pair) + ptx::lane_id() / 16);
  }

  __device__ int first_row(int pair) const { return 2 * (pair * kNumWorkerWarps + warp); }
};

// One warp's sums for a tile of which this block has up to `kNumRows`.
template <class Form, int kNumRows>
class Totals {
 public:
  using Shared = typename Form::Shared;
  using Operands = typename Form::Operands;

  // Starts from the bias.
  __device__ Totals(const Params& params, const Tile& tile, int warp)
      : params_(params), tile_(tile), half_(warp / 4), warp_(warp % 4) {
    const Half& half = params.halves[half_];
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
      float2 bias = {};
      if (Form::kProduct == Product::kOutputs && half.bias && tile.num_steps > 0 && has(piece)) {
        const int64_t index = int64_t{tile.group} * params.problem.width + tile.column;
        bias = __ldg(reinterpret_cast<const float2*>(half.bias + index + column(piece)));
      }
#pragma unroll
      for (int i = 0; i < kNumSums; ++i) sums_[piece][i] = i & 2 ? bias.y : bias.x;
    }
  }

  // Ends at the stage that is the tile's slab, once that is free.
  __device__ void add_steps(Shared& shared, Cursor<kNumStages>& ring) {
    const Reader reader(warp_);
    const uint32_t first_scales = ptx::opaque(ptx::lane_id() % 4);
    uint32_t rows;
    const auto await_stage = [&] {
      rows = ptx::uniform(wgmma::position_of(shared.stages[ring.slot()].operands.rows));
      // Pairs with the loader's copies and the scalers' arrivals.
      ptx::wait(shared.rings.stage_filled[ring.slot()], ring.lap());
    };
    const auto load = [&](int piece) {
      return reader.load(shared.stages[ring.slot()].operands.matrices[half_], piece);
    };
    wgmma::NarrowSums products = {};
    // After the last step this loads from the slab, and nothing uses what it finds.
    await_stage();
    typename Reader::Slices slices = reader.arrange(load(0));
#pragma unroll 1
    for (int left = ptx::uniform(tile_.num_steps); left > 0; --left) {
      const int slot = ring.slot();
      start_products(slices, rows, products);
      // They serve both pieces, since loading them takes as long as loading the rows.
      float4 scales[kNumRows / 16];
#pragma unroll
      for (int i = 0; i < kNumRows / 16; ++i) {
        scales[i] = shared.stages[slot].operands.scales[half_][4 * i + first_scales];
      }
      wgmma::wait_for_all(products);
      typename Reader::Loaded loaded = load(1);
      add(0, products, scales);

      start_products(reader.arrange(loaded), rows, products);
      ring.advance();
      await_stage();
      wgmma::wait_for_all(products);
      loaded = load(0);
      free_stage(shared.rings, slot);
      add(1, products, scales);
      slices = reader.arrange(loaded);
    }
  }

  __device__ void round_into(SlabRow* slab) const {
    for_each_pair([&](int piece, int row, float2 pair) {
      const int word = (half_ * kHalfWidth + column(piece)) / 2;
      uint32_t* vector = &slab[row][word / 4 ^ row % 8].x;
      vector[word % 4] = pack<__nv_bfloat16>(pair.x, pair.y);
    });
    ptx::fence_proxy_async_shared();  // Copies will overwrite the slab.
  }

  // Float32 results are too large for the slab, and go straight from the registers.
  __device__ void store_float32(Strip strip) const {
    float* results = static_cast<float*>(params_.halves[half_].result) +
                     index_of<Form::kProduct>(params_.problem, tile_, strip.origin) + column(0);
    const bool is_real[] = {has(0), has(1)};
    for_each_pair([&](int piece, int row, float2 pair) {
      ptx::store_if(row < strip.end && is_real[piece],
                    results + int64_t{row} * params_.problem.width + 64 * piece,
                    uint2{__float_as_uint(pair.x), __float_as_uint(pair.y)});
    });
  }

 private:
  using Reader = MatrixReader<Form>;
  static constexpr int kNumSums = kNumRows / 2;

  // The first of this lane's two, within the half.
  __device__ int column(int piece) const {
    return 64 * piece + 16 * warp_ + ptx::lane_id() / 4 * 2;
  }
  __device__ bool has(int piece) const {
    return column(piece) < params_.halves[half_].width - tile_.column;
  }

  __device__ void start_products(const typename Reader::Slices& slices, uint32_t rows,
                                 wgmma::NarrowSums& products) const {
    wgmma::fence();
#pragma unroll
    for (int i = 0; i < Reader::kNumSlices; ++i) {
      const uint32_t lines = rows + i / 4 * (Form::kMostRows * kLineBytes >> 4);
      wgmma::multiply<kNumRows, Form::kIsFp8>(products, slices.words[i],
                                              wgmma::describe<false>(lines, i % 4), i > 0);
    }
    wgmma::commit();
  }

  __device__ void add(int piece, const wgmma::NarrowSums& products,
                      const float4 (&scales)[kNumRows / 16]) {
#pragma unroll
    for (int i = 0; i < kNumSums; ++i) {
      const float4& four = scales[i / 8];
      const float scale = i & 4 ? (i & 1 ? four.w : four.z) : (i & 1 ? four.y : four.x);
      sums_[piece][i] = fmaf(products[i], scale, sums_[piece][i]);
      wgmma::settle(sums_[piece][i]);
    }
  }

  // Calls `use(piece, row, the sums of this lane's two columns)`.
  template <class Use>
  __device__ void for_each_pair(Use use) const {
#pragma unroll
    for (int piece = 0; piece < 2; ++piece) {
#pragma unroll
      for (int i = 0; i < kNumSums / 2; ++i) {
        const float upper = sums_[piece][i / 2 * 4 + i % 2];
        const float lower = sums_[piece][i / 2 * 4 + i % 2 + 2];
        use(piece, i / 2 * 8 + ptx::lane_id() % 4 * 2 + i % 2,
            Reader::is_swapped() ? float2{lower, upper} : float2{upper, lower});
      }
    }
  }

  const Params& params_;
  const Tile& tile_;
  const int half_, warp_;
  float sums_[2][kNumSums];
};

// With the least height that holds the strip. A sum's bits do not depend on it.
template <class Form, int kNumRows = Form::kMostRows>
__device__ __forceinline__ void multiply_tile(const Params& params, typename Form::Shared& shared,
                                              const Tile& tile, Strip strip, int warp,
                                              Cursor<kNumStages>& ring) {
  if constexpr (kNumRows > 32) {
    if (ptx::uniform(strip.end) <= kNumRows - 32) {
      return multiply_tile<Form, kNumRows - 32>(params, shared, tile, strip, warp, ring);
    }
  }
  Totals<Form, kNumRows> totals(params, tile, warp);
  totals.add_steps(shared, ring);
  if (params.problem.has_float32_results) {
    totals.store_float32(strip);
  } else {
    totals.round_into(shared.stages[ring.slot()].slab);
  }
}

template <class Form>
__device__ __forceinline__ void multiply_tiles(const Params& params, typename Form::Shared& shared,
                                               int warp) {
  TileQueue queue(shared.rings);
  Cursor<kNumStages> ring;
  for (Tile tile; queue.take(tile); ring.advance()) {
    const Strip strip = Form::strip_of(tile);
    multiply_tile<Form>(params, shared, tile, strip, warp, ring);
    const SlabShare<Form> slab{params, shared, tile, strip, warp, static_cast<int>(ring.slot())};
    params.problem.has_float32_results ? slab.close() : finish<__nv_bfloat16>(slab);
  }
}

}  // namespace jax_ep::matmul::scaled
