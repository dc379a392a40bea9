// Dispatch: a home rank copies or quantises each token once into its own staging area, the outbox.
// Every near rank that serves the token pulls it from there once, and stores it to all of its rows.
//
// For each far domain that wants the token, the home also stores it in a parcel, and puts that to
// its gateway there. The landing is one more outbox, from which that domain's ranks pull.
//
// Combine's gradient takes the same path. It scales each row by its weight on the way, and sends
// home the dot product of the token with a saved row, which is the weight's gradient.
#pragma once

#include "xla_ffi/protocol/peer_sync.h"
#include "xla_ffi/protocol/staging.h"
#include "xla_ffi/protocol/tables.h"
#include "xla_ffi/protocol/unused_rows.h"
#include "xla_ffi/protocol/wire.h"

namespace jax_ep {

// One array on the wire. FP8 makes two of one: the values, and then their scales.
struct Payload {
  Rows tokens;  // [T], read only. Null for scales.
  Rows rows;    // [capacity]. Null for scales that do not arrive.
  int num_bytes;
  int offset;  // Within a token's row of the outbox.
};

struct DispatchArgs {
  Call call;
  RoutingTables routing;
  Pass pass;
  Wire wire;
  Payload payloads[kMaxArrays];
  int num_arrays;
  int64_t row_bytes;  // In the outbox.
  bool has_padding, zero_tail;
  // Combine's gradient only. `saved_rows` and `dots` may be null together.
  const float* weights;  // [T, K]
  char* saved_rows;      // [capacity] rows, read only.
  float* dots;           // [T, K]
};

enum class Direction { kForward, kGradient };

// A chunk's stages. Within one domain it has only the first and the last.
struct DispatchSchedule : Schedule<4> {
  enum { kStage, kSend, kForward, kPull };
  using Schedule::Schedule;
};

template <class Mover, Direction kDirection>
class Dispatcher {
 public:
  JAX_EP_WORKER Dispatcher(const DispatchArgs& args, Worker& worker, Mover& mover, Batch& batch)
      : args_(args),
        group_(args.call.group),
        routing_(args.routing),
        pass_(args.pass),
        staging_(args.call, args.pass),
        worker_(worker),
        sync_(worker),
        mover_(mover),
        batch_(batch) {}

  JAX_EP_WORKER void run() {
    const bool spans = group_.spans_domains();
    sync_.greet();
    stage_tables([&](int entry) { return group_.current(routing_.owners[entry]); });
    sync_.forward_tables([&] { return await_own_tables(); });

    const DispatchSchedule schedule(pass_, {{pass_.num_parts},
                                            {route().num_targets(), spans},
                                            {group_.num_guests(), spans},
                                            {group_.size - 1}});
    const int num_done = worker_.share(schedule.num_items(), [&](int position) {
      const auto [stage, chunk, index] = schedule[position];
      if (spans && stage == DispatchSchedule::kSend) return send_parcel(chunk, index);
      if (spans && stage == DispatchSchedule::kForward) return forward_parcel(chunk, index);
      stage_or_pull(stage == DispatchSchedule::kStage, chunk, index);
    });
    send_receipts(num_done, schedule.num_items());

    const bool is_last_pass = pass_.tokens.end == routing_.num_tokens;
    if (is_last_pass) clear_unused_rows([] { return true; });
    poison_lost_rows();
    const Span entries = pass_.tokens.times(routing_.top_k);
    const int num_parts = args_.dots == nullptr ? 1 : num_table_parts(entries.size());
    worker_.share(group_.size > 1 ? num_parts : 0, [&](int part) {
      if (!sync_.await_receipts() || args_.dots == nullptr) return;
      collect_dots(entries.part(part, num_parts));
    });
    // A pass that fails makes all later ones fail.
    const auto poison_last = [&] {
      if (is_last_pass) poison();
    };
    worker_.leave(poison_last, /*is_void=*/is_outdated(group_, routing_));
  }

  // The steps follow, for low_latency.h to arrange in its own way.

  // Across domains, the manifest and the weights are staged before any row, to travel together.
  template <class OwnerOf>
  JAX_EP_WORKER void stage_tables(OwnerOf owner_of) {
    if (!group_.spans_domains()) return;
    const int num_done = worker_.share(pass_.num_chunks(), [&](int chunk) {
      staging_.manifest(group_.rank).write(chunk, owner_of, batch_.parcel_sizes);
      stage_weights(pass_.chunk(chunk));
    });
    sync_.publish(Phase::kStageTables, num_done, pass_.num_chunks());
  }

  [[nodiscard]] JAX_EP_WORKER bool await_own_tables() {
    return !group_.spans_domains() || worker_.await_phase(Phase::kStageTables, pass_.num_chunks());
  }

