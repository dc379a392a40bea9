// A worker's part in one operation: drawing work in order, signalling and waiting for peers, and
// leaving. All lanes call every method together.
#pragma once

#include "xla_ffi/protocol/flags.h"

namespace jax_ep {

// Whether this launch holds the rank's lock. One word decides, so all of its blocks get the same
// answer. Pairs with `Worker::unlock`, so that the epochs and counters are current.
JAX_EP_WORKER bool claim(RankState& state, uint64_t launch_id) {
  const uint64_t running = RankAtomic::swap_if(state.running, uint64_t{0}, launch_id);
  if (running == 0 || running == launch_id) return true;
  const uint64_t contested = RankAtomic::set_bits(state.running, RankState::kContested);
  return (contested & ~RankState::kContested) == launch_id;
}

// Claims the workspace for this launch, and fills `stamps` with what it exchanges with each rank,
// itself included. Epochs count from 1, so no stamp is 0. One worker of each block calls this, and
// passes the result on to the others.
JAX_EP_WORKER Failure enter(const Call& call, uint64_t* stamps) {
  const Group& group = call.group;
  if (group.size == 1) return Failure::kNone;
  RankState& state = *group.state;
  const bool is_admitted = Warp::vote(is_first_lane() && claim(state, call.launch_id)) != 0;
  Warp::sync();
  const bool is_closed = RankAtomic::peek(state.is_closed) != 0;
  const bool is_alarmed = !is_closed && SystemAtomic::peek(group.alarm()) != 0;
  const bool is_owed = RankAtomic::peek(state.owed.count) != 0;
  JAX_EP_ROLLED
  for (int peer = Warp::lane(); peer < group.size; peer += Warp::kLanes) {
    stamps[peer] = Stamp::make(RankAtomic::peek(group.peer_state(peer).epoch) + 1, call.signature);
  }
  if (is_closed) return Failure::kClosed;
  if (!is_admitted) return Failure::kOverlap;
  const bool fails = is_alarmed || (is_owed && !await_owed_receipts(call));
  if (Warp::vote(fails) == 0) return Failure::kNone;
  if (is_first_lane()) record_failure(call, Failure::kMissing);
  return Failure::kMissing;
}

// Items are numbered across an operation's phases and handed out in that order. An item waits only
// for items that come before it, so one running worker per rank is enough to finish.
class Worker {
 public:
  static constexpr int kNobody = -1;

  // `entry` and `stamps` are from `enter`, which this worker called itself if it `leads_block`.
  // `num_workers` counts the whole launch.
  JAX_EP_WORKER Worker(const Call& call, Failure entry, const uint64_t* stamps, bool leads_block,
                       int num_workers)
      : call_(call),
        stamps_(stamps),
        num_workers_(num_workers),
        entry_(entry),
        leads_block_(leads_block),
        ok_(entry == Failure::kNone) {
    if (ok_) draw_ticket();
  }

  JAX_EP_WORKER const Call& call() const { return call_; }
  JAX_EP_WORKER int num_workers() const { return num_workers_; }
  JAX_EP_WORKER uint64_t stamp(int peer) const { return stamps_[peer]; }

  // Runs `item(index)` for this worker's share of a phase, and returns how many it completed.
  template <class Item>
  JAX_EP_WORKER int share(int num_items, Item item) {
    int num_done = 0;
    while (ok_ && ticket_ - first_ticket_ < static_cast<uint32_t>(num_items)) {
      scheduling_point();
      item(static_cast<int>(ticket_ - first_ticket_));
      if (!ok_) break;
      ++num_done;
      draw_ticket();
    }
    first_ticket_ += num_items;
    return num_done;
  }

  // Adds this worker's items to the count for `phase`. True for the worker that completes it, which
  // then sees, and can release to peers, everything that the phase's items did.
  JAX_EP_WORKER bool completes(Phase phase, int num_done, int num_items) {
    if (!ok_ || num_done == 0) return false;
    return count_in(count_of(phase), num_done) == num_items;
  }

