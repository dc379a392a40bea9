// Combine: every rank that serves a token sums its own weighted rows, and pushes that one partial
// sum into the home rank's staging area, the inbox. The home rank adds up the partial sums, its own
// among them, in the order of each rank's first entry for the token. Its own waits in the result,
// rounded like the others, so that a token's bits do not depend on which rank is its home.
//
// For a far home, its gateway keeps the inbox, adds up in the same way, and puts one parcel of sums
// home for each chunk. That inbox may hold only a few chunks, since it has room for any routing and
// is mostly empty. When rows go directly, each rank puts its own partial sums home instead.
#pragma once

#include "xla_ffi/protocol/peer_sync.h"
#include "xla_ffi/protocol/staging.h"
#include "xla_ffi/protocol/tables.h"
#include "xla_ffi/protocol/tagged_words.h"

namespace jax_ep {

struct CombineArgs {
  static constexpr int kPartAlignment = 512;  // A warp's widest access.

  Call call;
  RoutingTables routing;
  Pass pass;
  int64_t row_bytes;
  char* rows;            // [capacity] rows, read only.
  const float* weights;  // [T, K], or null for ones.
  char* tokens;          // [T] rows.

  // Summing a chunk reads about as many rows as all of its sends together, so it is cut as finely.
  JAX_EP_SHARED int num_sums_per_chunk() const {
    const int num_rows = call.layout.box_rows_per_token + call.layout.parcel_rows_per_token;
    return clamped(lesser(num_rows, routing.top_k), 1, pass.chunk_tokens);
  }
  // In bytes. May be empty.
  static JAX_EP_SHARED Span cut_columns(Span all, int index, int count) {
    const int length = round_up<uint32_t>(ceil_div<uint32_t>(all.size(), count), kPartAlignment);
    return {lesser(all.begin + index * length, all.end),
            lesser(all.begin + (index + 1) * length, all.end)};
  }
  JAX_EP_SHARED Span all_columns() const { return {0, static_cast<int>(row_bytes)}; }
};

template <class Mover>
class Combiner {
 public:
  JAX_EP_WORKER Combiner(const CombineArgs& args, Worker& worker, Mover& mover, Batch& batch)
      : args_(args),
        group_(args.call.group),
        routing_(args.routing),
        pass_(args.pass),
        staging_(args.call, args.pass),
        worker_(worker),
        sync_(worker),
        words_(worker, pass_.tokens.begin * routing_.top_k),
        mover_(mover),
        batch_(batch) {}

  JAX_EP_WORKER void run() {
    const bool spans = group_.spans_domains();
    sync_.greet_unless_staging();
    if (group_.size > 1) share_tables();
    const Schedule<3> schedule(pass_,
                               {{num_neighbours() * inboxes_per_rank() * pass_.num_parts},
                                {route().num_far_homes(), spans},
                                {args_.num_sums_per_chunk() * pass_.num_cuts * pass_.num_parts}});
    const int num_done = worker_.share(schedule.num_items(), [&](int position) {
      const auto [stage, chunk, index] = schedule[position];
      const Sum sum = describe(static_cast<Stage>(stage), chunk, index);
      if (sum.home != Worker::kNobody) add_up(sum);
    });
    // Within one domain a peer's chunk flags, taken together, already say what a receipt would.
    if (spans) sync_.send_receipts(num_done, schedule.num_items());
    const auto poison = [&] {
      if (pass_.tokens.end < routing_.num_tokens) return;  // The last pass will fail too.
      fill_bytes(args_.tokens, routing_.num_tokens * args_.row_bytes, kPoisonByte);
    };
    worker_.leave(poison, /*is_void=*/is_outdated(group_, routing_));
  }

 private:
  // Where a sum goes: into a neighbour's inbox, into a parcel, or into our result.
  enum class Stage { kPush, kSend, kFinish };

