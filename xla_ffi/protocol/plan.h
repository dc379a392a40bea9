// Plan: gives every entry its row, without sorting.
//
//   row = rows of earlier experts + this expert's entries from earlier ranks
//         + those from earlier segments of this rank + those earlier in this segment
//
// Ranks share only their expert ids. Each reads them once, and counts those of its own experts.
#pragma once

#include "xla_ffi/protocol/peer_sync.h"
#include "xla_ffi/protocol/plan_counts.h"
#include "xla_ffi/protocol/tables.h"
#include "xla_ffi/protocol/tagged_words.h"

namespace jax_ep {

// What planning takes and gives, besides the tables.
struct Planning {
  const int32_t* expert_ids;
  int alignment;
  int32_t* num_dropped;
  int32_t* num_invalid;
  PlanCounts counts = {};
};

struct PlanArgs {
  Call call;
  RoutingTables routing;  // Output.
  Planning planning;
};

class Planner {
 public:
  // `Args` has the members of PlanArgs. `table` is this worker's own, with room for a value for
  // each local expert.
  template <class Args>
  JAX_EP_WORKER Planner(const Args& args, Worker& worker, int32_t* table)
      : args_(args.planning),
        counts_(args_.counts),
        call_(args.call),
        group_(args.call.group),
        routing_(args.routing),
        worker_(worker),
        sync_(worker),
        words_(worker, /*first_entry=*/0),
        table_(table) {}

  JAX_EP_WORKER void run() {
    sync_.greet_unless_staging();
    share_ids();
    sync_.forward_tables([&] { return await_own_ids(); });
    const int num_done = count_all();
    if (!call_.pushes_tables) sync_.send_receipts(num_done, counts_.num_rows());
    scan_all();
    worker_.share(counts_.num_rows(), [&](int row) {
      if (!await_counts()) return;
      const int home = row / counts_.num_segments, segment = row % counts_.num_segments;
      find_first_rows(home, segment, /*summarize=*/row == 0);
      place(home, counts_.segment(segment));
    });
    // With pushed ids no rank uses another's staging area, but only a hello shows a mismatch.
    worker_.share(group_.size > 1, [&](int) {
      (void)(call_.pushes_tables ? sync_.await_tables() : sync_.await_receipts());
    });
    worker_.leave([&] { poison(); });
  }

  // The steps follow, for low_latency.h to arrange in its own way.

  JAX_EP_WORKER void share_ids() {
    const int num_done = worker_.share(num_id_parts(), [&](int index) {
      const Span part = Span{0, routing_.num_entries()}.part(index, num_id_parts());
      if (call_.pushes_tables) return words_.send(args_.expert_ids, part);
      copy_table(staged_ids(group_.rank) + part.begin, args_.expert_ids + part.begin, part.size());
    });
    if (!call_.pushes_tables) sync_.publish(Phase::kStageIds, num_done, num_id_parts());
  }

  [[nodiscard]] JAX_EP_WORKER bool await_own_ids() {
    return worker_.await_phase(Phase::kStageIds, num_id_parts());
  }

  // Returns this worker's share of the items, which are the only ones to read the peers' ids.
  JAX_EP_WORKER int count_all() {
    const int num_done = worker_.share(counts_.num_rows(), [&](int item) {
      count(group_.peer_after(item % group_.size), item / group_.size);
    });
    worker_.completes(Phase::kCount, num_done, counts_.num_rows());
    worker_.share(group_.num_lost * counts_.num_segments, [&](int item) {
      const Span span = counts_.segment(item % counts_.num_segments);
      int32_t* rows = routing_.entry_rows_of(group_.lost[item / counts_.num_segments]);
      JAX_EP_ROLLED
      for (int i = span.begin + Warp::lane(); i < span.end; i += Warp::kLanes) rows[i] = kLost;
    });
    return num_done;
  }

  JAX_EP_WORKER void scan_all() {
    const int num_done = worker_.share(counts_.num_scans(), [&](int item) {
      if (worker_.await_phase(Phase::kCount, counts_.num_rows())) counts_.scan(item);
    });
    worker_.completes(Phase::kScan, num_done, counts_.num_scans());
  }