  // Waits until an earlier phase is complete. Its items may be waiting for a late peer, so the
  // bound must outlast the timeout, and no poll takes less than 16 ns.
  [[nodiscard]] JAX_EP_WORKER bool await_phase(Phase phase, int num_items) {
    bool is_complete = true;
    const auto is_over = [&] {
      // Pairs with the releases in `count_in`.
      is_complete = RankAtomic::acquire(count_of(phase)) == uint32_t(num_items);
      if (!is_complete) pause();
      return is_complete || RankAtomic::peek(call_.counters->failure) != 0;
    };
    if (is_first_lane()) wait_within_rank(is_over, kMostPolls + call_.group.timeout_ns / 16);
    return agree(is_complete);
  }

  // Raises a flag at `rank_of(i)` for each i below `count`, unless that is kNobody. To near ranks
  // it publishes all that this worker has read and written so far. Pairs with `await_each`.
  template <class RankOf>
  JAX_EP_WORKER void signal_each(int count, RankOf rank_of, int flag) const {
    const Group& group = call_.group;
    Warp::sync();
    JAX_EP_ROLLED
    for (int i = Warp::lane(); i < count; i += Warp::kLanes) {
      const int peer = rank_of(i);
      if (peer == kNobody) continue;
      scheduling_point();
      group.post(peer, group.flag_offset(group.rank, stamps_[peer], flag), stamps_[peer]);
    }
    Warp::sync();  // No lane starts to wait while another has yet to send.
  }

  JAX_EP_WORKER void signal(int peer, int flag) const {
    signal_each(1, [&](int) { return peer; }, flag);
  }

  JAX_EP_WORKER void signal_near(int flag, bool and_self) const {
    signal_each(call_.group.num_near(), [&](int i) { return near(i, and_self); }, flag);
  }

  // Copies part of our staging area to offset `to` in a far rank's, and then raises a flag there.
  // It needs that rank's hello, and the source must stay as it is until its domain's receipt.
  JAX_EP_WORKER void put(int peer, int64_t to, const char* from, int64_t num_bytes,
                         int flag) const {
    if (num_bytes == 0) return signal(peer, flag);
    put_with_flag(call_.group, peer, to, from, num_bytes, flag, stamps_[peer]);
  }

  // Waits for `num_flags` consecutive flags from `rank_of(i)`, for each i below `count`. After a
  // false return the item must touch nothing that they guard.
  template <class RankOf>
  [[nodiscard]] JAX_EP_WORKER bool await_each(int count, RankOf rank_of, int flag,
                                              int num_flags = 1) {
    bool arrived = true;
    JAX_EP_ROLLED
    for (int i = Warp::lane(); i < count * num_flags; i += Warp::kLanes) {
      const int peer = rank_of(i / num_flags);
      if (peer != kNobody)
        arrived &= receive_flag(call_, peer, flag + i % num_flags, stamps_[peer]);
    }
    return agree(arrived);
  }

  [[nodiscard]] JAX_EP_WORKER bool await(int peer, int flag, int num_flags = 1) {
    return await_each(1, [&](int) { return peer; }, flag, num_flags);
  }

  [[nodiscard]] JAX_EP_WORKER bool await_near(int flag, bool and_self, int num_flags = 1) {
    const auto rank_of = [&](int i) { return near(i, and_self); };
    return await_each(call_.group.num_near(), rank_of, flag, num_flags);
  }

  // Ends a wait in which each lane has had a share.
  [[nodiscard]] JAX_EP_WORKER bool agree(bool arrived) {
    Warp::sync();  // Extends each lane's acquire to the others.
    ok_ = Warp::vote(!arrived) == 0;
    scheduling_point();
    return ok_;
  }

