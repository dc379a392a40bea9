// Quantising a tile to FP8 and back in place, in a stage of the ring, so that bulk copies bring it
// and take it away. A warp's own stores would hold up its neighbours' loads and shuffles.
#pragma once

#include "xla_ffi/kernels/fp8.cuh"
#include "xla_ffi/kernels/tiles.cuh"

namespace jax_ep::fp8 {

// Each lane has 128 consecutive bytes of the unquantised tile, so few lanes share a group. All
// lanes call these together.
template <class Element>
class Stage {
 public:
  // Returns the scale of this lane's group.
  static __device__ float quantize(char* stage, int num_channels, bool power_of_two) {
    uint4 plain[kNumPieces] = {};
#pragma unroll
    for (int i = 0; i < kNumPieces; ++i) {
      if (piece(i) * kPieceChannels < num_channels) plain[i] = at<uint4>(stage, i);
    }
    const float scale = scale_of<Element, /*kNumLanes=*/sizeof(Element)>(plain, power_of_two);
    const float inverse = reciprocal(scale);
    Warp::sync();  // Every lane has read what the others overwrite.
#pragma unroll
    for (int i = 0; i < kNumPieces; ++i) {
      at<Packed>(stage, i) = pack<Packed>(Values<Element, uint4>::widen(plain[i]), inverse);
    }
    return scale;
  }

  static __device__ void restore(char* stage, float scale) {
    Packed packed[kNumPieces];
#pragma unroll
    for (int i = 0; i < kNumPieces; ++i) packed[i] = at<Packed>(stage, i);
    Warp::sync();  // As above.
#pragma unroll
    for (int i = 0; i < kNumPieces; ++i) {
      at<uint4>(stage, i) = unpack<Element, uint4>(packed[i], scale);
    }
  }

 private:
  static constexpr int kNumPieces = RingReader::kUnits;
  static constexpr int kPieceChannels = sizeof(uint4) / sizeof(Element);
  static_assert(kNumPieces * sizeof(uint4) == kFp8GroupChannels);
  using Packed = std::conditional_t<kPieceChannels == 8, uint2, uint32_t>;

  // Lanes take their pieces in different orders, so that they meet in no bank at any width.
  static __device__ int piece(int index) {
    const uint32_t lane = Warp::lane();
    return (lane * kNumPieces + (lane + lane / kNumPieces) % kNumPieces) ^ index;
  }

  template <class Piece>
  static __device__ Piece& at(char* stage, int index) {
    return reinterpret_cast<Piece*>(stage)[piece(index)];
  }
};

// A mover's `convert`. All lanes follow the ring, and meet at every tile.
class RingConverter {
 public:
  __device__ RingConverter(RingReader& ring, const Batch& batch, const View& view,
                           const View& scales, Wire wire)
      : ring_(ring),
        batch_(batch),
        view_(view),
        scales_(scales),
        wire_(wire),
        shift_(wire.type == ElementType::kFloat32 ? 2 : 1),
        tile_channels_(RingReader::kStageBytes >> shift_) {}

  __device__ void run() {
    ring_.follow_first_lane();
    ptx::wait_for_stores_to_read<0>();  // The previous batch has left the ring.
#pragma unroll 1
    for (int i = 0; i < RingReader::kNumStages; ++i) refill();
    int num_taken = 0;
#pragma unroll 1
    for (Tile tile{}; tile.run < batch_.num_runs; advance(tile)) {
      convert(tile, ring_.take());
      if (++num_taken > RingReader::kNumDraining) {
        ptx::wait_for_stores_to_read<RingReader::kNumDraining>();
        refill();
      }
    }
  }

 private:
  // In FP8 a tile fills at most half of its stage. The scales that are loaded with it go here.
  static constexpr int kScalesOffset = RingReader::kStageBytes / 2;

  struct Tile {
    int run, first_channel;
  };

  __device__ int count_channels(Tile tile) const {
    return lesser(tile_channels_, view_.num_bytes - tile.first_channel);
  }
  static __device__ int scales_offset(Tile tile) {
    return tile.first_channel / (kFp8GroupChannels / sizeof(float));
  }