  // Waits only the first time.
  [[nodiscard]] JAX_EP_WORKER bool await_counts() {
    const bool is_scanned = counts_.is_scanned;
    return has_counts_ = has_counts_ ||
                         worker_.await_phase(is_scanned ? Phase::kScan : Phase::kCount,
                                             is_scanned ? counts_.num_scans() : counts_.num_rows());
  }

  JAX_EP_WORKER int owner_of(int entry) const { return owner_of_id(args_.expert_ids[entry]); }
  JAX_EP_WORKER bool is_served_nearby(int entry) const {
    const int owner = owner_of(entry);
    return owner != kUnrouted && group_.is_near(owner);
  }

  // Writes `group_sizes`, `expert_counts`, `num_dropped` and `num_invalid`.
  JAX_EP_WORKER void summarize() { find_first_rows(0, 0, /*summarize=*/true); }

  // Writes the rows of any span of `home`'s entries. Each entry may be placed only once.
  JAX_EP_WORKER void place_span(int home, Span entries) {
    while (entries.size() > 0) {
      const int segment = counts_.segment_of(entries.begin);
      const int end = lesser(entries.end, counts_.segment(segment).end);
      find_first_rows(home, segment, /*summarize=*/false);
      place(home, {entries.begin, end});
      entries.begin = end;
    }
  }

  // An empty plan, so that whatever consumes it stays in bounds, with counters of -1.
  JAX_EP_WORKER void poison() const {
    const int64_t table_bytes = routing_.num_entries() * sizeof(int32_t);
    fill_bytes(routing_.owners, table_bytes, kPoisonByte);
    fill_bytes(routing_.entry_rows, group_.original_size() * table_bytes, kPoisonByte);
    fill_bytes(routing_.group_sizes, routing_.num_local_experts * sizeof(int32_t), 0);
    fill_bytes(routing_.expert_counts, routing_.num_local_experts * sizeof(int32_t), 0);
    fill_bytes(args_.num_dropped, sizeof(int32_t), kPoisonByte);
    fill_bytes(args_.num_invalid, sizeof(int32_t), kPoisonByte);
  }

 private:
  static constexpr int kInFlight = TaggedWords::kInFlight;  // Latency is all that a plan costs.

  JAX_EP_WORKER int num_experts() const {
    return group_.original_size() * routing_.num_local_experts;
  }
  JAX_EP_WORKER int first_expert() const {
    return group_.original(group_.rank) * routing_.num_local_experts;
  }
  JAX_EP_WORKER int owner_of_id(int32_t id) const {
    const bool is_expert = 0 <= id && id < num_experts();
    return is_expert ? group_.current(id / routing_.num_local_experts) : kUnrouted;
  }
  JAX_EP_WORKER int num_id_parts() const {
    return group_.size == 1 ? 0 : num_table_parts(routing_.num_entries());
  }
  JAX_EP_WORKER int32_t* staged_ids(int home) const {
    return reinterpret_cast<int32_t*>(area_of(call_, home));
  }
  JAX_EP_WORKER int32_t* rows_of(int home) const {
    return routing_.entry_rows_of(group_.original(home));
  }

  // As `TaggedWords::receive`.
  [[nodiscard]] JAX_EP_WORKER bool load_ids(int home, Span entries, int32_t (&ids)[kInFlight]) {
    const bool is_own = home == group_.rank;
    if (!is_own && call_.pushes_tables) return words_.receive(home, entries, ids);
    if (!is_own && !sync_.await_tables()) return false;
    const int32_t* source = is_own ? args_.expert_ids : staged_ids(home);
    JAX_EP_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int entry = entries.begin + i * Warp::kLanes + Warp::lane();
      if (entry < entries.end) ids[i] = source[entry];
    }
    return true;
  }

