// Plan and dispatch in one launch and one exchange.
//
// A rank shares its ids and stages its tokens side by side, for which it needs nothing from any
// peer. Whoever pulls a chunk of tokens works out their rows on the spot. A rank cannot know its
// own tokens' rows any sooner, so it pulls those from its outbox like a peer.
//
// Parcels go directly to each far rank. The ids still pass through gateways, meanwhile: a
// copy for every far rank would weigh half as much as the tokens in a large group.
#pragma once

#include "xla_ffi/protocol/dispatch.h"
#include "xla_ffi/protocol/plan.h"

namespace jax_ep {

struct LowLatencyArgs : DispatchArgs {
  Planning planning;
};

template <class Mover>
class LowLatencyDispatcher {
 public:
  JAX_EP_WORKER LowLatencyDispatcher(const LowLatencyArgs& args, Worker& worker, Mover& mover,
                                     Batch& batch, int32_t* table)
      : args_(args),
        group_(args.call.group),
        pass_(args.pass),
        worker_(worker),
        sync_(worker),
        planner_(args, worker, table),
        dispatcher_(args, worker, mover, batch) {}

  JAX_EP_WORKER void run() {
    const bool spans = group_.spans_domains();
    sync_.greet_unless_staging();
    planner_.share_ids();
    dispatcher_.stage_tables([&](int entry) { return planner_.owner_of(entry); });
    sync_.forward_tables(
        [&] { return planner_.await_own_ids() && dispatcher_.await_own_tables(); });
    planner_.count_all();
    planner_.scan_all();

    int num_done = worker_.share(1, [&](int) {
      if (planner_.await_counts()) planner_.summarize();
    });
    worker_.completes(Phase::kSummarize, num_done, 1);
    const DispatchSchedule schedule(pass_, {{pass_.num_parts, group_.size > 1},
                                            {Route(args_.call).num_targets(), spans},
                                            {0, false},
                                            {group_.size}});
    // The pulls come after all counts, so the receipts cover the reads of staged ids too.
    num_done = worker_.share(schedule.num_items(), [&](int position) {
      const auto [stage, chunk, index] = schedule[position];
      if (spans && stage == DispatchSchedule::kSend) return dispatcher_.send_parcel(chunk, index);
      stage_or_pull(stage == DispatchSchedule::kStage, chunk, index);
    });
    dispatcher_.send_receipts(num_done, schedule.num_items());

    dispatcher_.clear_unused_rows([&] { return worker_.await_phase(Phase::kSummarize, 1); });
    sync_.collect_receipts();
    worker_.leave([&] {
      planner_.poison();
      dispatcher_.poison();
    });
  }

 private:
  JAX_EP_WORKER void stage_or_pull(bool stages, int chunk, int index) {
    const bool has_peers = group_.size > 1;
    const int home = stages ? group_.rank : group_.peer_after(index);
    Span tokens = pass_.chunk(chunk);
    if (stages) {
      if (!dispatcher_.await_own_tables()) return;
      tokens = tokens.part(index, pass_.num_parts);
    } else {
      if (!planner_.await_counts()) return;
      // Read back by this worker alone, after the sync that opens each batch.
      planner_.place_span(home, tokens.times(args_.routing.top_k));
      if (has_peers && !dispatcher_.await_chunk(home, chunk)) return;
    }
    const auto is_pulled = [&](int entry) { return planner_.is_served_nearby(entry); };
    dispatcher_.move(home, chunk, tokens, /*is_pull=*/has_peers && !stages, [&](int token, int k) {
      return stages ? dispatcher_.ref_to_staging(chunk, token, k, is_pulled)
                    : dispatcher_.ref_to_row(home, token, k);
    });
    if (stages) dispatcher_.announce(chunk, index, /*and_self=*/true);
  }

  const LowLatencyArgs& args_;
  const Group& group_;
  const Pass& pass_;
  Worker& worker_;
  PeerSync sync_;
  Planner planner_;
  Dispatcher<Mover, Direction::kForward> dispatcher_;
};

}  // namespace jax_ep
