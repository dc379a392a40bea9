// The size of an operation: the kernels' limits, and the room that it takes.
#pragma once

#include <cstdint>
#include <vector>

#include "xla_ffi/protocol/layout.h"
#include "xla_ffi/protocol/wire.h"

namespace jax_ep {

inline constexpr int kPayloadAlignment = 16;
inline constexpr int kLeastGuestChunks = 3;  // One is filled and one is read, with one to spare.
inline constexpr int64_t kCountersBytes = round_up<int64_t>(sizeof(Counters), 256);

struct Shape {
  Operation operation;
  int num_ranks, num_tokens, top_k, num_local_experts;
  int64_t row_bytes;  // In the staging area.
  Spread spread = {};
  bool is_direct = false;  // Across domains, rows bypass the gateways.
  int num_arrays = 1;      // On the wire.
  bool has_weights = false, has_dots = false;

  // One that plans needs all of its tokens at once.
  bool plans() const {
    return operation == Operation::kPlan || operation == Operation::kLowLatencyDispatch;
  }
  int most_near() const { return spread.spans_domains() ? spread.largest : num_ranks; }
  int most_far() const { return spread.spans_domains() ? num_ranks - spread.smallest : 0; }
  int most_guests() const {
    return spread.spans_domains() ? ceil_div(most_far(), spread.smallest) : 0;
  }
  // Of any one rank: the guests whose rows it forwards, and the targets of its parcels.
  int most_forwarded() const { return is_direct ? 0 : most_guests(); }
  int most_targets() const { return is_direct ? most_far() : greater(spread.num_domains - 1, 0); }
};

// A token's size in each array on the wire, given that in each of the caller's arrays. FP8 takes
// one, with elements of `element_bytes`, and makes two of it.
std::vector<int64_t> wire_sizes(Encoding encoding, const std::vector<int64_t>& array_sizes,
                                int element_bytes);

// Within one domain, and without weights. Both lowering and launching start from this. `sizes` are
// those on the wire, and `combines_directly` matters only to a combine.
Shape make_shape(Operation operation, int num_ranks, int num_tokens, int top_k,
                 int num_local_experts, const std::vector<int64_t>& sizes, bool combines_directly);

// The size of a token in the outbox, given its arrays' row sizes on the wire.
int64_t outbox_row_bytes(const std::vector<int64_t>& sizes);

// The most chunks that a launch has flags for.
int most_chunks(const Shape& shape);

// How many of a pass's tokens a guest's inbox has room for.
int most_guest_tokens(const Shape& shape, int num_tokens);

// For a pass of `num_tokens`. By default, guests' inboxes are as large as they can be.
StagingLayout lay_out(const Shape& shape, int num_tokens, int num_guest_tokens = -1);

int64_t scratch_bytes(const Shape& shape);
int64_t least_workspace_bytes(const Shape& shape, int num_processes);
int64_t one_pass_workspace_bytes(const Shape& shape, int num_processes);
int most_tokens_that_fit(const Shape& shape, int num_processes, int64_t num_workspace_bytes);

// Throws std::invalid_argument, naming the limit, unless the kernels can handle the shape.
void check_limits(const Shape& shape);

// Throws std::invalid_argument, giving the size needed, unless the operation fits.
void check_workspace(const Shape& shape, int num_processes, int64_t num_workspace_bytes);

}  // namespace jax_ep
