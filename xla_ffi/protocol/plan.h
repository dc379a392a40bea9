// Plan: gives every entry its row, without sorting.
//
//   row = rows of earlier experts + this expert's entries from earlier ranks
//         + those from earlier segments of this rank + those earlier in this segment
//
// Each rank counts and publishes the last two terms and its totals; an expert's rank adds them up.
#pragma once

#include "xla_ffi/protocol/peer_sync.h"
#include "xla_ffi/protocol/schedule.h"
#include "xla_ffi/protocol/tables.h"

namespace jax_ep {

struct alignas(8) PlacedEntry {
  int32_t expert;    // Or kUnrouted.
  int32_t position;  // Among the segment's entries for that expert.
};

// The tables that a rank publishes. They have one column per expert, and a last for invalid ids.
struct PlanStaging {
  int num_entries, num_columns, num_segments;

  // Each rank places every segment of every rank, so large groups have fewer.
  JAX_EP_SHARED PlanStaging(int num_entries, int num_local_experts, int num_ranks)
      : num_entries(num_entries),
        num_columns(num_local_experts * num_ranks + 1),
        num_segments(clamped(num_entries / 256, 1, num_ranks <= 32 ? 64 : 16)) {}

  JAX_EP_SHARED Span segment(int index) const {
    return Span{0, num_entries}.part(index, num_segments);
  }
  JAX_EP_SHARED int segment_of(int entry) const { return entry / segment(0).size(); }
  JAX_EP_SHARED PlacedEntry* entries(char* base) const {
    return reinterpret_cast<PlacedEntry*>(base);
  }
  // A segment's counts, which the scan turns into the counts before that segment.
  JAX_EP_SHARED int32_t* counts(char* base, int segment) const {
    return reinterpret_cast<int32_t*>(entries(base) + num_entries) + segment * num_columns;
  }
  JAX_EP_SHARED int32_t* totals(char* base) const { return counts(base, num_segments); }
  JAX_EP_SHARED int64_t num_bytes() const {
    return num_entries * sizeof(PlacedEntry) + (num_segments + 1) * num_columns * sizeof(int32_t);
  }
};

// What planning takes and gives, besides the tables.
struct Planning {
  const int32_t* expert_ids;
  int alignment;
  int32_t* num_dropped;
  int32_t* num_invalid;
  char* scratch;  // Stands in for the staging area in a group of one.
};

struct PlanArgs {
  Call call;
  RoutingTables routing;  // Output.
  Planning planning;
};

// `Args` has the members of PlanArgs.
template <class Args>
JAX_EP_SHARED PlanStaging plan_staging(const Args& args) {
  return {args.routing.num_entries(), args.routing.num_local_experts, args.call.group.size};
}

class Planner {
 public:
  // `table` is this worker's own, with room for `plan_staging(args).num_columns` values.
  template <class Args>
  JAX_EP_WORKER Planner(const Args& args, Worker& worker, int32_t* table)
      : args_(args.planning),
        call_(args.call),
        group_(args.call.group),
        routing_(args.routing),
        staging_(plan_staging(args)),
        worker_(worker),
        sync_(worker),
        table_(table) {}

  JAX_EP_WORKER void run() {
    if (group_.spans_domains()) sync_.greet();
    stage_counts();
    sync_.forward_tables([&] { return await_own_counts(); });
    const int num_placings = group_.size * staging_.num_segments;
    const int num_done = worker_.share(num_placings, [&](int item) {
      if (!await_counts()) return;
      const int home = group_.peer_after(item % group_.size), segment = item / group_.size;
      find_first_rows(home, segment, /*summarize=*/item == 0);
      place(home, staging_.segment(segment));
    });
    sync_.send_receipts(num_done, num_placings);
    sync_.collect_receipts();
    worker_.leave([&] { poison(); });
  }

  // The steps follow, for low_latency.h to arrange in its own way.

  JAX_EP_WORKER void stage_counts() {
    int num_done = worker_.share(staging_.num_segments, [&](int segment) { count(segment); });
    worker_.completes(Phase::kCount, num_done, staging_.num_segments);
    num_done = worker_.share(num_scans(), [&](int item) {
      if (worker_.await_phase(Phase::kCount, staging_.num_segments))
        scan(item * Warp::kLanes + Warp::lane());
    });
    sync_.publish(Phase::kScan, num_done, num_scans());
  }

  [[nodiscard]] JAX_EP_WORKER bool await_own_counts() {
    return worker_.await_phase(Phase::kScan, num_scans());
  }

  // Every rank's. Waits only the first time.
  [[nodiscard]] JAX_EP_WORKER bool await_counts() {
    return has_counts_ =
               has_counts_ || (group_.size == 1 ? await_own_counts() : sync_.await_tables());
  }

  JAX_EP_WORKER int owner_of(int entry) const { return owner_of_id(args_.expert_ids[entry]); }
  JAX_EP_WORKER bool is_served_nearby(int entry) const {
    return is_expert(args_.expert_ids[entry]) && group_.is_near(owner_of(entry));
  }

