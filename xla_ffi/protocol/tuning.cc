// The constants were measured with benchmarks/native_driver.cc, and so without a NIC.
#include "xla_ffi/protocol/tuning.h"

#include <algorithm>
#include <stdexcept>

#include "xla_ffi/protocol/manifest.h"

namespace jax_ep {
namespace {

constexpr int64_t kBytesPerItem = 64 << 10;   // Enough to hide an item's ticket and flag.
constexpr int64_t kRowsPerItem = 16;          // Likewise, since each row takes time however narrow.
constexpr int64_t kTileBytes = 4 << 10;       // Narrower columns waste a worker's lanes.
constexpr int64_t kBytesPerPass = 384 << 20;  // Of rows. Enough to hide its handshakes.
constexpr int kMaxParts = 32;
// For each worker of a full GPU, the bytes that may await their readers before they leave L2.
constexpr int64_t kOutboxBytesPerWorker = 8 << 10, kInboxBytesPerWorker = 20 << 10;
// A 400 Gb/s NIC takes 2.6 microseconds to send this, which hides a put's two requests.
constexpr int64_t kBytesPerParcel = 128 << 10;

int or_else(int setting, int chosen) { return setting > 0 ? setting : chosen; }

class Chooser {
 public:
  Chooser(const Shape& shape, const Tuning& tuning)
      : shape_(shape),
        is_combine_(shape.operation == Operation::kCombine),
        has_costly_items_(shape.num_arrays > 1 && shape.num_ranks > 1),
        sm_ratio_(std::clamp(tuning.max_sms / tuning.num_sms, 1, 4)),
        num_tiles_(ceil_div(shape.row_bytes, kTileBytes)),
        workers_per_sm_(or_else(tuning.workers_per_sm, default_workers_per_sm(tuning))),
        num_workers_(workers_per_sm_ * tuning.num_sms) {}

  int workers_per_sm() const { return workers_per_sm_; }

  // As large as is efficient, while leaving an item for each worker, or several if grown.
  int chunk_tokens(int num_tokens) const {
    if (shape_.spread.spans_domains()) return tokens_that_fill_a_parcel();
    const int64_t efficient = std::min(tokens_that_fill_an_item(), tokens_that_stay_in_l2());
    const auto giving_each_worker = [&](int64_t num_items, int64_t num_parts) {
      return num_parts * num_tokens * shape_.num_ranks / (num_items * num_workers_);
    };
    const int64_t usual =
        std::min(efficient, giving_each_worker(1, is_combine_ ? 2 * num_tiles_ : 1));
    const int64_t grown = std::min(efficient * std::max(sm_ratio_, has_costly_items_ ? 2 : 1),
                                   giving_each_worker(8, 1));
    return std::max({usual, grown, int64_t{1}});
  }

  int num_parts(const Pass& pass) const {
    if (!is_combine_) {
      // Quantising makes a chunk's one producer the slowest item, unless it is cut.
      // So does storing each token in several parcels.
      const int quantizers = has_costly_items_ ? shape_.most_near() / (sm_ratio_ > 1 ? 2 : 4) : 1;
      const int least = std::max({quantizers, std::min(shape_.most_targets(), shape_.top_k), 1});
      return std::min(std::max(num_workers_ / pass.num_chunks(), least), pass.chunk_tokens);
    }
    const bool ignores_l2 = sm_ratio_ > 1 && pass.chunk_tokens > tokens_that_stay_in_l2();
    int parts = ignores_l2 ? 1 : parts_for_l2();
    while (int64_t{parts} * pass.num_chunks() * shape_.num_ranks < num_workers_) parts *= 2;
    return std::min<int64_t>(parts, num_tiles_);
  }

