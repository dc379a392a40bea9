// What the warps of a kernel share: its parameters, the shape of a tile, and shared memory.
//
// A cluster of two blocks makes a tile of 256 x 256 results. In each block, one warp loads operands
// into a ring of stages. Two warpgroups, the workers, each multiply a strip of 64 rows. They round
// their sums and leave them in slabs, from which three more warps, the writers, finish and store
// them while the workers are at the next tile.
#pragma once

#include <cuda.h>

#include "xla_ffi/matmul/matmul.h"

namespace jax_ep::matmul {

constexpr int kSide = 64;  // Of a box, which is what one copy brings. Its lines are 128 bytes.
constexpr int kBoxBytes = kSide * kSide * 2;
constexpr int kClusterSize = 2;
constexpr int kNumWorkers = 2;
constexpr int kTileHeight = kClusterSize * kNumWorkers * kSide;
constexpr int kHalfWidth = kTileWidth / 2;
constexpr int kNumStages = 4;
constexpr int kNumWorkerWarps = 4 * kNumWorkers;
constexpr int kNumWriters = 3;
constexpr int kNumWarps = kNumWorkerWarps + 1 + kNumWriters;
constexpr int kSlabRows = 8;  // Half of a worker warp's rows.
constexpr int kQueueLength = 2;

// The two halves of a tile's columns are either neighbours in one array, or the same columns of
// two. In the first case the second half's pointers are advanced by `offset`.
struct Half {
  int offset;
  int width;  // What is left of the array's, after `offset`.
  const float* bias;
  void* result;
  void* activated;
};

struct Params {
  CUtensorMap left[2], right[2];
  Problem problem;
  Half halves[2];
  bool is_paired;  // Whether the halves are in two arrays.
  int num_across;  // Tiles in a row of them.
  // The first blocks stay until no tile is left. Any others end after so many tiles.
  uint32_t num_lasting_blocks, tiles_per_turn;
};

struct alignas(16) Tile {
  int group;        // Negative when no tile is left. No other field ever is.
  int top, bottom;  // Rows of the result. The tile may end before `bottom`.
  int column;
  int num_steps;
  int first_row;  // kWeights: where the group starts.
  int num_blank;  // kWeights: the lines of zeros that lead its first step.
  int across;     // `column`, in tiles.
};

// A worker's 64 rows. Those from `begin` to `end` are real, and row 0 is the result's `origin`.
struct Strip {
  int origin, begin, end;

  __device__ bool is_empty() const { return begin == end; }
  __device__ bool has(int row) const { return begin <= row && row < end; }
};

// Strips alternate between the blocks, so that a tile of up to two takes half the time.
template <Product kProduct>
__device__ __forceinline__ Strip strip_of(const Tile& tile, int block, int worker) {
  const int offset = (worker * kClusterSize + block) * kSide;
  const int count = max(min(tile.bottom - tile.top - offset, kSide), 0);
  const int begin = kProduct == Product::kWeights ? 0 : kSide - count;  // See `corner_of_rows`.
  return {count ? tile.top + offset - begin : 0, begin, begin + count};
}

// The index of a row's first value in the tile, in arrays like the result.
template <Product kProduct>
__device__ __forceinline__ int64_t index_of(const Problem& problem, const Tile& tile, int row) {
  const int64_t above = kProduct == Product::kWeights ? int64_t{tile.group} * problem.depth : 0;
  return (above + row) * problem.width + tile.column;
}

struct Stage {
  char left[kNumWorkers][kBoxBytes];
  char right[kTileWidth / kSide][kBoxBytes];
};

// Vector v of row r is at [r][v ^ r % 8], so that neither rows nor columns meet in a bank.
using SlabRow = uint4[kTileWidth / 8];

// Each buffer has two barriers: one passes it to its readers, and the other back.
struct Rings {
  Tile tiles[kQueueLength];
  uint64_t tile_filled[kQueueLength], tile_freed[kQueueLength];
  uint64_t stage_filled[kNumStages], stage_freed[kNumStages];
};

struct Shared {
  Stage stages[kNumStages];
  SlabRow slabs[kNumWorkerWarps][kSlabRows];
  uint64_t slab_filled[kNumWorkerWarps], slab_freed[kNumWorkerWarps];
  Rings rings;
};

// A place in a ring of buffers. A new barrier counts as having ended a phase of parity 1, so a wait
// for `lap ^ 1` passes at once in the first lap.
template <int kLength>
struct Cursor {
  uint32_t count = 0;

  __device__ uint32_t slot() const { return count % kLength; }
  __device__ uint32_t previous_slot() const { return (count - 1) % kLength; }
  __device__ uint32_t lap() const { return count / kLength % 2; }
  __device__ void advance() { ++count; }
};

}  // namespace jax_ep::matmul