  // Writes `group_sizes`, `expert_counts` and `num_dropped`.
  JAX_EP_WORKER void summarize() { find_first_rows(group_.rank, 0, /*summarize=*/true); }

  // Writes the rows of any span of `home`'s entries.
  JAX_EP_WORKER void place_span(int home, Span entries) {
    while (entries.size() > 0) {
      const int segment = staging_.segment_of(entries.begin);
      const int end = lesser(entries.end, staging_.segment(segment).end);
      find_first_rows(home, segment, /*summarize=*/false);
      place(home, {entries.begin, end});
      entries.begin = end;
    }
  }

  // An empty plan, so that whatever consumes it stays in bounds, with counters of -1.
  JAX_EP_WORKER void poison() const {
    const int64_t table_bytes = routing_.num_entries() * sizeof(int32_t);
    fill_bytes(routing_.owners, table_bytes, kPoisonByte);
    fill_bytes(routing_.entry_rows, group_.size * table_bytes, kPoisonByte);
    fill_bytes(routing_.group_sizes, routing_.num_local_experts * sizeof(int32_t), 0);
    fill_bytes(routing_.expert_counts, routing_.num_local_experts * sizeof(int32_t), 0);
    fill_bytes(args_.num_dropped, sizeof(int32_t), kPoisonByte);
    fill_bytes(args_.num_invalid, sizeof(int32_t), kPoisonByte);
  }

 private:
  static constexpr int kInFlight = 8;  // Loads per lane; latency is all that a plan costs.

  JAX_EP_WORKER int num_experts() const { return staging_.num_columns - 1; }
  JAX_EP_WORKER bool is_expert(int32_t id) const { return 0 <= id && id < num_experts(); }
  JAX_EP_WORKER int owner_of_id(int32_t id) const {
    return is_expert(id) ? id / routing_.num_local_experts : kUnrouted;
  }
  JAX_EP_WORKER int num_scans() const { return ceil_div(staging_.num_columns, Warp::kLanes); }

  JAX_EP_WORKER char* staging_of(int rank) const {
    return group_.size == 1 ? args_.scratch : area_of(call_, rank);
  }