  // What it adds: first our weighted rows, and then, where there is an inbox, the partial sums.
  enum class Terms { kRows, kPartialSums };

  struct Sum {
    Stage stage;
    int home, chunk;
    Span tokens, columns;
    int flag;  // Of its home's inbox, for its first columns.
  };

  JAX_EP_WORKER Route route() const { return Route(args_.call); }
  JAX_EP_WORKER bool sends(const Sum& sum) const {
    return group_.spans_domains() && sum.stage == Stage::kSend;
  }
  JAX_EP_WORKER int num_neighbours() const { return group_.num_near() - 1; }
  // At most: its own, and then its guests'.
  JAX_EP_WORKER int inboxes_per_rank() const {
    return route().uses_gateways() ? 1 + ceil_div(group_.num_far(), group_.num_near()) : 1;
  }

  JAX_EP_WORKER void share_tables() {
    const bool spans = group_.spans_domains(), is_weighted = args_.weights != nullptr;
    const Span all = pass_.tokens.times(routing_.top_k);
    // Without weights there is nothing to share within a domain, which counts as pushing it.
    const int num_items = spans ? pass_.num_chunks() : is_weighted * num_table_parts(all.size());
    const int num_done = worker_.share(num_items, [&](int index) {
      if (spans) {
        const auto owner_of = [&](int entry) { return group_.current(routing_.owners[entry]); };
        staging_.manifest(group_.rank).write(index, owner_of, batch_.parcel_sizes);
      }
      if (!is_weighted) return;
      const Span part = all.part(index, num_items);
      if (pushes_weights()) return words_.send(args_.weights, part);
      copy_table(staging_.weights(group_.rank, part.begin), args_.weights + part.begin,
                 part.size());
    });
    if (pushes_weights()) return;
    sync_.publish(Phase::kStageTables, num_done, num_items);
    sync_.forward_tables([&] { return worker_.await_phase(Phase::kStageTables, num_items); });
  }

  JAX_EP_WORKER bool pushes_weights() const {
    return !group_.spans_domains() && args_.call.pushes_tables;
  }

  [[nodiscard]] JAX_EP_WORKER bool await_pushed_weights(const Sum& sum) const {
    return !pushes_weights() || args_.weights == nullptr ||
           words_.await(sum.home, sum.tokens.times(routing_.top_k));
  }

  // A guest's inbox is a ring of chunks. Pairs with `free_inbox`: the gateway has read what was
  // here.
  [[nodiscard]] JAX_EP_WORKER bool await_free_inbox(const Sum& sum) {
    const int earlier = sum.chunk - pass_.num_guest_chunks;
    if (group_.is_near(sum.home) || earlier < 0) return true;
    return worker_.await(group_.staging_rank(sum.home), freed_flag(sum.home, earlier));
  }

  JAX_EP_WORKER void free_inbox(const Sum& sum) const {
    if (sum.chunk + pass_.num_guest_chunks >= pass_.num_chunks()) return;
    worker_.signal_near(freed_flag(sum.home, sum.chunk), /*and_self=*/false);
  }

  JAX_EP_WORKER int freed_flag(int guest, int chunk) const {
    return pass_.flag(chunk, pass_.flags_per_chunk - 1 - group_.guest_index(guest));
  }

