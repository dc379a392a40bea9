// Rows are moved a tile at a time. A reader fetches tiles into registers, either directly or
// through a ring in shared memory that bulk copies keep full.
#pragma once

#include "xla_ffi/kernels/ptx.cuh"
#include "xla_ffi/protocol/batch.h"

namespace jax_ep {

// Cuts a row into tiles of nearly equal size, each a whole number of warp-wide accesses but the
// last.
struct Tiling {
  int row_bytes, tile_bytes;

  __device__ Tiling(int row_bytes, int max_tile_bytes, int warp_bytes)
      : row_bytes(row_bytes),
        tile_bytes(round_up<uint32_t>(
            ceil_div<uint32_t>(row_bytes, ceil_div<uint32_t>(row_bytes, max_tile_bytes)),
            warp_bytes)) {}

  __device__ int bytes_at(int offset) const { return lesser(tile_bytes, row_bytes - offset); }
};

// A lane's part of a tile: every 32nd unit. Those past the tile's end hold anything.
template <class Unit, int kUnits>
struct Fragment {
  static constexpr int kWarpBytes = Warp::kLanes * sizeof(Unit);
  static constexpr int kMaxTileBytes = kUnits * kWarpBytes;

  Unit units[kUnits];

  static __device__ bool holds(int index, int num_bytes) {
    return Warp::lane() * static_cast<int>(sizeof(Unit)) + index * kWarpBytes < num_bytes;
  }
  __device__ void load(const char* tile, int num_bytes) {
    const Unit* source = reinterpret_cast<const Unit*>(tile) + Warp::lane();
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      units[i] = holds(i, num_bytes) ? source[i * Warp::kLanes] : Unit{};
    }
  }
};

// The tiles that a mover reads, in the order it reads them: for each run and each of its tiles,
// first the token if `kReadsToken`, then `sources[ref]` for each ref that `sources.has`.
template <bool kReadsToken, class Sources>
class TileSequence {
 public:
  struct Tile {
    const char* address;
    int num_bytes;   // 0 at the end.
    bool is_shared;  // Other ranks will read it too.
  };

  __device__ TileSequence(const Batch& batch, const View& view, Tiling tiling, Sources sources)
      : batch_(batch),
        tokens_(view.tokens),
        tokens_are_staged_(view.tokens_are_staged),
        tiling_(tiling),
        sources_(sources),
        refs_(batch.run(0)) {
    restart_refs();
  }

  __device__ Tile next() {
    while (run_ < batch_.num_runs) {
      const int position = position_++, offset = offset_;
      const bool is_token = kReadsToken && position < refs_.begin;
      const RowRef ref = is_token ? RowRef::absent() : batch_.refs[position];
      const char* row = is_token ? tokens_[batch_.token_rows[run_]] : sources_[ref];
      if (position_ == refs_.end || !Sources::kReadsRefs) next_tile();
      if (is_token || sources_.has(ref)) {
        return {row + offset, tiling_.bytes_at(offset), is_token && tokens_are_staged_};
      }
    }
    return {};
  }

 private:
  __device__ void restart_refs() { position_ = refs_.begin - kReadsToken; }

  __device__ void next_tile() {
    offset_ += tiling_.tile_bytes;
    if (offset_ >= tiling_.row_bytes) {
      offset_ = 0;
      if (++run_ < batch_.num_runs) refs_ = batch_.run(run_);
    }
    restart_refs();
  }

  const Batch& batch_;
  const Rows tokens_;
  const bool tokens_are_staged_;
  const Tiling tiling_;
  const Sources sources_;
  Span refs_;
  int run_ = 0, offset_ = 0, position_;
};

// Plain loads, as wide as `UnitType`. Works on any GPU, at any alignment.
template <class UnitType>
class DirectReader {
 public:
  using Unit = UnitType;
  static constexpr int kUnits = 4;
  static constexpr int kNumWarps = 16;
  static constexpr bool kIsCompiled = true;
  struct Storage {};

  __device__ explicit DirectReader(Storage&) {}
  __device__ void after_acquire() {}

  template <class Sequence>
  __device__ void start(Sequence&) {}

