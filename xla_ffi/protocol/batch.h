// The interface between the protocol, which decides which rows go where, and a mover, which moves
// them. A batch says which rows; a view says in which arrays. A mover has some of these methods,
// which all lanes call together:
//
//   copy(batch, view)                    each link's row = its hub
//   reduce(batch, view)                  each hub = the sum of weight * row over its links
//   scale(batch, view, dots)             each link's row = weight * its hub; and the dot products
//   quantize(batch, view, scales, wire)  each link's row and scales = its hub in FP8
//   restore(batch, view, scales, wire)   each link's row = its FP8 hub times the hub's scales
//   after_acquire()                      makes a flag that was just acquired cover its reads
//   before_release()                     completes its writes, so that a release covers them
#pragma once

#include "xla_ffi/protocol/layout.h"
#include "xla_ffi/protocol/schedule.h"

namespace jax_ep {

// What an entry contributes to a batch. Packed, because batches compete for shared memory.
class alignas(8) Link {
 public:
  Link() = default;

  static JAX_EP_WORKER Link none() { return {kNone, 0}; }
  // No row, but `reduce` must still write the hub.
  static JAX_EP_WORKER Link nothing() { return {kNothing, 0}; }
  // A row of the caller's array.
  static JAX_EP_WORKER Link to_row(int row, float weight) { return {row, weight}; }
  // A row of a staging area.
  static JAX_EP_WORKER Link to_staged(int row) { return {kFirstStaged - row, 1}; }

  JAX_EP_WORKER bool exists() const { return code_ != kNone; }
  JAX_EP_WORKER bool is_row() const { return code_ >= 0; }
  JAX_EP_WORKER bool is_staged() const { return code_ <= kFirstStaged; }
  JAX_EP_WORKER bool leads_somewhere() const { return is_row() || is_staged(); }
  JAX_EP_WORKER int index() const { return is_row() ? code_ : kFirstStaged - code_; }
  JAX_EP_WORKER float weight() const { return weight_; }

 private:
  static constexpr int32_t kNone = -1, kNothing = -2, kFirstStaged = -3;

  JAX_EP_WORKER Link(int32_t code, float weight) : code_(code), weight_(weight) {}

  int32_t code_;
  float weight_;
};

// Some tokens' links. The links of one token form a run, and share a hub: the token's own row.
struct Batch {
  static constexpr int kMaxLinks = kMaxTopK;

  // Where a run's rows are rounded before they are added to its staged sums. See `set_rows_apart`.
  // These are positions among the links.
  struct OwnSum {
    static constexpr uint8_t kNone = 0xff;

    uint8_t ends = kNone;   // Several rows come first and end here, where a new sum starts.
    uint8_t joins = kNone;  // Here their sum is added to that, or here is the run's only row.
  };

  Link links[kMaxLinks];
  union {
    int32_t hubs[kMaxLinks];           // By run.
    uint16_t parcel_sizes[kMaxRanks];  // Lent to `Manifest::write`, before the first batch.
  };
  uint8_t entries[kMaxLinks];  // By link, counted from `first_entry`.
  uint8_t run_starts[kMaxLinks + 1];
  OwnSum own_sums[kMaxLinks];  // By run, if `View::has_own_sums`.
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
  Rows hubs, rows, staged;
  int num_bytes;  // Of each row; in FP8, of the narrower side.
  bool hubs_are_staged;
  bool has_own_sums = false;

  // The widest access, up to 16 bytes, that suits every row. Staged rows start on 16 bytes.
  JAX_EP_WORKER int alignment() const {
    const uintptr_t bits = reinterpret_cast<uintptr_t>(hubs.base) |
                           reinterpret_cast<uintptr_t>(rows.base) | num_bytes | 16;
    return bits & -bits;
  }

  // The link must lead somewhere.
  JAX_EP_WORKER char* operator[](Link link) const {
    const bool is_row = link.is_row();
    return Rows{is_row ? rows.base : staged.base,
                is_row ? rows.stride : staged.stride}[link.index()];
  }
};

// For each link to a row, `scale` also stores dot(hub, the same row of `saved`) at its entry.
struct Dots {
  Rows saved;  // Its base is null if no dot products are wanted.
  float* out;