  JAX_EP_WORKER Sum describe(Stage stage, int chunk, int index) const {
    const int num_parts = pass_.num_parts, part = index % num_parts;
    Sum sum{stage,
            group_.rank,
            chunk,
            pass_.chunk(chunk),
            CombineArgs::cut_columns(args_.all_columns(), part, num_parts),
            pass_.flag(chunk, part)};
    if (sends(sum)) {
      sum.home = route().far_home(index);
      sum.columns = args_.all_columns();
      sum.flag = pass_.flag(chunk, (1 + index) * num_parts);
    } else if (stage == Stage::kPush) {
      const int inbox = route().uses_gateways() ? index / num_parts / num_neighbours() : 0;
      const int neighbour = group_.near_after(1 + index / num_parts - inbox * num_neighbours());
      sum.home = neighbour;
      if (inbox > 0) {
        const bool exists = inbox <= group_.domains.num_guests(neighbour);
        sum.home = exists ? group_.domains.guest(neighbour, inbox - 1) : Worker::kNobody;
        sum.flag += inbox * num_parts;
      }
    } else {
      const int piece = index / num_parts, num_cuts = pass_.num_cuts;
      sum.tokens = sum.tokens.part(piece / num_cuts, args_.num_sums_per_chunk());
      sum.columns = CombineArgs::cut_columns(sum.columns, piece % num_cuts, num_cuts);
    }
    return sum;
  }

  // One loop for all stages and terms, so that the mover's code is inlined once. A few more
  // kilobytes of it overflow an SM's instruction cache.
  JAX_EP_WORKER void add_up(const Sum& sum) {
    // This also says that every rank's previous operation has left its staging area.
    const bool reads_tables = sum.stage == Stage::kPush || group_.spans_domains();
    if (reads_tables && !sync_.await_tables()) return;
    if (sum.stage == Stage::kPush && !(await_pushed_weights(sum) && await_free_inbox(sum))) return;
    JAX_EP_ROLLED
    for (Terms terms = Terms::kRows;; terms = Terms::kPartialSums) {
      // The first batch needs only tables, so it is put together before the wait.
      bool has_waited = terms == Terms::kRows, has_terms = true;
      const auto await_once = [&] {
        if (!has_waited) has_terms = await_partial_sums(sum);
        has_waited = true;
        return has_terms;
      };
      if (sum.columns.size() > 0) {
        for_each_batch(
            batch_, sum.tokens, routing_.top_k,
            [&](int token, int k) {
              return terms == Terms::kRows ? row_of(sum, token, k) : partial_sum_of(sum, token, k);
            },
            [&](int token, int k) { return token_row_of(sum, token, k); },
            [&] {
              if (await_once()) mover_.reduce(batch_, view_of(sum, terms));
            });
      }
      if (!await_once()) return;  // Even with nothing to sum, since every flag must be awaited.
      if (terms == last_terms(sum)) break;
    }
    if (sum.stage == Stage::kPush) worker_.signal(group_.staging_rank(sum.home), sum.flag);
    if (!sends(sum)) return;
    free_inbox(sum);
    send_parcel(sum.home, sum.chunk);
  }

  JAX_EP_WORKER Terms last_terms(const Sum& sum) const {
    const bool has_inbox = sum.stage == Stage::kFinish || (sends(sum) && route().uses_gateways());
    return has_inbox && group_.size > 1 ? Terms::kPartialSums : Terms::kRows;
  }

  JAX_EP_WORKER bool await_partial_sums(const Sum& sum) {
    const int num_flags = sends(sum) ? pass_.num_parts : 1;
    if (!worker_.await_near(sum.flag, /*and_self=*/false, num_flags)) return false;
    if (group_.spans_domains() && sum.stage == Stage::kFinish) {
      const auto target = [&](int turn) { return route().target(turn); };
      if (!worker_.await_each(route().num_targets(), target, pass_.flag(sum.chunk))) return false;
    }
    mover_.after_acquire();
    return true;
  }

  JAX_EP_WORKER void send_parcel(int home, int chunk) const {
    const Span rows = staging_.manifest(home).parcel(chunk, group_.rank);
    const int64_t first_row = staging_.first_parcel_row(chunk) + rows.begin;
    worker_.put(home, args_.call.layout.box + first_row * args_.row_bytes,
                staging_.landing(home, chunk).base, rows.size() * args_.row_bytes,
                pass_.flag(chunk));
  }