  // Moves some of a chunk of `home`'s tokens to wherever `ref_of(token, k)` says.
  template <class RefOf>
  JAX_EP_WORKER void move(int home, int chunk, Span tokens, bool is_pull, RefOf ref_of) {
    const bool is_near = group_.is_near(home);
    const Rows staged = is_near ? staging_.box(home) : staging_.landing(home, chunk);
    const auto token_row_of = [&](int token, int k) -> int {
      if (!is_near) return staging_.manifest(home)[token * routing_.top_k + k].slot;
      return is_pull ? staging_.box_row(token) : token;
    };
    for_each_batch(batch_, tokens, routing_.top_k, ref_of, token_row_of,
                   [&] { move_batch(home, staged, is_pull); });
  }

  JAX_EP_WORKER RowRef ref_to_row(int home, int token, int k) const {
    const int entry = token * routing_.top_k + k;
    float weight = 1;
    if constexpr (kDirection == Direction::kGradient) {
      weight = home == group_.rank ? args_.weights[entry] : *staging_.weights(home, entry);
    }
    const int32_t row = routing_.entry_rows_of(group_.original(home))[entry];
    return routing_.is_row(row) ? RowRef::to_row(row, weight) : RowRef::absent();
  }

  // Stages one of our tokens once in each parcel that wants it, and once in the outbox if
  // `is_pulled(entry)` holds for any of its entries.
  template <class IsPulled>
  JAX_EP_WORKER RowRef ref_to_staging(int chunk, int token, int k, IsPulled is_pulled) const {
    const int entry = token * routing_.top_k + k;
    if (group_.spans_domains()) {
      const Mark mark = staging_.manifest(group_.rank)[entry];
      if (mark.opens) return RowRef::to_staged(staging_.parcel_row(chunk, mark));
    }
    bool is_first = is_pulled(entry);
    JAX_EP_ROLLED
    for (int earlier = entry - k; is_first && earlier < entry; ++earlier) {
      is_first = !is_pulled(earlier);
    }
    return is_first ? RowRef::to_staged(staging_.box_row(token)) : RowRef::absent();
  }

  JAX_EP_WORKER void announce(int chunk, int part, bool and_self) {
    mover_.before_release();
    worker_.signal_near(pass_.flag(chunk, part), and_self);
  }

  JAX_EP_WORKER void send_parcel(int chunk, int turn) {
    const int target = route().target(turn);
    if (!worker_.await(group_.rank, pass_.flag(chunk), pass_.num_parts)) return;
    if (!worker_.await(target, kHelloFlag)) return;
    const Span rows = staging_.manifest(group_.rank).parcel(chunk, target);
    worker_.put(target, staging_.landing_offset(target, group_.rank, chunk),
                staging_.box(group_.rank)[staging_.first_parcel_row(chunk) + rows.begin],
                rows.size() * args_.row_bytes, pass_.flag(chunk));
  }

  [[nodiscard]] JAX_EP_WORKER bool await_chunk(int home, int chunk) {
    const bool is_near = group_.is_near(home);
    if (!is_near && !sync_.await_tables()) return false;
    const bool is_forwarded = !is_near && route().uses_gateways();
    const int sender = is_forwarded ? group_.staging_rank(home) : home;
    const int flag =
        is_forwarded ? forwarded_flag(chunk, group_.guest_index(home)) : pass_.flag(chunk);
    const int num_flags = is_near ? pass_.num_parts : 1;
    if (!worker_.await(sender, flag, num_flags)) return false;
    mover_.after_acquire();
    return true;
  }

  JAX_EP_WORKER void send_receipts(int num_done, int num_items) {
    mover_.before_release();
    sync_.send_receipts(num_done, num_items);
  }

  // `await_sizes()` returns whether the plan's `group_sizes` and `expert_counts` can be read.
  template <class AwaitSizes>
  JAX_EP_WORKER void clear_unused_rows(AwaitSizes await_sizes) {
    const int num_parts = args_.has_padding || args_.zero_tail ? worker_.num_workers() : 0;
    worker_.share(num_parts, [&](int part) {
      if (!await_sizes()) return;
      for_each_unused_span(routing_, args_.zero_tail, part, num_parts,
                           [&](Span rows) { fill_rows(rows, 0); });
    });
  }

  JAX_EP_WORKER void poison() const {
    fill_rows({0, routing_.capacity}, kPoisonByte);
    if (args_.dots != nullptr) {
      fill_bytes(args_.dots, routing_.num_entries() * sizeof(float), kPoisonByte);
    }
  }

 private:
  JAX_EP_WORKER Route route() const { return Route(args_.call); }

  // One function, so that the mover's code is inlined once. Our own rows are written while staging.
  JAX_EP_WORKER void stage_or_pull(bool stages, int chunk, int index) {
    const bool has_peers = group_.size > 1;
    const int home = stages ? group_.rank : group_.peer_after(1 + index);
    Span tokens = pass_.chunk(chunk);
    if (stages ? !await_own_tables() : !await_chunk(home, chunk)) return;
    if (stages) {
      tokens = tokens.part(index, pass_.num_parts);
      if (has_peers && !group_.spans_domains()) stage_weights(tokens);
      clear_dots(home, tokens);
    }
    const auto is_pulled = [&](int entry) {
      return group_.is_neighbour(group_.current(routing_.owners[entry]));
    };
    move(home, chunk, tokens, /*is_pull=*/!stages, [&](int token, int k) {
      const RowRef ref = ref_to_row(home, token, k);
      return stages && has_peers && !ref.exists() ? ref_to_staging(chunk, token, k, is_pulled)
                                                  : ref;
    });
    if (stages && has_peers) announce(chunk, index, /*and_self=*/group_.spans_domains());
  }