  // Until it is placed, each of our entries has its position and its expert instead of a row.
  JAX_EP_WORKER void count(int home, int segment) {
    const Span span = counts_.segment(segment);
    const uint32_t num_columns = routing_.num_local_experts, first = first_expert();
    int32_t* rows = rows_of(home);
    Warp::sync();
    JAX_EP_ROLLED
    for (uint32_t i = Warp::lane(); i < num_columns; i += Warp::kLanes) table_[i] = 0;
    JAX_EP_ROLLED
    for (int base = span.begin; base < span.end; base += kInFlight * Warp::kLanes) {
      int32_t ids[kInFlight] = {};
      if (!load_ids(home, {base, span.end}, ids)) return;
      // Rolled, because this is long. Passing the ids down keeps them in registers.
      JAX_EP_ROLLED
      for (int i = 0; i < kInFlight && base + i * Warp::kLanes < span.end; ++i) {
        const int entry = base + i * Warp::kLanes + Warp::lane();
        const int32_t id = entry < span.end ? ids[0] : kUnrouted;
        const int expert = id - first < num_columns ? static_cast<int>(id - first) : kUnrouted;
        const int position = tally(expert);
        if (entry < span.end) {
          rows[entry] = expert == kUnrouted ? kUnrouted : position * kMaxExperts + expert;
          if (home == group_.rank) record_owner(entry, id);
        }
        JAX_EP_UNROLL
        for (int j = 1; j < kInFlight; ++j) ids[j - 1] = ids[j];
      }
    }
    Warp::sync();
    JAX_EP_ROLLED
    for (uint32_t i = Warp::lane(); i < num_columns; i += Warp::kLanes) {
      counts_.of(home, segment)[i] = table_[i];
    }
  }

  JAX_EP_WORKER void record_owner(int entry, int32_t id) const {
    const int owner = owner_of_id(id);
    routing_.owners[entry] = owner == kUnrouted ? kUnrouted : group_.original(owner);
    if (owner == kUnrouted && id != kUnrouted) RankAtomic::add(call_.counters->num_invalid, 1u);
  }

  // Counts each lane's expert, and returns how often it came up before, earlier lanes included.
  JAX_EP_WORKER int tally(int expert) {
    if (Warp::vote(expert != kUnrouted) == 0) return 0;  // As is usual in a large group.
    const uint32_t alike = Warp::lanes_holding(expert);
    Warp::sync();
    const int before = expert == kUnrouted ? 0 : table_[expert];
    Warp::sync();
    if (expert != kUnrouted && lanes_before(alike) == 0)
      table_[expert] = before + count_bits(alike);
    return before + lanes_before(alike);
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
      const auto [total, earlier] = counts_.sum(base, home, segment);
      const int64_t padded = round_up<uint32_t>(total, args_.alignment);
      const int64_t end = next_row + running_sum(padded), start = end - padded;
      next_row = Warp::from_lane(end, Warp::kLanes - 1);
      if (expert >= routing_.num_local_experts) continue;
      table_[expert] = lesser(start + earlier, capacity);
      if (!summarize) continue;
      const int64_t room = greater<int64_t>(capacity - start, 0);
      num_dropped += total - lesser(total, room);
      routing_.group_sizes[expert] = lesser(padded, room);
      routing_.expert_counts[expert] = lesser(total, room);
      if (group_.size > 1) {
        RankAtomic::add<uint64_t>(group_.state->stats.expert_tokens[first_expert() + expert],
                                  total);
      }
    }
    if (summarize) num_dropped = warp_sum(num_dropped);
    if (summarize && is_first_lane()) {
      *args_.num_dropped = num_dropped;
      *args_.num_invalid = RankAtomic::peek(call_.counters->num_invalid);
      if (group_.size > 1)
        RankAtomic::raise_to<uint32_t>(group_.state->stats.num_experts, num_experts());
    }
    Warp::sync();
  }

  JAX_EP_WORKER void place(int home, Span span) {
    int32_t* rows = rows_of(home);
    JAX_EP_ROLLED
    for (int base = span.begin + Warp::lane(); base < span.end; base += kInFlight * Warp::kLanes) {
      int32_t loaded[kInFlight];
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        loaded[i] = base + i * Warp::kLanes < span.end ? rows[base + i * Warp::kLanes] : kUnrouted;
      }
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        if (loaded[i] == kUnrouted) continue;
        const uint32_t counted = loaded[i];
        const uint32_t wanted = table_[counted % kMaxExperts] + counted / kMaxExperts;
        const bool fits = wanted < static_cast<uint32_t>(routing_.capacity);
        rows[base + i * Warp::kLanes] = fits ? static_cast<int>(wanted) : kDropped;
      }
    }
  }

  const Planning& args_;
  const PlanCounts& counts_;
  const Call& call_;
  const Group& group_;
  const RoutingTables& routing_;
  Worker& worker_;
  PeerSync sync_;
  const TaggedWords words_;
  int32_t* table_;
  bool has_counts_ = false;
};

}  // namespace jax_ep
