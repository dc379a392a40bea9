// The order of the tiles, and how tiles and stages pass among a cluster's warps.
//
// Clusters draw tile numbers from one counter. That evens out short tiles and uneven groups, and a
// cluster whose SMs another kernel holds simply draws none. Who makes a tile changes none of its
// bits.
#pragma once

#include "xla_ffi/matmul/layout.cuh"
#include "xla_ffi/matmul/ptx.cuh"
#include "xla_ffi/protocol/portable.h"

namespace jax_ep::matmul {

// Tiles run down bands this many tiles high, so that those in flight share their operands in L2.
constexpr int kBandHeight = 8;

__device__ __forceinline__ int count_pieces(int length, int piece) {
  return ceil_div<uint32_t>(length, piece);
}

// Finds the tiles of ascending numbers. A whole warp runs it, and each lane knows one of 32 groups.
// A tile has `kHeight` rows, and a step takes `kStepDepth` terms of its sums.
template <Product kProduct, int kHeight, int kStepDepth>
class Scheduler {
 public:
  __device__ explicit Scheduler(const Params& params) : params_(params) {}

  // The number is in lane 0. Nothing waits for it until it is used. After a turn it is too large.
  __device__ uint32_t draw() {
    const bool has_ended =
        num_drawn_++ == params_.tiles_per_turn && blockIdx.x >= params_.num_lasting_blocks;
    return ptx::lane_id() == 0 && !has_ended ? atomicAdd(params_.problem.counter, 1) : UINT32_MAX;
  }

  __device__ Tile locate(uint32_t drawn) {
    const uint32_t number = __shfl_sync(~0u, drawn, 0);
    uint32_t later;
    while (!(later = __ballot_sync(~0u, number < end_tile_))) {
      first_group_ += 32;
      if (first_group_ > params_.problem.num_groups) return {-1};
      read_groups();
    }
    const int lane = __ffs(later) - 1;
    const int start = __shfl_sync(~0u, start_, lane), end = __shfl_sync(~0u, end_, lane);
    const uint32_t first_tile = __shfl_sync(~0u, end_tile_ - num_tiles_, lane);
    return place(first_group_ + lane, start, end, number - first_tile);
  }

 private:
  static constexpr bool kSumsRows = kProduct == Product::kWeights;

  __device__ int height(int start, int end) const {
    return kSumsRows ? params_.problem.depth : end - start;
  }

  // A tail that is to be zeroed is one more group, whose tiles take no steps.
  __device__ void read_groups() {
    const Problem& problem = params_.problem;
    const int group = first_group_ + ptx::lane_id();
    const bool is_tail = !kSumsRows && problem.zero_tail && group == problem.num_groups;
    num_tiles_ = 0;
    if (group < problem.num_groups || is_tail) {
      start_ = problem.bounds[group];
      end_ = is_tail ? problem.num_rows : problem.bounds[group + 1];
      num_tiles_ = count_pieces(height(start_, end_), kHeight) * params_.num_across;
    }
    end_tile_ = __shfl_sync(~0u, end_tile_, 31) + running_sum<uint32_t>(num_tiles_);
  }

  __device__ Tile place(int group, int start, int end, uint32_t number) const {
    const Problem& problem = params_.problem;
    const uint32_t num_down = count_pieces(height(start, end), kHeight);
    const uint32_t band_top = number / (kBandHeight * params_.num_across) * kBandHeight;
    const uint32_t band_height = min(num_down - band_top, kBandHeight);
    const uint32_t rest = number - band_top * params_.num_across;
    Tile tile{group};
    tile.across = rest / band_height;
    tile.column = tile.across * (params_.is_paired ? kHalfWidth : kTileWidth);
    tile.top = (kSumsRows ? 0 : start) + (band_top + rest % band_height) * kHeight;
    tile.bottom = kSumsRows ? problem.depth : end;
    if (kSumsRows) {
      tile.num_steps = count_pieces(end - start, kStepDepth);
      tile.first_row = start;
      tile.num_blank = (start - end) & (kStepDepth - 1);
    } else if (group < problem.num_groups) {
      tile.num_steps = count_pieces(problem.depth, kStepDepth) * (problem.left[1] ? 2 : 1);
    }
    return tile;
  }

  const Params& params_;
  int first_group_ = -32;
  int start_ = 0, end_ = 0;
  uint32_t num_tiles_ = 0, end_tile_ = 0, num_drawn_ = 0;
};

// The first block's loader publishes each tile, and every warp of the cluster takes it.
class TileQueue {
 public:
  static constexpr int kNumTakers = kClusterSize * kNumWarps;

  __device__ explicit TileQueue(Rings& rings) : rings_(rings) {}

