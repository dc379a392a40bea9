// Zeroes the rows that no token fills: each group's padding, and the tail.
#pragma once

#include "xla_ffi/protocol/schedule.h"

namespace jax_ep {

// Calls `clear(span)` for one of `num_parts` shares of those rows.
template <class Clear>
JAX_EP_WORKER void for_each_unused_span(const RoutingTables& routing, bool with_tail, int part,
                                        int num_parts, Clear clear) {
  const auto clear_share = [&](int64_t begin, int64_t end, int share) {
    end = clamped<int64_t>(end, 0, routing.capacity);
    begin = clamped<int64_t>(begin, 0, end);
    const Span span = Span{static_cast<int>(begin), static_cast<int>(end)}.part(share, num_parts);
    if (span.size() > 0) clear(span);
  };
  int64_t next_row = 0;
  for (int base = 0; base < routing.num_local_experts; base += Warp::kLanes) {
    const int expert = base + Warp::lane();
    const bool exists = expert < routing.num_local_experts;
    const int64_t size = exists ? routing.group_sizes[expert] : 0;
    const int64_t num_padding = exists ? size - routing.expert_counts[expert] : 0;
    const int64_t end = next_row + running_sum(size);
    next_row = Warp::from_lane(end, Warp::kLanes - 1);
    const uint32_t padded = Warp::vote(num_padding > 0);
    for (int lane = 0; lane < Warp::kLanes && padded >> lane != 0; ++lane) {
      // Each group's padding starts with another worker, or a few would do it all.
      const int turn = (part + (base + lane) * 61) % num_parts;
      clear_share(Warp::from_lane(end - num_padding, lane), Warp::from_lane(end, lane), turn);
    }
  }
  if (with_tail) clear_share(next_row, routing.capacity, part);
}

}  // namespace jax_ep
