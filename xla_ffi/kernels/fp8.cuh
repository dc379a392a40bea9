// Quantising rows to FP8 and back as they pass through registers, which works on any GPU and for
// any rows. fp8_scales.cuh has the formulas.
#pragma once

#include <cuda_fp8.h>

#include <type_traits>

#include "xla_ffi/kernels/fp8_scales.cuh"
#include "xla_ffi/kernels/ptx.cuh"
#include "xla_ffi/kernels/values.cuh"
#include "xla_ffi/protocol/batch.h"
#include "xla_ffi/protocol/wire.h"

namespace jax_ep::fp8 {

// Eight lanes share a group, and take turns in it piece by piece, so each access fills its sectors.
inline constexpr int kLaneChannels = 16;
inline constexpr int kWarpChannels = kLaneChannels * Warp::kLanes;
inline constexpr int kGroupLanes = kFp8GroupChannels / kLaneChannels;

// `kIsAligned` promises that rows start on 16 bytes, and hold whole lanes' worth of channels.
// Otherwise a lane has one piece.
template <class Element, bool kIsAligned, int kPieceChannels>
struct alignas(16) Channels {
  static constexpr int kPieceBytes = kPieceChannels * sizeof(Element);
  static constexpr int kNumPieces = kLaneChannels / kPieceChannels;
  static constexpr int kTurnChannels = kGroupLanes * kPieceChannels;
  using Piece = std::conditional_t<kPieceBytes == 4, uint32_t,
                                   std::conditional_t<kPieceBytes == 8, uint2, uint4>>;
  Piece pieces[kLaneChannels * sizeof(Element) / sizeof(Piece)];

  // Channels past the row's end are zero.
  static __device__ Channels load(const char* row, int first, int hidden) {
    Channels channels{};
    const Element* source = reinterpret_cast<const Element*>(row) + first;
    if constexpr (kIsAligned) {
#pragma unroll
      for (int i = 0; i < kNumPieces; ++i) {
        const Piece* piece = reinterpret_cast<const Piece*>(source) + i * kGroupLanes;
        if (first + i * kTurnChannels < hidden) channels.pieces[i] = *piece;
      }
    } else {
      Element elements[kLaneChannels];
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i)
        elements[i] = first + i < hidden ? source[i] : Element{};
      memcpy(&channels, elements, sizeof channels);
    }
    return channels;
  }

  // Staged rows are about to be read, so they may stay in L2; results are streamed.
  __device__ void store(char* row, int first, int hidden, bool is_staged) const {
    Element* target = reinterpret_cast<Element*>(row) + first;
    if constexpr (kIsAligned) {
#pragma unroll
      for (int i = 0; i < kNumPieces; ++i) {
        Piece* piece = reinterpret_cast<Piece*>(target) + i * kGroupLanes;
        if (first + i * kTurnChannels < hidden) {
          is_staged ? __stwb(piece, pieces[i]) : __stcs(piece, pieces[i]);
        }
      }
    } else {
      Element elements[kLaneChannels];
      memcpy(elements, this, sizeof elements);
#pragma unroll
      for (int i = 0; i < kLaneChannels; ++i) {
        if (first + i < hidden) target[i] = elements[i];
      }
    }
  }
};

// The bits of a float. Magnitudes are compared as integers, among which NaN is the largest.
template <class Element, class Plain>
__device__ __forceinline__ uint32_t largest_magnitude(const Plain& plain) {
  uint32_t words[sizeof plain / 4], largest = 0;
  memcpy(words, &plain, sizeof plain);
  if constexpr (sizeof(Element) == 4) {
#pragma unroll
    for (uint32_t word : words) largest = max(largest, word & 0x7fffffff);
    return largest;
  } else {
#pragma unroll
    for (uint32_t pair : words) largest = __vmaxu2(largest, pair & 0x7fff7fff);
    const uint16_t bits = max(largest >> 16, largest & 0xffff);
    return __float_as_uint(Values<Element, uint16_t>::widen(bits).values[0]) & 0x7fffffff;
  }
}

// The scale of a group that `kNumLanes` neighbouring lanes hold.
template <class Element, int kNumLanes, class Plain>
__device__ __forceinline__ float scale_of(const Plain& plain, bool power_of_two) {
  uint32_t largest = max(largest_magnitude<Element>(plain), __float_as_uint(kTokenFloor));
#pragma unroll
  for (int step = 1; step < kNumLanes; step *= 2) {
    largest = max(largest, Warp::from_lane(largest, Warp::lane() ^ step));
  }
  return scale_for(largest, power_of_two);
}

template <class Packed, class Wide>
__device__ __forceinline__ Packed pack(const Wide& wide, float inverse) {
  __nv_fp8x2_storage_t pairs[Wide::kCount / 2];
#pragma unroll
  for (int i = 0; i < Wide::kCount / 2; ++i) {
    const float2 pair{wide.values[2 * i] * inverse, wide.values[2 * i + 1] * inverse};
    pairs[i] = __nv_cvt_float2_to_fp8x2(pair, __NV_SATFINITE, __NV_E4M3);
  }
  Packed packed;
  static_assert(sizeof pairs == sizeof packed);
  memcpy(&packed, pairs, sizeof packed);
  return packed;
}

// Each value of `packed` times the scale, rounded.
template <class Element, class Unit, class Packed>
__device__ __forceinline__ Unit unpack(const Packed& packed, float scale) {
  using Wide = Values<Element, Unit>;
  __nv_fp8x2_storage_t pairs[Wide::kCount / 2];
  static_assert(sizeof pairs == sizeof packed);
  memcpy(pairs, &packed, sizeof pairs);
  Wide wide;
#pragma unroll
  for (int i = 0; i < Wide::kCount / 2; ++i) {
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pairs[i], __NV_E4M3));
    wide.values[2 * i] = pair.x * scale;
    wide.values[2 * i + 1] = pair.y * scale;
  }
  return wide.narrow();
}