  JAX_EP_WORKER int forwarded_flag(int chunk, int guest_index) const {
    return pass_.flag(chunk, pass_.num_parts + guest_index);
  }

  // A NIC's writes are promised visible only to their target, so neighbours hear of them from it.
  JAX_EP_WORKER void forward_parcel(int chunk, int guest_index) {
    const int home = group_.guest(guest_index);
    clear_dots(home, pass_.chunk(chunk));
    if (!worker_.await(home, pass_.flag(chunk))) return;
    worker_.signal_near(forwarded_flag(chunk, guest_index), /*and_self=*/true);
  }

  JAX_EP_WORKER void move_batch(int home, Rows staged_rows, bool is_pull) {
    const auto view = [&](int index) {
      const Payload& payload = args_.payloads[index];
      const Rows staged = staged_rows.from_byte(payload.offset);
      return View{is_pull ? staged : payload.tokens, payload.rows, staged, payload.num_bytes,
                  is_pull};
    };
    if constexpr (kDirection == Direction::kGradient) {
      const Rows saved{args_.saved_rows, args_.payloads[0].rows.stride};
      mover_.scale(batch_, view(0), {saved, dots_of(home, batch_.first_entry)});
    } else if (is_pull ? args_.wire.encoding == Encoding::kThroughFp8
                       : args_.wire.encoding != Encoding::kExact) {
      mover_.convert(batch_, view(0), view(1), args_.wire);
    } else {
      mover_.copy(batch_, args_.num_arrays, view);
    }
  }

  JAX_EP_WORKER void stage_weights(Span tokens) const {
    if constexpr (kDirection == Direction::kGradient) {
      const Span entries = tokens.times(routing_.top_k);
      copy_table(staging_.weights(group_.rank, entries.begin), args_.weights + entries.begin,
                 entries.size());
    }
  }

  JAX_EP_WORKER float* dots_of(int home, int entry) const {
    if (kDirection != Direction::kGradient || args_.dots == nullptr) return nullptr;
    return group_.size == 1 ? args_.dots + entry : staging_.dots(home, entry);
  }

  // Zero is what unrouted and dropped entries keep.
  JAX_EP_WORKER void clear_dots(int home, Span tokens) const {
    const Span entries = tokens.times(routing_.top_k);
    float* dots = dots_of(home, entries.begin);
    JAX_EP_ROLLED
    for (int i = Warp::lane(); dots != nullptr && i < entries.size(); i += Warp::kLanes)
      dots[i] = 0;
  }

  // The receipts cover the peers' dot products. They cover our own too, since a neighbour sends its
  // receipt only after it has seen all of our chunk flags, and across domains we send one
  // ourselves.
  JAX_EP_WORKER void collect_dots(Span entries) const {
    if (!group_.spans_domains()) {
      return copy_table(args_.dots + entries.begin, dots_of(group_.rank, entries.begin),
                        entries.size());
    }
    for (int entry = entries.begin + Warp::lane(); entry < entries.end; entry += Warp::kLanes) {
      const int owner = staging_.manifest(group_.rank)[entry].owner;
      args_.dots[entry] =
          *(group_.is_near(owner) ? staging_.dots(group_.rank, entry)
                                  : staging_.returned_dots(group_.domains.of(owner), entry));
    }
  }

  // Tables that `plan` has not made still give rows to a lost rank's tokens.
  JAX_EP_WORKER void poison_lost_rows() {
    const Span entries = pass_.tokens.times(routing_.top_k);
    worker_.share(routing_.is_planned ? 0 : group_.num_lost, [&](int index) {
      const int32_t* rows = routing_.entry_rows_of(group_.lost[index]);
      JAX_EP_ROLLED
      for (int entry = entries.begin; entry < entries.end; ++entry) {
        if (routing_.is_row(rows[entry])) fill_rows({rows[entry], rows[entry] + 1}, kPoisonByte);
      }
    });
  }

  JAX_EP_WORKER void fill_rows(Span span, uint8_t value) const {
    JAX_EP_ROLLED
    for (int index = 0; index < args_.num_arrays; ++index) {
      const Rows rows = args_.payloads[index].rows;
      fill_bytes(rows[span.begin], span.size() * rows.stride, value);
    }
  }

  const DispatchArgs& args_;
  const Group& group_;
  const RoutingTables& routing_;
  const Pass& pass_;
  const RowStaging staging_;
  Worker& worker_;
  PeerSync sync_;
  Mover& mover_;
  Batch& batch_;
};

}  // namespace jax_ep