  JAX_EP_WORKER View view_of(const Sum& sum, Terms terms) const {
    const int first = sum.columns.begin;
    const Rows inbox = staging_.box(sum.home);
    const Rows tokens = sum.stage == Stage::kFinish ? Rows{args_.tokens, args_.row_bytes}
                        : sends(sum)                ? staging_.landing(sum.home, sum.chunk)
                                                    : inbox;
    const Rows rows{terms == Terms::kRows ? args_.rows : tokens.base, args_.row_bytes};
    return {tokens.from_byte(first), rows.from_byte(first), inbox.from_byte(first),
            sum.columns.size(),
            /*tokens_are_staged=*/sum.stage != Stage::kFinish || terms != last_terms(sum)};
  }

  JAX_EP_WORKER int token_row_of(const Sum& sum, int token, int k) const {
    if (sends(sum)) return staging_.manifest(sum.home)[token * routing_.top_k + k].slot;
    return sum.stage == Stage::kFinish ? token : inbox_row(sum.home, group_.rank, token, k);
  }

  JAX_EP_WORKER RowRef row_of(const Sum& sum, int token, int k) const {
    const int entry = token * routing_.top_k + k;
    float weight = 1;
    if (args_.weights != nullptr) {
      weight = sum.stage == Stage::kFinish ? args_.weights[entry]
               : pushes_weights()          ? words_.read<float>(sum.home, entry)
                                           : *staging_.weights(sum.home, entry);
    }
    const int32_t row = routing_.entry_rows_of(group_.original(sum.home))[entry];
    if (routing_.is_row(row)) return RowRef::to_row(row, weight);
    // A partial sum is expected even of dropped entries, and a lone rank's is the result.
    return row != kUnrouted || group_.size == 1 ? RowRef::zero() : RowRef::absent();
  }

  JAX_EP_WORKER RowRef partial_sum_of(const Sum& sum, int token, int k) const {
    const int entry = token * routing_.top_k + k, home = sum.home;
    const Mark* marks = sends(sum) ? &staging_.manifest(home)[entry] : nullptr;
    const auto owner_before = [&](int distance) -> int {
      return sends(sum) ? marks[-distance].owner : routing_.owners[entry - distance];
    };
    const int named = owner_before(0), owner = sends(sum) ? named : group_.current(named);
    bool is_first = group_.is_rank(owner) && group_.is_near(owner);
    JAX_EP_ROLLED
    for (int distance = 1; distance <= k; ++distance) is_first &= owner_before(distance) != named;
    if (is_first) {
      return owner == group_.rank ? RowRef::to_row(token_row_of(sum, token, k), 1)
                                  : RowRef::to_staged(inbox_row(home, owner, token, k));
    }
    if (sum.stage != Stage::kFinish) return RowRef::absent();
    if (group_.spans_domains()) {
      const Mark mark = staging_.manifest(home)[entry];
      if (mark.opens) return RowRef::to_staged(staging_.parcel_row(sum.chunk, mark));
    }
    return k == 0 ? RowRef::zero() : RowRef::absent();  // Routed nowhere, it gets zeros.
  }

  // Where `sender` puts its partial sum. `k` is the token's first entry that `sender` serves.
  JAX_EP_WORKER int inbox_row(int home, int sender, int token, int k) const {
    if (!group_.is_near(home)) {
      const int ring_tokens = pass_.num_guest_chunks * pass_.chunk_tokens;
      token = pass_.tokens.begin + (token - pass_.tokens.begin) % ring_tokens;
    }
    if (!args_.call.layout.has_slot_per_neighbour) return staging_.box_row(token, k);
    const int index = group_.near_index(sender);
    return staging_.box_row(token, index - (index > group_.near_index(group_.staging_rank(home))));
  }

  const CombineArgs& args_;
  const Group& group_;
  const RoutingTables& routing_;
  const Pass& pass_;
  const RowStaging staging_;
  Worker& worker_;
  PeerSync sync_;
  const TaggedWords words_;
  Mover& mover_;
  Batch& batch_;
};

}  // namespace jax_ep
