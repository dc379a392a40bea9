#include "xla_ffi/protocol/shape.h"

#include <algorithm>
#include <stdexcept>

#include "xla_ffi/protocol/manifest.h"
#include "xla_ffi/protocol/plan_counts.h"
#include "xla_ffi/protocol/report.h"

namespace jax_ep {
namespace {

constexpr int64_t kLeastSliceBytes = 16 << 10;

int64_t aligned(int64_t num_bytes) { return round_up(num_bytes, kStagingAlignment); }

// A token has no more partial sums than there are senders, or entries.
int inbox_rows_per_token(const Shape& shape) {
  return std::min(shape.most_near() - 1, shape.top_k);
}

// An input that the workspace cannot hold is moved in several passes. Below this many tokens a
// pass, that would be slow, so it is an error instead. The network takes longer over each token.
int least_pass_tokens(const Shape& shape) {
  if (shape.plans()) return shape.num_tokens;
  return std::min(shape.num_tokens, shape.spread.spans_domains() ? 64 : 256);
}

}  // namespace

std::vector<int64_t> wire_sizes(Encoding encoding, const std::vector<int64_t>& array_sizes,
                                int element_bytes) {
  if (encoding == Encoding::kExact) return array_sizes;
  const int64_t hidden = array_sizes.at(0) / element_bytes;
  return {hidden, ceil_div<int64_t>(hidden, kFp8GroupChannels) * int64_t{sizeof(float)}};
}

Shape make_shape(Operation operation, int num_ranks, int num_tokens, int top_k,
                 int num_local_experts, const std::vector<int64_t>& sizes, bool combines_directly) {
  const bool sums = operation == Operation::kCombine;
  Shape shape{operation, num_ranks,         num_tokens,
              top_k,     num_local_experts, sums ? sizes.at(0) : outbox_row_bytes(sizes)};
  shape.is_direct = sums ? combines_directly : operation == Operation::kLowLatencyDispatch;
  shape.num_arrays = sizes.size();
  return shape;
}

int64_t outbox_row_bytes(const std::vector<int64_t>& sizes) {
  int64_t total = 0;
  for (int64_t size : sizes) total += round_up<int64_t>(size, kPayloadAlignment);
  return total >= 1024 ? round_up<int64_t>(total, 128) : total;  // Whole cache lines, where cheap.
}

// A gateway flags each guest's chunk once in dispatch, and each part of it in combine. Half of the
// flags are left over for cutting chunks into parts, or for freeing the guests' inboxes.
int most_chunks(const Shape& shape) {
  const int num_guests = shape.most_forwarded();
  return num_guests == 0 ? kMaxChunkFlags : kMaxChunkFlags / (2 + 2 * num_guests);
}

// Whatever the group's size, usual routing fills about top-k rows for each token of a pass, in all
// of a rank's guests' inboxes together. So they get room for a fixed number.
int most_guest_tokens(const Shape& shape, int num_tokens) {
  constexpr int64_t kRowsPerTokenAndChunk = 6, kLeastChunkTokens = 22;
  const int64_t num_rows = shape.most_forwarded() * inbox_rows_per_token(shape);
  if (shape.operation != Operation::kCombine || num_rows == 0) return num_tokens;
  const int64_t chunk_tokens =
      std::max({ceil_div(num_tokens * kRowsPerTokenAndChunk, num_rows),
                ceil_div<int64_t>(num_tokens, most_chunks(shape)), kLeastChunkTokens});
  return std::min<int64_t>(kLeastGuestChunks * chunk_tokens, num_tokens);
}

StagingLayout lay_out(const Shape& shape, int num_tokens, int num_guest_tokens) {
  if (num_guest_tokens < 0) num_guest_tokens = most_guest_tokens(shape, num_tokens);
  const bool spans = shape.spread.spans_domains(), sums = shape.operation == Operation::kCombine;
  const int64_t floats_bytes = int64_t{num_tokens} * shape.top_k * sizeof(float);
  const int64_t table_bytes = shape.operation == Operation::kPlan ? 0 : aligned(floats_bytes);
  const auto rows_bytes = [&](int per_token) {
    return aligned(int64_t{num_tokens} * per_token * shape.row_bytes);
  };
  StagingLayout layout{};
  layout.is_direct = spans && shape.is_direct;
  layout.has_slot_per_neighbour = shape.most_near() - 1 <= shape.top_k;
  layout.box_rows_per_token = sums ? inbox_rows_per_token(shape) : 1;
  layout.parcel_rows_per_token = std::min(shape.most_targets(), shape.top_k);

  layout.manifest = shape.plans() ? aligned(floats_bytes) : 0;
  layout.weights = layout.manifest + (spans ? table_bytes : 0);
  layout.num_forwarded_bytes = layout.weights + (shape.has_weights ? floats_bytes : 0);
  layout.slice_bytes = std::max(
      aligned(ceil_div<int64_t>(layout.num_forwarded_bytes, kMaxTableSlices)), kLeastSliceBytes);
  layout.num_slices =
      std::max<int64_t>(ceil_div(layout.num_forwarded_bytes, layout.slice_bytes), 1);
  layout.num_dots_bytes = shape.has_dots ? floats_bytes : 0;
  layout.dots = layout.weights + table_bytes;
  layout.box = layout.dots + (shape.operation == Operation::kCombineGrad ? table_bytes : 0);
  layout.guests = layout.box + rows_bytes(layout.box_rows_per_token + layout.parcel_rows_per_token);
  const int64_t num_guest_rows = int64_t{num_guest_tokens} * layout.box_rows_per_token;
  layout.num_guest_bytes =
      layout.box + (sums && !shape.is_direct ? aligned(num_guest_rows * shape.row_bytes) : 0);
  layout.landings = layout.guest_area(shape.most_guests());
  layout.returned_dots =
      layout.landings + rows_bytes(shape.is_direct ? shape.most_far() : shape.most_guests());
  const bool returns_dots = spans && shape.operation == Operation::kCombineGrad;
  layout.num_bytes = layout.returned_dots_of(returns_dots ? shape.spread.num_domains : 0);
  return layout;
}

int64_t scratch_bytes(const Shape& shape) {
  const PlanCounts counts(shape.num_tokens * shape.top_k, shape.num_local_experts, shape.num_ranks,
                          /*num_lost=*/0, nullptr);
  return kCountersBytes + (shape.plans() ? counts.num_bytes() : 0);
}

int64_t least_workspace_bytes(const Shape& shape, int num_processes) {
  if (shape.num_ranks == 1) return 0;
  return staging_offset(num_processes) + lay_out(shape, least_pass_tokens(shape)).num_bytes;
}

int64_t one_pass_workspace_bytes(const Shape& shape, int num_processes) {
  if (shape.num_ranks == 1) return 0;
  return staging_offset(num_processes) + lay_out(shape, shape.num_tokens).num_bytes;
}

int most_tokens_that_fit(const Shape& shape, int num_processes, int64_t num_workspace_bytes) {
  if (shape.num_ranks == 1) return shape.num_tokens;
  const int64_t room = num_workspace_bytes - staging_offset(num_processes);
  int low = 0, high = shape.num_tokens;
  while (low < high) {
    const int middle = high - (high - low) / 2;
    if (lay_out(shape, middle).num_bytes <= room) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

void check_limits(const Shape& shape) {
  const auto check = [](int64_t value, int64_t limit, const char* what) {
    if (value <= limit) return;
    throw std::invalid_argument("the kernels take at most " + std::to_string(limit) + " " + what +
                                ", and this call has " + std::to_string(value));
  };
  if (shape.top_k < 1 || (shape.row_bytes < 1 && shape.operation != Operation::kPlan)) {
    throw std::invalid_argument("the kernels take neither empty rows nor a top-k of 0");
  }
  check(shape.num_ranks, kMaxRanks, "ranks in a group");
  check(shape.most_near(), kMaxDomainRanks, "ranks of a group in one NVLink domain");
  check(shape.top_k, kMaxTopK, "experts per token");
  check(int64_t{shape.num_ranks} * shape.num_local_experts, kMaxExperts, "experts");
  check(int64_t{shape.num_tokens} * shape.top_k, kMaxEntries, "(token, expert) pairs per rank");
  check(shape.row_bytes, kMaxRowBytes, "bytes per row");
  if (shape.operation == Operation::kLowLatencyDispatch && shape.spread.spans_domains()) {
    check(shape.num_tokens, kMaxChunkFlags * kMaxParcelRows,
          "tokens in a low_latency_dispatch across NVLink domains");
  }
}

void check_workspace(const Shape& shape, int num_processes, int64_t num_workspace_bytes) {
  const int64_t needed = least_workspace_bytes(shape, num_processes);
  if (needed <= num_workspace_bytes) return;
  const int64_t ideal = one_pass_workspace_bytes(shape, num_processes);
  throw std::invalid_argument(
      std::string("The workspace of ") + std::to_string(num_workspace_bytes) +
      " bytes is too small: " + name_of(shape.operation) + " of " +
      std::to_string(shape.num_tokens) + " tokens needs at least " + std::to_string(needed) +
      " bytes" + (ideal > needed ? " (" + std::to_string(ideal) + " to hold all tokens)" : "") +
      ". Raise jax_ep.Config(workspace_bytes=...) or JAX_EP_WORKSPACE_BYTES.");
}

}  // namespace jax_ep
