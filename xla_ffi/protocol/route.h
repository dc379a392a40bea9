// The two ways in which rows cross between domains: through gateways, or, for the low-latency
// calls, directly between a home and each far rank.
#pragma once

#include "xla_ffi/protocol/worker.h"

namespace jax_ep {

// A view of a call, which is made where it is needed.
class Route {
 public:
  JAX_EP_WORKER explicit Route(const Call& call) : group_(call.group), layout_(call.layout) {}

  JAX_EP_WORKER bool uses_gateways() const { return group_.spans_domains() && !is_direct(); }

  // The far ranks to which our parcels go, or from which they come back.
  JAX_EP_WORKER int num_targets() const {
    return is_direct() ? group_.num_far() : group_.num_gateways();
  }
  JAX_EP_WORKER int target(int turn) const {
    return is_direct() ? group_.far_in_turn(turn) : group_.gateway(turn);
  }

  // The far homes whose parcels land here, or leave from here.
  JAX_EP_WORKER int num_far_homes() const {
    return is_direct() ? group_.num_far() : group_.num_guests();
  }
  JAX_EP_WORKER int far_home(int turn) const {
    return is_direct() ? group_.far_in_turn(turn) : group_.guest(turn);
  }

  // The near rank whose landing holds a far home's parcels for us.
  JAX_EP_WORKER int landing_rank(int home) const {
    return is_direct() ? group_.rank : group_.staging_rank(home);
  }

  // Which of `rank`'s landings is that of `home`.
  JAX_EP_WORKER int landing_index(int rank, int home) const {
    const Domains& domains = group_.domains;
    return is_direct() ? domains.outsider_index(domains.of(rank), home)
                       : domains.guest_index(domains.of(rank), home);
  }

 private:
  JAX_EP_WORKER bool is_direct() const { return layout_.is_direct; }

  const Group& group_;
  const StagingLayout& layout_;
};

}  // namespace jax_ep