  // A short combine ends with most workers idle, unless its last sums are narrow.
  int num_cuts(const Pass& pass) const {
    const int64_t num_pushes = int64_t{pass.num_chunks()} * pass.num_parts * shape_.num_ranks;
    const bool is_short = shape_.num_ranks > 1 && num_pushes < 8 * int64_t{num_workers_};
    return is_short && num_tiles_ >= 2 * pass.num_parts ? 2 : 1;
  }

  // Far enough that a chunk's producers have usually finished when its consumers are drawn, and no
  // further, or its rows leave L2. A worker that waits for a parcel cannot send the next, so
  // parcels need the most room.
  int num_chunks_ahead(const Pass& pass) const {
    // Staging outlasts a pull if it computes, if rows are narrow, or if a pull wants only a few.
    const bool is_slow =
        !is_combine_ && (shape_.operation == Operation::kCombineGrad || has_costly_items_ ||
                         num_tiles_ <= 1 || shape_.top_k < shape_.num_ranks);
    const int rounds = shape_.spread.spans_domains() ? (is_combine_ ? 8 : 4) : is_slow ? 2 : 1;
    return ceil_div(rounds * num_workers_, shape_.num_ranks * (is_combine_ ? pass.num_parts : 1));
  }

 private:
  // More warps hide arithmetic and the cost of narrow rows. But where memory is the limit, as it is
  // for copies on most of a GPU, they only make the SMs uneven.
  int default_workers_per_sm(const Tuning& tuning) const {
    const bool has_most_sms = 3 * tuning.num_sms > 2 * tuning.max_sms;
    return has_most_sms && !is_combine_ && num_tiles_ > 1 ? 8 : 12;
  }

  // Narrower items leave fewer partial sums in flight, so that more are still in L2 when read.
  // Across domains, the stages are too far apart for that.
  int parts_for_l2() const {
    return shape_.num_ranks > 1 && !shape_.spread.spans_domains() && num_tiles_ >= 4 ? 2 : 1;
  }

  // These three assume uniform routing.
  int64_t tokens_that_fill_an_item() const {
    const int64_t num_ranks = shape_.num_ranks, top_k = shape_.top_k;
    return std::min(kBytesPerItem * num_ranks / (shape_.row_bytes * top_k),
                    kRowsPerItem * num_ranks / top_k);
  }

  int64_t tokens_that_stay_in_l2() const {
    if (shape_.num_ranks == 1) return kMaxEntries;  // It stages nothing.
    if (!is_combine_) return kOutboxBytesPerWorker * shape_.num_ranks / shape_.row_bytes;
    // A rank has a partial sum for at most about 2 K / (2 K + R) of the tokens.
    const int64_t twice_k = 2 * shape_.top_k;
    return kInboxBytesPerWorker * parts_for_l2() * (twice_k + shape_.num_ranks) /
           (twice_k * shape_.row_bytes);
  }

  // Direct parcels are smaller, since their callers count microseconds.
  int tokens_that_fill_a_parcel() const {
    const int target_ranks = shape_.is_direct ? 1 : shape_.spread.largest;
    const int64_t bytes_per_token = ceil_div<int64_t>(
        shape_.row_bytes * std::min(shape_.top_k * target_ranks, shape_.num_ranks),
        shape_.num_ranks);
    return ceil_div(shape_.is_direct ? kBytesPerParcel / 4 : kBytesPerParcel, bytes_per_token);
  }