  JAX_EP_WORKER bool is_wanted(Link link) const { return saved.base != nullptr && link.is_row(); }
  JAX_EP_WORKER const char* operator[](Link link) const { return saved[link.index()]; }
};

// Calls `move()` with `batch` describing successive parts of `tokens`. `link_of(token, k)` gives an
// entry's link, and `hub_of(token, k)` a token's hub, where k is its first entry with a link.
template <class LinkOf, class HubOf, class Move>
JAX_EP_WORKER void for_each_batch(Batch& batch, Span tokens, int top_k, LinkOf link_of,
                                  HubOf hub_of, Move move) {
  // Divides by `top_k` in a few instructions, exactly for any number below 512.
  const auto token_of = [inverse = ceil_div<uint32_t>(1 << 16, top_k)](int entry) -> int {
    return entry * inverse >> 16;
  };
  const auto k_of = [&](int entry) { return entry - token_of(entry) * top_k; };
  static_assert(kMaxTopK <= 128 && Batch::kMaxLinks < 512);
  const int batch_tokens = token_of(Batch::kMaxLinks);
  for (int first = tokens.begin; first < tokens.end; first += batch_tokens) {
    const int num_entries = lesser(batch_tokens, tokens.end - first) * top_k;
    int num_links = 0, num_runs = 0;
    Warp::sync();  // Every lane has finished with the previous batch.
    JAX_EP_ROLLED
    for (int base = 0; base < num_entries; base += Warp::kLanes) {
      const int entry = base + Warp::lane();
      Link link = Link::none();
      if (entry < num_entries) link = link_of(first + token_of(entry), k_of(entry));
      const uint32_t linked = Warp::vote(link.exists());
      if (link.exists()) {
        batch.links[num_links + lanes_before(linked)] = link;
        batch.entries[num_links + lanes_before(linked)] = entry;
      }
      num_links += count_bits(linked);
    }
    Warp::sync();
    JAX_EP_ROLLED
    for (int base = 0; base < num_links; base += Warp::kLanes) {
      const int index = base + Warp::lane();
      const int entry = index < num_links ? batch.entries[index] : 0;
      const bool starts_run = index < num_links &&
                              (index == 0 || token_of(batch.entries[index - 1]) != token_of(entry));
      const uint32_t starting = Warp::vote(starts_run);
      if (starts_run) {
        const int run = num_runs + lanes_before(starting);
        batch.run_starts[run] = index;
        batch.hubs[run] = hub_of(first + token_of(entry), k_of(entry));
      }
      num_runs += count_bits(starting);
    }
    if (is_first_lane()) {
      batch.run_starts[num_runs] = num_links;
      batch.num_runs = num_runs;
      batch.first_entry = first * top_k;
    }
    Warp::sync();
    if (num_runs > 0) move();
  }
}

// Prepares a batch for a `reduce` that adds rows to other ranks' partial sums, such that a token's
// bits do not depend on which rank that is. Any other would get our rows as one rounded sum, in the
// place of the first of them. So several rows move to the front of their run, to be summed apart.
JAX_EP_WORKER void set_rows_apart(Batch& batch) {
  JAX_EP_ROLLED
  for (int run = Warp::lane(); run < batch.num_runs; run += Warp::kLanes) {
    const Span links = batch.run(run);
    int num_rows = 0, first_row = 0;
    JAX_EP_ROLLED
    for (int i = links.end - 1; i >= links.begin; --i) {
      if (!batch.links[i].is_row()) continue;
      ++num_rows;
      first_row = i;
    }
    Batch::OwnSum own;
    if (num_rows == 1) own.joins = first_row;
    if (num_rows > 1) {
      own.ends = links.begin + num_rows;
      own.joins = first_row + num_rows;
      JAX_EP_ROLLED
      for (int i = first_row, place = links.begin; place < own.ends; ++i) {
        const Link link = batch.links[i];
        if (!link.is_row()) continue;
        JAX_EP_ROLLED
        for (int j = i; j > place; --j) batch.links[j] = batch.links[j - 1];
        batch.links[place++] = link;
      }
    }
    batch.own_sums[run] = own;
  }
  Warp::sync();  // Every lane reads every run.
}

}  // namespace jax_ep