  // Publishes the tile that this warp will take next.
  __device__ void publish(const Tile& tile) {
    const int slot = cursor_.slot(), block = ptx::lane_id();
    // Pairs with the arrivals in `take`: all have read the tile that was here.
    ptx::wait(rings_.tile_freed[slot], cursor_.lap() ^ 1);
    if (block < kClusterSize) {
      int4* to = reinterpret_cast<int4*>(&rings_.tiles[slot]);
      uint64_t& filled = rings_.tile_filled[slot];
      ptx::expect_bytes_in(block, filled, sizeof(Tile));
      ptx::send(block, to[0], {tile.group, tile.top, tile.bottom, tile.column}, filled);
      ptx::send(block, to[1], {tile.num_steps, tile.first_row, tile.num_blank, tile.across},
                filled);
    }
    __syncwarp();
  }

  // False once there are no more.
  __device__ bool take(Tile& tile) {
    const int slot = cursor_.slot();
    // Pairs with the sends in `publish`, whose bytes end the phase.
    ptx::wait_for_cluster(rings_.tile_filled[slot], cursor_.lap());
    tile = rings_.tiles[slot];
    cursor_.advance();
    // An arrival at another block can overtake this block's loads, and a fence for the whole
    // cluster would wait for every store in flight. So the arrival depends on all that the lanes
    // have read.
    const int signs = tile.group | tile.top | tile.bottom | tile.column | tile.num_steps |
                      tile.first_row | tile.num_blank | tile.across;
    if (__any_sync(~0u, signs < 0)) return false;
    if (ptx::lane_id() == 0) ptx::arrive_in(0, rings_.tile_freed[slot]);
    return true;
  }

 private:
  Rings& rings_;
  Cursor<kQueueLength> cursor_;
};

// Every thread of the cluster calls this first, and after initialising any other barriers in
// thread 0. A stage is full after `num_fillers` arrivals.
__device__ __forceinline__ void start_rings(Rings& rings, int num_fillers) {
  if (threadIdx.x == 0) {
    for (uint64_t& barrier : rings.stage_filled) ptx::init_barrier(barrier, num_fillers);
    for (uint64_t& barrier : rings.stage_freed) {
      ptx::init_barrier(barrier, kClusterSize * kNumWorkerWarps);
    }
    for (uint64_t& barrier : rings.tile_filled) ptx::init_barrier(barrier, 1);
    for (uint64_t& barrier : rings.tile_freed) ptx::init_barrier(barrier, TileQueue::kNumTakers);
    // With the meeting, puts this before any arrival or copy, from either block.
    ptx::fence_barrier_init();
  }
  ptx::meet_cluster_relaxed();
}

// Late enough that a busy cluster holds no tile back, and early enough to hide the counter's
// latency.
constexpr int kStepsAfterDraw = 4;

// The loader's loop. It runs ahead into the next tile, so the ring never drains. One lane calls
// `fill(tile, step, slot)` for each of a tile's steps, and `kNumExtraSteps` more times.
template <class Scheduler, int kNumExtraSteps, class Fill>
__device__ __forceinline__ void fill_ring(const Params& params, Rings& rings, Fill fill) {
  const bool schedules = ptx::block_in_cluster() == 0;
  Scheduler scheduler(params);
  TileQueue queue(rings);
  Cursor<kNumStages> ring;
  uint32_t drawn = schedules ? scheduler.draw() : 0;
  while (true) {
    if (schedules) queue.publish(scheduler.locate(drawn));
    Tile tile;
    if (!queue.take(tile)) return;
    if (schedules && tile.num_steps < kStepsAfterDraw) drawn = scheduler.draw();
#pragma unroll 1
    for (int step = 0; step < tile.num_steps + kNumExtraSteps; ++step, ring.advance()) {
      if (schedules && step == tile.num_steps - kStepsAfterDraw) drawn = scheduler.draw();
      // Pairs with `free_stage`. The workers of both blocks have read the stage, so both may be
      // written. Their reads also came after the end of the last phase of both `stage_filled`.
      ptx::wait(rings.stage_freed[ring.slot()], ring.lap() ^ 1);
      __syncwarp();  // No lane is left to wait for a phase that the copies could let pass.
      if (ptx::elect()) fill(tile, step, ring.slot());
    }
  }
}

// Tells both blocks that this worker warp has finished with a stage. Where no copy joins the
// blocks, an arrival can overtake another warp's for the stage's last use, and count in its place.
// That is safe because it then proves that the other warp has arrived at the first block.
__device__ __forceinline__ void free_stage(Rings& rings, int slot) {
  if (ptx::lane_id() < kClusterSize) ptx::arrive_in(ptx::lane_id(), rings.stage_freed[slot]);
}

}  // namespace jax_ep::matmul