  template <class Sequence>
  __device__ Fragment<Unit, kUnits> read(Sequence&, const char* tile, int num_bytes) {
    Fragment<Unit, kUnits> fragment;
    fragment.load(tile, num_bytes);
    return fragment;
  }
};

// Bulk copies run a ring's length ahead of the warp, so that loads in flight cost no registers.
// Rows must be aligned to 16 bytes. Only the first lane issues copies.
class RingReader {
 public:
  using Unit = uint4;
  static constexpr int kUnits = 8;
  static constexpr int kNumWarps = 12;
  static constexpr bool kIsCompiled = JAX_EP_HAS_BULK_COPY;
  static constexpr int kNumStages = 4;
  static constexpr int kNumDraining = 1;  // Stages that stores may be reading while the rest load.
  static constexpr int kStageBytes = Fragment<Unit, kUnits>::kMaxTileBytes;

  struct Storage {
    alignas(128) char stages[kNumStages][kStageBytes];
    uint64_t barriers[kNumStages];
  };

  // Bulk copies pay for themselves only on rows that fill a warp-wide access.
  static JAX_EP_SHARED bool suits(int64_t row_bytes, int alignment) {
    return alignment == 16 && row_bytes >= 512;
  }

  __device__ explicit RingReader(Storage& storage) : storage_(storage) {
    if (Warp::lane() < kNumStages) ptx::init_barrier(barrier(Warp::lane()));
    ptx::fence_proxy_async_shared();  // Copies must find the barriers initialised.
    Warp::sync();
  }

  // Orders ordinary accesses before bulk loads: a flag's acquire, and this worker's own stores.
  __device__ void after_acquire() { ptx::fence_proxy_async_global(); }

  template <class Sequence>
  __device__ void start(Sequence& sequence) {
#pragma unroll 1
    for (int i = 0; i < kNumStages; ++i) refill(sequence);
  }

  // The tile must be the sequence's next.
  template <class Sequence>
  __device__ Fragment<Unit, kUnits> read(Sequence& sequence, const char*, int) {
    Fragment<Unit, kUnits> fragment;
    fragment.load(take(), kStageBytes);  // All of the stage, which spares a test for each unit.
    hand_over();
    refill(sequence);
    return fragment;
  }

  // Orders every lane's reads and writes of a stage before the first lane's next bulk copies.
  static __device__ void hand_over() {
    ptx::fence_proxy_async_shared();
    Warp::sync();
  }

  // After the first lane has worked the ring alone, and emptied it.
  __device__ void follow_first_lane() {
    oldest_ = newest_ = Warp::from_lane(oldest_, 0);
    parity_ = Warp::from_lane(parity_, 0);
  }

  // Waits for the oldest tile. Its stage stays taken until a `refill`.
  __device__ char* take() {
    wait_within_rank([&] { return ptx::try_wait(barrier(oldest_), parity_); });
    char* stage = storage_.stages[oldest_];
    if (++oldest_ == kNumStages) {
      oldest_ = 0;
      parity_ ^= 1;
    }
    return stage;
  }

  // Loads the sequence's next tile, if any.
  template <class Sequence>
  __device__ void refill(Sequence& sequence) {
    const auto tile = sequence.next();
    if (tile.num_bytes == 0) return;
    fill([&](uint32_t stage, uint32_t barrier) {
      ptx::expect_bytes(barrier, tile.num_bytes);
      ptx::bulk_load(stage, tile.address, tile.num_bytes, barrier, policy(tile.is_shared));
    });
  }

  // The first lane calls `load(stage, barrier)`, for the stage that has been free the longest.
  template <class Load>
  __device__ void fill(Load load) {
    if (is_first_lane()) load(ptx::shared_address(storage_.stages[newest_]), barrier(newest_));
    if (++newest_ == kNumStages) newest_ = 0;
  }

  // Rows that are used once should not push staged rows out of L2.
  static __device__ uint64_t policy(bool will_be_read_soon) {
    return will_be_read_soon ? ptx::evict_normal_policy() : ptx::evict_first_policy();
  }

 private:
  __device__ uint32_t barrier(int stage) const {
    return ptx::shared_address(&storage_.barriers[stage]);
  }

  Storage& storage_;
  int oldest_ = 0, newest_ = 0;
  uint32_t parity_ = 0;
};

}  // namespace jax_ep