  const Shape& shape_;
  const bool is_combine_, has_costly_items_;
  // Above 1 on a small share of the GPU. Then L2 has room to spare, and the SMs' time is the limit.
  const int sm_ratio_;
  const int64_t num_tiles_;
  const int workers_per_sm_, num_workers_;
};

// For up to `num_tokens`. The result's `tokens` is the longest span that it can serve.
Pass choose_pass(const Shape& shape, const Tuning& tuning, int num_tokens) {
  Pass pass{};
  const Chooser choose(shape, tuning);
  pass.workers_per_sm = choose.workers_per_sm();

  const int num_guests = shape.most_forwarded(),
            guest_tokens = most_guest_tokens(shape, num_tokens);
  const bool flags_guests_parts = shape.operation == Operation::kCombine;
  const bool has_rings = guest_tokens < num_tokens;
  const int chunk_limit = shape.num_ranks == 1 ? std::max(num_tokens, 1) : most_chunks(shape);
  // Cuts the tokens into at most `limit` chunks, which grow until they hold `least` tokens.
  const auto cut = [&](int chunk_tokens, int64_t least, int limit) {
    chunk_tokens =
        std::max(chunk_tokens, ceil_div<int>(std::min<int64_t>(least, num_tokens), limit));
    if (shape.spread.spans_domains()) chunk_tokens = std::min(chunk_tokens, kMaxParcelRows);
    if (has_rings) chunk_tokens = std::min(chunk_tokens, guest_tokens / kLeastGuestChunks);
    pass.chunk_tokens = std::min(chunk_tokens, std::max(num_tokens, 1));
    pass.tokens.end = std::min<int64_t>(num_tokens, int64_t{pass.chunk_tokens} * limit);
  };
  const bool is_chosen = tuning.chunk_tokens == 0;
  const int chunk_tokens = or_else(tuning.chunk_tokens, choose.chunk_tokens(num_tokens));
  if (shape.plans() || shape.spread.spans_domains() || shape.num_ranks == 1) {
    // A further pass is impossible, or costs trips through the network.
    cut(chunk_tokens, shape.plans() || is_chosen ? num_tokens : 0, chunk_limit);
  } else {
    // A further pass costs less than items that outgrow L2. Each part needs a flag.
    cut(chunk_tokens, 0, chunk_limit);
    const int num_parts = std::min(or_else(tuning.num_parts, choose.num_parts(pass)), kMaxParts);
    cut(chunk_tokens, is_chosen ? kBytesPerPass / (shape.row_bytes * shape.top_k) : 0,
        chunk_limit / num_parts);
  }

  const int num_freeing = has_rings ? num_guests : 0;
  const int num_flags = kMaxChunkFlags / pass.num_chunks() - num_freeing;
  const int most_parts = flags_guests_parts ? num_flags / (1 + num_guests) : num_flags - num_guests;
  pass.num_parts = std::min(or_else(tuning.num_parts, choose.num_parts(pass)),
                            std::clamp(most_parts, 1, kMaxParts));
  pass.num_cuts = or_else(tuning.num_cuts, choose.num_cuts(pass));
  pass.flags_per_chunk =
      pass.num_parts + num_guests * (flags_guests_parts ? pass.num_parts : 1) + num_freeing;
  pass.num_chunks_ahead = or_else(tuning.num_chunks_ahead, choose.num_chunks_ahead(pass));
  pass.num_guest_chunks = has_rings ? guest_tokens / pass.chunk_tokens : pass.num_chunks();
  // A push must come after the sum that frees its place.
  if (has_rings) pass.num_chunks_ahead = std::min(pass.num_chunks_ahead, pass.num_guest_chunks - 1);
  return pass;
}

}  // namespace

std::vector<Pass> choose_passes(const Shape& shape, const Tuning& tuning, int num_processes,
                                int64_t num_workspace_bytes) {
  if (tuning.num_sms < 1) throw std::invalid_argument("an operation needs at least one SM");
  check_limits(shape);
  check_workspace(shape, num_processes, num_workspace_bytes);
  const Pass longest =
      choose_pass(shape, tuning, most_tokens_that_fit(shape, num_processes, num_workspace_bytes));
  const int num_passes =
      shape.num_tokens == 0 ? 1 : ceil_div<int64_t>(shape.num_tokens, longest.tokens.size());
  std::vector<Pass> passes(num_passes, longest);
  for (int i = 0; i < num_passes; ++i)
    passes[i].tokens = Span{0, shape.num_tokens}.part(i, num_passes);
  return passes;
}

}  // namespace jax_ep