  __device__ void advance(Tile& tile) const {
    tile.first_channel += tile_channels_;
    if (tile.first_channel >= view_.num_bytes) tile = {tile.run + 1, 0};
  }

  __device__ void refill() {
    if (next_.run == batch_.num_runs) return;
    ring_.fill([&](uint32_t stage, uint32_t barrier) {
      const bool is_fp8 = view_.tokens_are_staged;
      const int row = batch_.token_rows[next_.run], shift = is_fp8 ? 0 : shift_;
      const uint32_t count = count_channels(next_);
      // Staged scales are padded to 16 bytes.
      const uint32_t scales_bytes =
          is_fp8 ? ceil_div<uint32_t>(count, 4 * kFp8GroupChannels) * 16 : 0;
      const uint64_t policy = RingReader::policy(is_fp8);
      ptx::expect_bytes(barrier, (count << shift) + scales_bytes);
      ptx::bulk_load(stage, view_.tokens[row] + (next_.first_channel << shift), count << shift,
                     barrier, policy);
      if (!is_fp8) return;
      ptx::bulk_load(stage + kScalesOffset, scales_.tokens[row] + scales_offset(next_),
                     scales_bytes, barrier, policy);
    });
    advance(next_);
  }

  __device__ void convert(Tile tile, char* stage) const {
    const int group = Warp::lane() >> shift_;
    float scale;
    if (view_.tokens_are_staged) {
      scale = reinterpret_cast<float*>(stage + kScalesOffset)[group];
    } else {
      with_element(wire_.type, [&](auto element) {
        scale = Stage<decltype(element)>::quantize(stage, count_channels(tile),
                                                   wire_.encoding == Encoding::kPowerOfTwoFp8);
      });
      if (!store_fp8(tile, stage, group, scale)) return;
      ptx::wait_for_stores_to_read<0>();  // `restore` syncs before it writes.
    }
    with_element(wire_.type,
                 [&](auto element) { Stage<decltype(element)>::restore(stage, scale); });
    store_restored(tile, stage);
  }

  // Returns whether it has left rows that want the tile restored.
  __device__ bool store_fp8(Tile tile, const char* stage, int group, float scale) const {
    const Span refs = batch_.run(tile.run);
    const int count = count_channels(tile);
    const bool stores_scale = Warp::lane() == group << shift_ && group * kFp8GroupChannels < count;
    bool has_left_rows = false;
    RingReader::hand_over();
#pragma unroll 1
    for (int i = refs.begin; i < refs.end; ++i) {
      const RowRef ref = batch_.refs[i];
      if (ref.is_row() && wire_.encoding == Encoding::kThroughFp8) {
        has_left_rows = true;
        continue;
      }
      if (is_first_lane()) {
        ptx::bulk_store(view_[ref] + tile.first_channel, ptx::shared_address(stage), count,
                        RingReader::policy(ref.is_staged()));
      }
      if (stores_scale) reinterpret_cast<float*>(scales_[ref] + scales_offset(tile))[group] = scale;
    }
    ptx::commit_stores();
    return has_left_rows;
  }

  __device__ void store_restored(Tile tile, const char* stage) const {
    const Span refs = batch_.run(tile.run);
    RingReader::hand_over();
#pragma unroll 1
    for (int i = refs.begin; i < refs.end; ++i) {
      const RowRef ref = batch_.refs[i];
      if (!ref.is_row() || !is_first_lane()) continue;
      ptx::bulk_store(view_.rows[ref.index()] + (tile.first_channel << shift_),
                      ptx::shared_address(stage), count_channels(tile) << shift_,
                      RingReader::policy(false));
    }
    ptx::commit_stores();
  }

  RingReader& ring_;
  const Batch& batch_;
  const View &view_, &scales_;
  const Wire wire_;
  const int shift_;  // From channels to bytes, unquantised. Also from groups to lanes.
  const int tile_channels_;
  Tile next_{};  // To load.
};

}  // namespace jax_ep::fp8
