// The mover that copies rows, bit for bit or through FP8. protocol/batch.h describes the interface.
#pragma once

#include "xla_ffi/kernels/fp8_stage.cuh"
#include "xla_ffi/kernels/tiles.cuh"

namespace jax_ep {

// Lanes are spread over all the units of a batch, so that narrow rows still fill the warp.
template <class Unit>
__device__ void copy_by_lanes(const Batch& batch, const View& view) {
  constexpr int kInFlight = 4;
  const uint32_t units_per_row = view.num_bytes / sizeof(Unit);
  const uint32_t num_units = batch.num_runs * units_per_row;
#pragma unroll 1
  for (uint32_t base = Warp::lane(); base < num_units; base += kInFlight * Warp::kLanes) {
    Unit units[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t index = base + i * Warp::kLanes;
      if (index >= num_units) break;
      const char* token = view.tokens[batch.token_rows[index / units_per_row]];
      units[i] = reinterpret_cast<const Unit*>(token)[index % units_per_row];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t index = base + i * Warp::kLanes;
      if (index >= num_units) break;
      const Span refs = batch.run(index / units_per_row);
#pragma unroll 1
      for (int ref = refs.begin; ref < refs.end; ++ref) {
        reinterpret_cast<Unit*>(view[batch.refs[ref]])[index % units_per_row] = units[i];
      }
    }
  }
}

// With a RingReader, wide rows pass through shared memory and never touch a register.
template <class TileReader>
class CopyMover {
 public:
  using Reader = TileReader;

  __device__ explicit CopyMover(typename Reader::Storage& storage) : reader_(storage) {}

  __device__ void after_acquire() { reader_.after_acquire(); }

  __device__ void before_release() {
    if constexpr (kHasRing) {
      ptx::wait_for_stores_to_complete();
      // Orders the finished bulk stores before the release, which is an ordinary store.
      ptx::fence_proxy_async_global();
    }
  }

  // Narrow arrays, such as scales, are copied while the first loads of the wide one before them are
  // in flight. So both cost one round trip.
  template <class ViewOf>
  __device__ void copy(const Batch& batch, int num_arrays, ViewOf view_of) {
#pragma unroll 1
    for (int index = 0; index < num_arrays;) {
      const View first = view_of(index);
      const bool is_wide = suits_ring(first);
      const Tiling tiling(first.num_bytes, RingReader::kStageBytes, 128);
      Tokens tokens(batch, first, tiling, {});
      // One lane works the ring: others could fall a whole phase behind on its barriers.
      if constexpr (kHasRing) {
        if (is_wide && is_first_lane()) {
          ptx::wait_for_stores_to_read<0>();  // The previous batch has left the ring.
          reader_.start(tokens);
        }
        Warp::sync();
      }
#pragma unroll 1
      for (index += is_wide; index < num_arrays && !suits_ring(view_of(index)); ++index) {
        copy_narrow(batch, view_of(index));
      }
      if constexpr (kHasRing) {
        if (is_wide && is_first_lane()) drain_ring(batch, first, tiling, tokens);
        Warp::sync();
      }
    }
  }

  __device__ void convert(const Batch& batch, const View& view, const View& scales, Wire wire) {
    if constexpr (kHasRing) {
      if (suits_ring(view)) return fp8::RingConverter(reader_, batch, view, scales, wire).run();
    }
    fp8::with_codec(view, wire.type, [&](auto codec) {
      view.tokens_are_staged ? codec.restore(batch, view, scales)
                             : codec.quantize(batch, view, scales, wire.encoding);
    });
  }

 private:
  static constexpr bool kHasRing = std::is_same_v<Reader, RingReader>;

  struct NoRefs {
    static constexpr bool kReadsRefs = false;
    __device__ bool has(RowRef) const { return false; }
    __device__ const char* operator[](RowRef) const { return nullptr; }
  };

  using Tokens = TileSequence</*kReadsToken=*/true, NoRefs>;

  static __device__ bool suits_ring(const View& view) {
    return kHasRing && RingReader::suits(view.num_bytes, view.alignment());
  }

  static __device__ void copy_narrow(const Batch& batch, const View& view) {
    const int alignment = view.alignment();
    if (alignment == 16) {
      copy_by_lanes<uint4>(batch, view);
    } else if (alignment >= 4) {
      copy_by_lanes<uint32_t>(batch, view);
    } else {
      copy_by_lanes<uint8_t>(batch, view);
    }
  }

  __device__ void drain_ring(const Batch& batch, const View& view, Tiling tiling, Tokens& tokens) {
    constexpr int kNumDraining = Reader::kNumDraining;
    int num_taken = 0;
    for (int run = 0; run < batch.num_runs; ++run) {
      const Span refs = batch.run(run);
      for (int offset = 0; offset < tiling.row_bytes; offset += tiling.tile_bytes) {
        const uint32_t stage = ptx::shared_address(reader_.take());
#pragma unroll 1
        for (int i = refs.begin; i < refs.end; ++i) {
          const RowRef ref = batch.refs[i];
          ptx::bulk_store(view[ref] + offset, stage, tiling.bytes_at(offset),
                          Reader::policy(ref.is_staged()));
        }
        ptx::commit_stores();
        if (++num_taken > kNumDraining) {
          ptx::wait_for_stores_to_read<kNumDraining>();
          reader_.refill(tokens);
        }
      }
    }
  }

  Reader reader_;
};

}  // namespace jax_ep
