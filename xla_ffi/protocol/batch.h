// The interface between the protocol, which decides which rows go where, and a mover, which moves
// them. A batch says which rows; a view says in which arrays. A mover has some of these methods,
// which all lanes call together:
//
//   copy(batch, count, view_of)          each ref's row = its token, in each `view_of(index)`
//   reduce(batch, view)                  each token = the sum of weight * row over its refs
//   scale(batch, view, dots)             each ref's row = weight * its token; and the dot products
//   convert(batch, view, scales, wire)   each ref's row and scales = its token in FP8, which it is
//                                        already if staged. With kThroughFp8, `view.rows` get that
//                                        times the scales
//   after_acquire()                      orders its reads after an acquired flag and its own writes
//   before_release()                     completes its writes, so that a release covers them
#pragma once

#include "xla_ffi/protocol/layout.h"
#include "xla_ffi/protocol/schedule.h"

namespace jax_ep {

// The row that an entry reads or writes, and its weight. Packed, because batches compete for shared
// memory.
class alignas(8) RowRef {
 public:
  RowRef() = default;

  // The entry is left out of the batch.
  static JAX_EP_WORKER RowRef absent() { return {kAbsent, 0}; }
  // It has no row and adds nothing, but makes `reduce` write its token.
  static JAX_EP_WORKER RowRef zero() { return {kZero, 0}; }
  // A row of `View::rows`.
  static JAX_EP_WORKER RowRef to_row(int row, float weight) { return {row, weight}; }
  // A row of a staging area.
  static JAX_EP_WORKER RowRef to_staged(int row) { return {kFirstStaged - row, 1}; }

  JAX_EP_WORKER bool exists() const { return code_ != kAbsent; }
  JAX_EP_WORKER bool is_row() const { return code_ >= 0; }
  JAX_EP_WORKER bool is_staged() const { return code_ <= kFirstStaged; }
  JAX_EP_WORKER bool has_address() const { return is_row() || is_staged(); }
  JAX_EP_WORKER int index() const { return is_row() ? code_ : kFirstStaged - code_; }
  JAX_EP_WORKER float weight() const { return weight_; }

 private:
  static constexpr int32_t kAbsent = -1, kZero = -2, kFirstStaged = -3;

  JAX_EP_WORKER RowRef(int32_t code, float weight) : code_(code), weight_(weight) {}

  int32_t code_;
  float weight_;
};

// Some tokens' refs. The refs of one token form a run, which has one row of `View::tokens`.
struct Batch {
  static constexpr int kMaxRefs = kMaxTopK;

  RowRef refs[kMaxRefs];
  union {
    int32_t token_rows[kMaxRefs];      // By run.
    uint16_t parcel_sizes[kMaxRanks];  // Lent to `Manifest::write`, before the first batch.
  };
  uint8_t entries[kMaxRefs];  // By ref, counted from `first_entry`.
  uint8_t run_starts[kMaxRefs + 1];
  int num_runs;
  int first_entry;

  JAX_EP_WORKER Span run(int index) const { return {run_starts[index], run_starts[index + 1]}; }
};

struct Rows {
  char* base;
  int64_t stride;

  // Within kMaxRowBytes, a stride fits 32 bits, which makes this one instruction.
  JAX_EP_SHARED char* operator[](int index) const {
    return base + uint64_t{static_cast<uint32_t>(index)} * static_cast<uint32_t>(stride);
  }
  JAX_EP_SHARED Rows from_byte(int offset) const { return {base + offset, stride}; }
};

struct View {
  Rows tokens, rows, staged;
  int num_bytes;  // Of each row; in FP8, of the narrower side.
  bool tokens_are_staged;

  // The widest access, up to 16 bytes, that suits every row. Staged rows start on 16 bytes.
  JAX_EP_WORKER int alignment() const {
    const uintptr_t bits = reinterpret_cast<uintptr_t>(tokens.base) |
                           reinterpret_cast<uintptr_t>(rows.base) | num_bytes | 16;
    return bits & -bits;
  }

  // The ref must have an address.
  JAX_EP_WORKER char* operator[](RowRef ref) const {
    const bool is_row = ref.is_row();
    return Rows{is_row ? rows.base : staged.base,
                is_row ? rows.stride : staged.stride}[ref.index()];
  }
};

// For each ref to a row, `scale` also stores dot(token, the same row of `saved`) at its entry.
struct Dots {
  Rows saved;  // Its base is null if no dot products are wanted.
  float* out;

  JAX_EP_WORKER bool is_wanted(RowRef ref) const { return saved.base != nullptr && ref.is_row(); }
  JAX_EP_WORKER const char* operator[](RowRef ref) const { return saved[ref.index()]; }
};

// Calls `move()` with `batch` describing successive parts of `tokens`. `ref_of(token, k)` gives an
// entry's ref, and `token_row_of(token, k)` a token's row in `View::tokens`, where k is its first
// entry with a ref.
template <class RefOf, class TokenRowOf, class Move>
JAX_EP_WORKER void for_each_batch(Batch& batch, Span tokens, int top_k, RefOf ref_of,
                                  TokenRowOf token_row_of, Move move) {
  // Divides by `top_k` in a few instructions, exactly for any number below 512.
  const auto token_of = [inverse = ceil_div<uint32_t>(1 << 16, top_k)](int entry) -> int {
    return entry * inverse >> 16;
  };
  const auto k_of = [&](int entry) { return entry - token_of(entry) * top_k; };
  static_assert(kMaxTopK <= 128 && Batch::kMaxRefs < 512);
  const int batch_tokens = token_of(Batch::kMaxRefs);
  for (int first = tokens.begin; first < tokens.end; first += batch_tokens) {
    const int num_entries = lesser(batch_tokens, tokens.end - first) * top_k;
    int num_refs = 0, num_runs = 0;
    Warp::sync();  // Every lane has finished with the previous batch.
    JAX_EP_ROLLED
    for (int base = 0; base < num_entries; base += Warp::kLanes) {
      const int entry = base + Warp::lane();
      RowRef ref = RowRef::absent();
      if (entry < num_entries) ref = ref_of(first + token_of(entry), k_of(entry));
      const uint32_t present = Warp::vote(ref.exists());
      if (ref.exists()) {
        batch.refs[num_refs + lanes_before(present)] = ref;
        batch.entries[num_refs + lanes_before(present)] = entry;
      }
      num_refs += count_bits(present);
    }
    Warp::sync();
    JAX_EP_ROLLED
    for (int base = 0; base < num_refs; base += Warp::kLanes) {
      const int index = base + Warp::lane();
      const int entry = index < num_refs ? batch.entries[index] : 0;
      const bool starts_run =
          index < num_refs && (index == 0 || token_of(batch.entries[index - 1]) != token_of(entry));
      const uint32_t starting = Warp::vote(starts_run);
      if (starts_run) {
        const int run = num_runs + lanes_before(starting);
        batch.run_starts[run] = index;
        batch.token_rows[run] = token_row_of(first + token_of(entry), k_of(entry));
      }
      num_runs += count_bits(starting);
    }
    if (is_first_lane()) {
      batch.run_starts[num_runs] = num_refs;
      batch.num_runs = num_runs;
      batch.first_entry = first * top_k;
    }
    Warp::sync();
    if (num_runs > 0) move();
  }
}

}  // namespace jax_ep