template <class Element, bool kIsAligned>
class Codec {
 public:
  static __device__ __noinline__ void quantize(const Batch& batch, View view, View scales,
                                               Encoding encoding) {
    const int hidden = view.num_bytes;
    prefetch(batch, view, 0);
    for (int run = 0; run < batch.num_runs; ++run) {
      prefetch(batch, view, run + 1);
      const char* token = view.tokens[batch.token_rows[run]];
      Plain plain[kSteps];
      for_each_step(0, [&](int i, int first) { plain[i] = Plain::load(token, first, hidden); });
#pragma unroll 1
      for (int base = 0; base < hidden; base += kTileChannels) {
        Tile tile;
        for_each_step(base, [&](int i, int first) {
          const Plain current = plain[i];
          plain[i] = Plain::load(token, first + kTileChannels, hidden);
          tile.scales[i] =
              scale_of<Element, kGroupLanes>(current, encoding == Encoding::kPowerOfTwoFp8);
          tile.values[i] = pack<Packed>(Wide::widen(current), reciprocal(tile.scales[i]));
        });
        const bool restores = encoding == Encoding::kThroughFp8;
        if (restores) store_restored(tile, base, batch, run, view);
        for (int index = batch.run(run).begin; index < batch.run(run).end; ++index) {
          const RowRef ref = batch.refs[index];
          if (restores && ref.is_row()) continue;
          char* values = view[ref];
          float* factors = reinterpret_cast<float*>(scales[ref]);
          for_each_step(base, [&](int i, int first) {
            tile.values[i].store(values, first, hidden, ref.is_staged());
            if (first < hidden && Warp::lane() % kGroupLanes == 0) {
              factors[first / kFp8GroupChannels] = tile.scales[i];
            }
          });
        }
      }
    }
  }

  static __device__ __noinline__ void restore(const Batch& batch, View view, View scales) {
    const int hidden = view.num_bytes;
    for (int run = 0; run < batch.num_runs; ++run) {
      const char* values = view.tokens[batch.token_rows[run]];
      const float* factors = reinterpret_cast<const float*>(scales.tokens[batch.token_rows[run]]);
      for (int base = 0; base < hidden; base += kTileChannels) {
        Tile tile;
        for_each_step(base, [&](int i, int first) {
          tile.values[i] = Packed::load(values, first, hidden);
          tile.scales[i] = first < hidden ? factors[first / kFp8GroupChannels] : 0;
        });
        store_restored(tile, base, batch, run, view);
      }
    }
  }

 private:
  static constexpr int kPieceChannels = kIsAligned ? 16 / sizeof(Element) : kLaneChannels;
  using Plain = Channels<Element, kIsAligned, kPieceChannels>;
  using Packed = Channels<uint8_t, kIsAligned, kPieceChannels>;
  using Wide = Values<Element, Plain>;

  // Warp-wide steps that are taken together, so that their latencies overlap.
  static constexpr int kSteps = kIsAligned ? 2 : 1;
  static constexpr int kTileChannels = kSteps * kWarpChannels;

  struct Tile {
    Packed values[kSteps];
    float scales[kSteps];
  };

  // Calls `step(index, this lane's first channel)`.
  template <class Step>
  static __device__ __forceinline__ void for_each_step(int base, Step step) {
    const int first = Warp::lane() / kGroupLanes * kFp8GroupChannels +
                      Warp::lane() % kGroupLanes * kPieceChannels;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) step(i, base + i * kWarpChannels + first);
  }

  static __device__ __forceinline__ void store_restored(const Tile& tile, int base,
                                                        const Batch& batch, int run,
                                                        const View& view) {
    Plain plain[kSteps];
    for_each_step(base, [&](int i, int) {
      plain[i] = unpack<Element, Plain>(tile.values[i], tile.scales[i]);
    });
    for (int index = batch.run(run).begin; index < batch.run(run).end; ++index) {
      if (!batch.refs[index].is_row()) continue;
      char* row = view[batch.refs[index]];
      for_each_step(base, [&](int i, int first) {
        plain[i].store(row, first, view.num_bytes, /*is_staged=*/false);
      });
    }
  }

  // A token takes several rounds of loads, and only the first should wait for DRAM.
  static __device__ void prefetch(const Batch& batch, const View& view, int run) {
    if (run >= batch.num_runs) return;
    const int num_bytes = lesser<int64_t>(view.tokens.stride, 32 << 10);
#pragma unroll 1
    for (int offset = Warp::lane() * 128; offset < num_bytes; offset += Warp::kLanes * 128) {
      ptx::prefetch_to_l2(view.tokens[batch.token_rows[run]] + offset);
    }
  }
};

// Calls `use(an element of this type)`.
template <class Use>
__device__ __forceinline__ void with_element(ElementType type, Use use) {
  if (type == ElementType::kBfloat16) {
    use(__nv_bfloat16{});
  } else if (type == ElementType::kFloat16) {
    use(__half{});
  } else {
    use(float{});
  }
}

// Calls `use(codec)` with the Codec for these tokens.
template <class Use>
__device__ void with_codec(const View& view, ElementType type, Use use) {
  with_element(type, [&](auto element) {
    using Element = decltype(element);
    view.alignment() == 16 ? use(Codec<Element, true>{}) : use(Codec<Element, false>{});
  });
}

}  // namespace jax_ep::fp8
