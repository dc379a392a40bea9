// How every operation opens and closes: who hears that a rank has begun, how its tables reach the
// ranks that read them, and who must be done before it may leave. All lanes call every method
// together.
//
// Across domains, a hello is also the permission to put, and a receipt says that all puts have
// landed, so that their sources may be overwritten. Only the next operation needs to know that, so
// it is the one that awaits them. Every other message is awaited in its own operation.
#pragma once

#include "xla_ffi/protocol/worker.h"

namespace jax_ep {

class PeerSync {
 public:
  JAX_EP_WORKER explicit PeerSync(Worker& worker)
      : worker_(worker), call_(worker.call()), group_(call_.group) {}

  JAX_EP_WORKER void greet() {
    worker_.share(group_.size > 1, [&](int) {
      worker_.signal_each(group_.size, [](int rank) { return rank; }, kHelloFlag);
    });
  }

  // Within one domain, an operation that stages tables leaves its hello to `publish`.
  JAX_EP_WORKER void greet_unless_staging() {
    if (group_.spans_domains() || call_.pushes_tables) greet();
  }

  // Counts this worker's items of a phase that stages tables.
  JAX_EP_WORKER void publish(Phase phase, int num_done, int num_items) {
    if (worker_.completes(phase, num_done, num_items) && !group_.spans_domains()) {
      worker_.signal_near(kHelloFlag, /*and_self=*/true);
    }
  }

  // Across domains, gives our gateways the tables once `await_staged()` says that they are
  // complete.
  template <class AwaitStaged>
  JAX_EP_WORKER void forward_tables(AwaitStaged await_staged) {
    if (!group_.spans_domains()) return;
    const StagingLayout& layout = call_.layout;
    worker_.share(group_.num_gateways() * layout.num_slices, [&](int item) {
      const int gateway = group_.gateway(item / layout.num_slices),
                slice = item % layout.num_slices;
      if (!await_staged() || !worker_.await(gateway, kHelloFlag)) return;
      const int index = group_.domains.guest_index(group_.domains.of(gateway), group_.rank);
      const int64_t start = slice * layout.slice_bytes;
      worker_.put(gateway, layout.guest_area(index) + start, group_.staging(group_.rank) + start,
                  lesser(layout.slice_bytes, layout.num_forwarded_bytes - start),
                  kTablesFlag + slice);
    });
    // A NIC's writes are promised visible only to their target, so neighbours hear of them from it.
    worker_.share(1, [&](int) {
      const auto peer = [&](int rank) { return other_than_self(rank); };
      const auto guest = [&](int index) { return group_.guest(index); };
      if (await_staged() && worker_.await_each(group_.size, peer, kHelloFlag) &&
          worker_.await_each(group_.num_guests(), guest, kTablesFlag, layout.num_slices)) {
        worker_.signal_near(kTablesFlag, /*and_self=*/true);
      }
    });
  }

  // After this, every rank has begun, and every home's staged tables can be read. Waits only once.
  [[nodiscard]] JAX_EP_WORKER bool await_tables() {
    const int flag = group_.spans_domains() ? kTablesFlag : kHelloFlag;
    return has_tables_ = has_tables_ || worker_.await_near(flag, /*and_self=*/true);
  }

  // Counts this worker's items among those that use another rank's staging area or await a parcel.
  JAX_EP_WORKER void send_receipts(int num_done, int num_items) {
    if (group_.size == 1) return;
    if (worker_.completes(Phase::kServe, num_done, num_items)) {
      worker_.signal_near(kReceiptFlag, /*and_self=*/group_.spans_domains());
    }
    if (!group_.spans_domains()) return;
    worker_.share(has_dots() ? group_.num_guests() : 0, [&](int index) {
      const StagingLayout& layout = call_.layout;
      if (!worker_.await_near(kReceiptFlag, /*and_self=*/true)) return;
      worker_.put(group_.guest(index), layout.returned_dots_of(group_.domain()),
                  group_.staging(group_.rank) + layout.guest_area(index) + layout.dots,
                  layout.num_dots_bytes, kDotsFlag);
    });
    // Each speaks for its whole domain, so a far rank needs only that of its gateway.
    worker_.share(1, [&](int) {
      const auto creditor = [&](int turn) {
        const int far = group_.far_in_turn(turn);
        return group_.is_gateway_or_guest(far) ? far : Worker::kNobody;
      };
      if (await_receipts() && await_tables()) {
        worker_.signal_each(group_.num_far(), creditor, kReceiptFlag);
      }
    });
  }

  // After this, no near rank uses our staging area, and all dot products are in it.
  [[nodiscard]] JAX_EP_WORKER bool await_receipts() {
    const bool spans = group_.spans_domains();
    return worker_.await_near(kReceiptFlag, /*and_self=*/spans) && (!spans || await_dots());
  }

  // For an operation that has nothing else to do once they are here.
  JAX_EP_WORKER void collect_receipts() {
    // Across domains, the item that sends the far receipts has awaited them.
    const bool is_needed = group_.size > 1 && !group_.spans_domains();
    worker_.share(is_needed, [&](int) { (void)await_receipts(); });
  }

 private:
  JAX_EP_WORKER int other_than_self(int rank) const {
    return rank == group_.rank ? Worker::kNobody : rank;
  }

  JAX_EP_WORKER bool has_dots() const { return call_.layout.num_dots_bytes > 0; }

  JAX_EP_WORKER bool await_dots() {
    const auto gateway = [&](int turn) { return group_.gateway(turn); };
    return !has_dots() || worker_.await_each(group_.num_gateways(), gateway, kDotsFlag);
  }

  Worker& worker_;
  const Call& call_;
  const Group& group_;
  bool has_tables_ = false;
};

}  // namespace jax_ep