  JAX_EP_WORKER void count(int segment) {
    const Span span = staging_.segment(segment);
    char* own = staging_of(group_.rank);
    Warp::sync();
    JAX_EP_ROLLED
    for (int i = Warp::lane(); i < staging_.num_columns; i += Warp::kLanes) table_[i] = 0;
    JAX_EP_ROLLED
    for (int base = span.begin; base < span.end; base += kInFlight * Warp::kLanes) {
      int32_t ids[kInFlight];
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int entry = base + i * Warp::kLanes + Warp::lane();
        ids[i] = entry < span.end ? args_.expert_ids[entry] : kUnrouted;
      }
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int entry = base + i * Warp::kLanes + Warp::lane();
        const bool valid = is_expert(ids[i]);
        const int position = tally(valid || ids[i] == kUnrouted ? ids[i] : num_experts());
        if (entry >= span.end) continue;
        staging_.entries(own)[entry] = {valid ? ids[i] : kUnrouted, position};
        routing_.owners[entry] = owner_of_id(ids[i]);
      }
    }
    Warp::sync();
    JAX_EP_ROLLED
    for (int i = Warp::lane(); i < staging_.num_columns; i += Warp::kLanes) {
      staging_.counts(own, segment)[i] = table_[i];
    }
  }

  // Counts each lane's column, and returns how often it came up before, earlier lanes included.
  JAX_EP_WORKER int tally(int column) {
    const uint32_t alike = Warp::lanes_holding(column);
    Warp::sync();
    const int before = column == kUnrouted ? 0 : table_[column];
    Warp::sync();
    if (column != kUnrouted && lanes_before(alike) == 0)
      table_[column] = before + count_bits(alike);
    return before + lanes_before(alike);
  }

  JAX_EP_WORKER void scan(int column) {
    if (column >= staging_.num_columns) return;
    constexpr int kRows = 2 * kInFlight;
    char* own = staging_of(group_.rank);
    int32_t total = 0;
    JAX_EP_ROLLED
    for (int base = 0; base < staging_.num_segments; base += kRows) {
      int32_t counts[kRows];
      JAX_EP_UNROLL
      for (int i = 0; i < kRows; ++i) {
        counts[i] = base + i < staging_.num_segments ? staging_.counts(own, base + i)[column] : 0;
      }
      JAX_EP_UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (base + i < staging_.num_segments) staging_.counts(own, base + i)[column] = total;
        total += counts[i];
      }
    }
    staging_.totals(own)[column] = total;
    if (column == num_experts()) *args_.num_invalid = total;
  }

  struct Totals {
    int64_t all, before_home;
  };

  // Sums the ranks' counts for the local expert `first + lane`. Where there are fewer experts than
  // lanes, the other lanes take a share of the ranks.
  JAX_EP_WORKER Totals sum_over_ranks(int first, int home) const {
    if (group_.size == 1) {  // It holds all experts, so it comes here most often.
      const int expert = first + Warp::lane();
      return {expert < num_experts() ? staging_.totals(args_.scratch)[expert] : 0, 0};
    }
    int width = Warp::kLanes, num_shares = 1;
    JAX_EP_ROLLED
    for (; width / 2 >= routing_.num_local_experts; width /= 2) num_shares *= 2;
    const int expert = first + (Warp::lane() & (width - 1));
    const int column = group_.rank * routing_.num_local_experts + expert;
    const int num_ranks = expert < routing_.num_local_experts ? group_.size : 0;
    Totals totals{};
    JAX_EP_ROLLED
    for (int base = Warp::lane() * num_shares / Warp::kLanes; base < num_ranks;
         base += kInFlight * num_shares) {
      // Addresses first, and a load whether it counts or not, so that nothing keeps the loads
      // apart.
      const int32_t* counts[kInFlight];
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        counts[i] = staging_.totals(staging_of(lesser(base + i * num_shares, num_ranks - 1)));
      }
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int rank = base + i * num_shares;
        const int32_t count = counts[i][column];
        totals.all += rank < num_ranks ? count : 0;
        totals.before_home += rank < home ? count : 0;
      }
    }
    JAX_EP_ROLLED
    for (int step = width; step < Warp::kLanes; step *= 2) {
      totals.all += Warp::from_lane(totals.all, Warp::lane() ^ step);
      totals.before_home += Warp::from_lane(totals.before_home, Warp::lane() ^ step);
    }
    return Warp::lane() < width ? totals : Totals{};
  }

  // Sets table_[e] to the row of the first entry for local expert e in one segment of `home`.
  JAX_EP_WORKER void find_first_rows(int home, int segment, bool summarize) {
    const int64_t capacity = routing_.capacity;
    int64_t next_row = 0;
    int32_t num_dropped = 0;
    Warp::sync();  // Every lane has finished with the table.
    JAX_EP_ROLLED
    for (int base = 0; base < routing_.num_local_experts; base += Warp::kLanes) {
      const int expert = base + Warp::lane();
      const bool exists = expert < routing_.num_local_experts;
      const int column = group_.rank * routing_.num_local_experts + expert;
      const int32_t in_earlier_segments =
          exists ? staging_.counts(staging_of(home), segment)[column] : 0;
      const auto [total, before_home] = sum_over_ranks(base, home);
      const int64_t padded = round_up<uint32_t>(total, args_.alignment);
      const int64_t end = next_row + running_sum(padded), start = end - padded;
      next_row = Warp::from_lane(end, Warp::kLanes - 1);
      if (!exists) continue;
      table_[expert] = lesser(start + before_home + in_earlier_segments, capacity);
      const int64_t room = greater<int64_t>(capacity - start, 0);
      num_dropped += total - lesser(total, room);
      if (summarize) {
        routing_.group_sizes[expert] = lesser(padded, room);
        routing_.expert_counts[expert] = lesser(total, room);
        if (group_.size > 1)
          RankAtomic::add<uint64_t>(group_.state->stats.expert_tokens[column], total);
      }
    }
    if (summarize) {
      num_dropped = warp_sum(num_dropped);
      if (is_first_lane()) *args_.num_dropped = num_dropped;
      if (is_first_lane() && group_.size > 1)
        RankAtomic::raise_to<uint32_t>(group_.state->stats.num_experts, num_experts());
    }
    Warp::sync();
  }

  JAX_EP_WORKER void place(int home, Span span) {
    const PlacedEntry* entries = staging_.entries(staging_of(home));
    const int first_expert = group_.rank * routing_.num_local_experts;
    JAX_EP_ROLLED
    for (int base = span.begin + Warp::lane(); base < span.end; base += kInFlight * Warp::kLanes) {
      PlacedEntry loaded[kInFlight];
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (base + i * Warp::kLanes < span.end) loaded[i] = entries[base + i * Warp::kLanes];
      }
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (base + i * Warp::kLanes >= span.end) continue;
        const int expert = loaded[i].expert - first_expert;
        int32_t row = kUnrouted;
        if (0 <= expert && expert < routing_.num_local_experts) {
          const int64_t wanted = int64_t{table_[expert]} + loaded[i].position;
          row = wanted < routing_.capacity ? wanted : kDropped;
        }
        routing_.entry_rows_of(home)[base + i * Warp::kLanes] = row;
      }
    }
  }

  const Planning& args_;
  const Call& call_;
  const Group& group_;
  const RoutingTables& routing_;
  const PlanStaging staging_;
  Worker& worker_;
  PeerSync sync_;
  int32_t* table_;
  bool has_counts_ = false;
};

}  // namespace jax_ep
