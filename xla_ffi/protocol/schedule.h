// How the tokens of one launch are cut into chunks, and the order in which chunks are worked on.
#pragma once

#include "xla_ffi/protocol/layout.h"

namespace jax_ep {

struct Span {
  int begin, end;

  JAX_EP_SHARED int size() const { return end - begin; }
  // One of `num_parts` nearly equal parts, some of which may be empty.
  JAX_EP_SHARED Span part(int index, int num_parts) const {
    const int64_t length = ceil_div<uint32_t>(size(), num_parts);
    return {static_cast<int>(lesser<int64_t>(begin + index * length, end)),
            static_cast<int>(lesser<int64_t>(begin + (index + 1) * length, end))};
  }
  JAX_EP_SHARED Span times(int factor) const { return {begin * factor, end * factor}; }
};

// The tokens that one launch moves.
struct Pass {
  Span tokens;
  int chunk_tokens;
  // Spreads a few tokens over many workers. Dispatch cuts a chunk by tokens, combine by columns.
  int num_parts;
  int num_cuts;          // Combine's last stage cuts each part's columns further.
  int flags_per_chunk;   // One for each part, and then those for a gateway's guests.
  int num_chunks_ahead;  // How far each stage runs ahead of the next. Equal on all ranks.
  int num_guest_chunks;  // What a guest's inbox holds: all, or more than `num_chunks_ahead`.
  int workers_per_sm;    // At most.

  // Never zero, so that ranks hear from each other even when there are no tokens.
  JAX_EP_SHARED int num_chunks() const {
    return tokens.size() == 0 ? 1 : (tokens.size() - 1) / chunk_tokens + 1;
  }
  JAX_EP_SHARED Span chunk(int index) const {
    const int begin = tokens.begin + index * chunk_tokens;
    return {begin, begin + lesser(chunk_tokens, tokens.end - begin)};
  }
  JAX_EP_SHARED int flag(int chunk, int index = 0) const {
    return kFirstChunkFlag + chunk * flags_per_chunk + index;
  }
};

// Each chunk passes through stages, whose items wait only for earlier stages of that chunk, on any
// rank. A stage follows the one before at a distance, so that its items rarely wait and still find
// the rows in L2. Ranks may have different numbers of items, but they take stages in the same
// order.
template <int kNumStages>
class Schedule {
 public:
  struct Stage {
    int num_items;        // For each chunk.
    bool is_used = true;  // By any rank of the group.
  };
  struct Item {
    int stage, chunk;
    int index;  // Among the chunk's items in that stage.
  };

  JAX_EP_SHARED Schedule(const Pass& pass, const Stage (&stages)[kNumStages])
      : num_chunks_(pass.num_chunks()) {
    int step = 0;
    JAX_EP_UNROLL
    for (int i = 0; i < kNumStages; ++i) {
      widths_[i] = stages[i].is_used ? stages[i].num_items : 0;
      first_steps_[i] = step;
      num_items_ += num_chunks_ * widths_[i];
      if (stages[i].is_used) step += lesser(pass.num_chunks_ahead, num_chunks_);
    }
  }

  JAX_EP_SHARED int num_items() const { return num_items_; }

  // A step takes one chunk through each stage that has begun and not ended.
  JAX_EP_SHARED Item operator[](int position) const {
    int step = 0, width;
    JAX_EP_ROLLED
    for (int num_steps;; step += num_steps, position -= num_steps * width) {
      // The same stages are at work for the next `num_steps`.
      width = 0;
      num_steps = num_chunks_;
      JAX_EP_UNROLL
      for (int i = 0; i < kNumStages; ++i) {
        const int chunk = step - first_steps_[i];
        if (widths_[i] == 0 || chunk >= num_chunks_) continue;
        num_steps = lesser(num_steps, chunk < 0 ? -chunk : num_chunks_ - chunk);
        if (chunk >= 0) width += widths_[i];
      }
      if (position < num_steps * width) break;
    }
    const int num_whole_steps = static_cast<uint32_t>(position) / static_cast<uint32_t>(width);
    step += num_whole_steps;
    position -= num_whole_steps * width;
    Item item{};
    JAX_EP_UNROLL
    for (int i = 0; i < kNumStages; ++i) {
      const int chunk = step - first_steps_[i];
      if (widths_[i] == 0 || chunk < 0 || chunk >= num_chunks_) continue;
      if (position >= 0) item = {i, chunk, position};
      position -= widths_[i];
    }
    return item;
  }

 private:
  int num_chunks_, num_items_ = 0, widths_[kNumStages], first_steps_[kNumStages];
};

}  // namespace jax_ep