  // The last worker to leave closes the operation. If that failed, or its result `is_void`, it
  // calls `poison`, at a point where no other worker can still write the result.
  template <class Poison>
  JAX_EP_WORKER void leave(Poison poison, bool is_void = false) {
    const bool has_peers = call_.group.size > 1;
    if (!has_peers && !is_void) return;
    Failure failure = entry_;
    // A refused block may not touch the counters, so each reports and poisons for itself.
    const bool is_refused = failure == Failure::kClosed || failure == Failure::kOverlap;
    if (is_refused ? !leads_block_ : count_in(call_.counters->num_workers_gone, 1) != num_workers_)
      return;
    if (!is_refused) failure = static_cast<Failure>(RankAtomic::peek(call_.counters->failure));
    if (failure != Failure::kNone || is_void) {
      if (failure != Failure::kNone && is_first_lane()) report_failure(call_, stamps_, failure);
      Warp::sync();
      poison();
    }
    if (has_peers && !is_refused) unlock();
  }

 private:
  JAX_EP_WORKER void unlock() const {
    const Group& group = call_.group;
    JAX_EP_ROLLED
    for (int peer = Warp::lane(); peer < group.size; peer += Warp::kLanes) {
      const uint64_t epoch = Stamp::epoch(stamps_[peer]);
      RankAtomic::poke(group.peer_state(peer).epoch, epoch);
      // One word each time, so that no tag outlasts a few thousand operations. The peer writes this
      // copy again only after our next hello.
      const int wiped = kFirstChunkFlag + static_cast<uint32_t>(epoch / 2) % kMaxChunkWords;
      uint64_t& word = group.word(group.rank, group.flag_offset(peer, stamps_[peer], wiped));
      SystemAtomic::poke(word, uint64_t{0});
    }
    note_owed_receipts();
    Warp::sync();  // The release covers every lane's stores.
    if (!is_first_lane()) return;
    Counters& counters = *call_.counters;  // A failure stays in them.
    RankAtomic::poke(counters.next_ticket, 0u);
    RankAtomic::poke(counters.num_workers_gone, 0u);
    RankAtomic::poke(counters.num_invalid, 0u);
    for (uint32_t& count : counters.num_items_done) RankAtomic::poke(count, 0u);
    RankAtomic::release_bits(group.state->running, call_.launch_id);
  }

  // Those that `PeerSync::send_receipts` sends to this rank from other domains.
  JAX_EP_WORKER void note_owed_receipts() const {
    const Group& group = call_.group;
    OwedReceipts& owed = group.state->owed;
    const int num_gateways = group.num_gateways(), count = num_gateways + group.num_guests();
    JAX_EP_ROLLED
    for (int i = Warp::lane(); i < count; i += Warp::kLanes) {
      const int debtor = i < num_gateways ? group.gateway(i) : group.guest(i - num_gateways);
      owed.debtors[i] = group.processes[debtor];
    }
    if (!is_first_lane()) return;
    owed.signature = call_.signature;
    RankAtomic::poke<uint32_t>(owed.count, count);
  }

  JAX_EP_WORKER uint32_t& count_of(Phase phase) const {
    return call_.counters->num_items_done[static_cast<int>(phase)];
  }

  JAX_EP_WORKER int near(int index, bool and_self) const {
    const int rank = call_.group.near(index);
    return and_self || rank != call_.group.rank ? rank : kNobody;
  }

  JAX_EP_WORKER void draw_ticket() {
    ticket_ =
        Warp::from_lane(is_first_lane() ? RankAtomic::add(call_.counters->next_ticket, 1u) : 0u, 0);
  }

  // Returns the new count. The release covers every lane's accesses through the first sync, and the
  // acquire reaches every lane through the second.
  JAX_EP_WORKER int count_in(uint32_t& counter, uint32_t amount) const {
    Warp::sync();
    const uint32_t before = is_first_lane() ? RankAtomic::add_acq_rel(counter, amount) : 0;
    Warp::sync();
    return Warp::from_lane(before, 0) + amount;
  }

  const Call& call_;
  const uint64_t* stamps_;
  const int num_workers_;
  const Failure entry_;
  const bool leads_block_;
  uint32_t ticket_ = 0, first_ticket_ = 0;
  bool ok_;
};

}  // namespace jax_ep
