// What a rank does once an operation has failed: tell its peers, find the cause, and report it.
//
// The peer that a worker happened to be waiting for need not be at fault: it may itself be stuck
// behind a dead rank. So every rank that gives up says so and raises its peers' alarms, which
// makes the living ones do the same. Whoever is still silent after a moment is missing. Each rank
// then says whom it blames. The network may deliver these in any order, so each has its own word.
#pragma once

#include "xla_ffi/protocol/group.h"

namespace jax_ep {

// The word is never 0. The process is -1 if no single one is at fault.
JAX_EP_SHARED uint64_t encode_blame(int blamed_process) { return 2 + blamed_process; }
JAX_EP_SHARED int decode_blame(uint64_t blame) { return static_cast<int>(blame) - 2; }

JAX_EP_WORKER uint64_t peek_hello(const Group& group, int peer, uint64_t stamp) {
  return SystemAtomic::peek(group.word(group.rank, group.flag_offset(peer, stamp, kHelloFlag)));
}

JAX_EP_WORKER bool is_mismatch(uint64_t seen, uint64_t expected) {
  return Stamp::epoch(seen) == Stamp::epoch(expected) && seen != expected;
}

// Runs on one lane, after all other workers of the launch have left.
class FailureReporter {
 public:
  JAX_EP_WORKER FailureReporter(const Call& call, const uint64_t* stamps)
      : call_(call), group_(call.group), stamps_(stamps), report_(*call.group.report) {}

  JAX_EP_WORKER void run(Failure failure) {
    RankState& state = *group_.state;
    const bool is_first = RankAtomic::swap_if(state.reported, 0u, 1u) == 0;
    const bool can_reach_peers = failure != Failure::kClosed;
    if (is_first) {
      describe_call();
      if (failure == Failure::kMissing) {
        for (int turn = 0; turn < group_.size; ++turn) {
          alert(near_ranks_first(turn), offsetof(Mailbox, has_given_up), 1);
        }
        failure = find_cause();
      } else {
        report_.blamed_process = group_.processes[group_.rank];
      }
      RankAtomic::poke(state.blame, encode_blame(report_.blamed_process));
      // Pairs with the host's acquire in `read_report`.
      SystemAtomic::release(report_.failure, static_cast<uint32_t>(failure));
    }
    // Later operations repeat the blame, which carries it into this rank's other groups.
    if (can_reach_peers) send_blame(RankAtomic::peek(state.blame));
  }

 private:
  static constexpr uint64_t kRollCallNs = 500'000'000;

  JAX_EP_WORKER void describe_call() {
    report_.operation = Stamp::operation(call_.signature);
    report_.rank = group_.rank;
    report_.num_ranks = group_.size;
    report_.num_tokens = call_.num_tokens;
    report_.top_k = call_.top_k;
    report_.row_bytes = call_.row_bytes;
    report_.timeout_ns = group_.timeout_ns;
    report_.peer = report_.blamed_process = -1;
    for (int rank = 0; rank < group_.size; ++rank) {
      report_.processes[rank] = group_.processes[rank];
      report_.original_ranks[rank] = group_.original(rank);
      report_.missing[rank] = false;
      report_.overdue[rank] = RankAtomic::peek(call_.counters->was_awaited[rank]) > 1;
    }
  }

  // A signal to a dead far rank can block, until the NIC gives up on it.
  JAX_EP_WORKER int near_ranks_first(int turn) const {
    const int num_near = group_.num_near();
    return turn < num_near ? group_.near(turn) : group_.far_in_turn(turn - num_near);
  }

  // To this rank too. It leaves without receipts, so its own alarm is all that keeps its next
  // operation from overwriting rows that a late peer or the network is still reading.
  JAX_EP_WORKER void alert(int rank, int64_t field, uint64_t value) const {
    group_.post(rank, Mailbox::offset(group_.processes[group_.rank]) + field, value);
    group_.post(rank, kAlarmOffset, 1);
  }

  // With 0, another block is still finding the cause, and will send it. Each process gets it once,
  // because messages to a dead one never leave their queue, and would fill it.
  JAX_EP_WORKER void send_blame(uint64_t blame) const {
    for (int turn = 0; blame != 0 && turn < group_.size; ++turn) {
      const int rank = near_ranks_first(turn);
      if (RankAtomic::swap_if(group_.peer_state(rank).has_our_blame, 0u, 1u) == 0) {
        alert(rank, offsetof(Mailbox, blame), blame);
      }
    }
  }

  JAX_EP_WORKER uint64_t blame_from(int peer) const {
    return peer == group_.rank ? 0 : SystemAtomic::acquire(group_.mailbox_of(peer).blame);
  }

  JAX_EP_WORKER bool has_given_up(int peer) const {
    return peer != group_.rank &&
           (blame_from(peer) != 0 || SystemAtomic::acquire(group_.mailbox_of(peer).has_given_up));
  }

  JAX_EP_WORKER bool is_missing(int peer) const {
    if (peer == group_.rank || has_given_up(peer)) return false;
    return RankAtomic::peek(call_.counters->was_awaited[peer]) != 0 ||
           peek_hello(group_, peer, stamps_[peer]) != stamps_[peer];
  }

  JAX_EP_WORKER bool find_mismatch() {
    for (int peer = 0; peer < group_.size; ++peer) {
      const uint64_t hello = peek_hello(group_, peer, stamps_[peer]);
      if (peer != group_.rank && is_mismatch(hello, stamps_[peer])) {
        report_.peer = peer;
        report_.peer_operation = Stamp::operation(hello);
        return true;
      }
    }
    return false;
  }

  JAX_EP_WORKER bool find_blame() {
    for (int peer = 0; peer < group_.size && report_.blamed_process < 0; ++peer) {
      if (const uint64_t blame = blame_from(peer)) report_.blamed_process = decode_blame(blame);
      if (has_given_up(peer)) report_.peer = peer;
    }
    return report_.blamed_process >= 0;
  }

  JAX_EP_WORKER bool find_missing() {
    for (int peer = group_.size - 1; peer >= 0; --peer) {
      report_.missing[peer] = is_missing(peer);
      if (report_.missing[peer]) report_.blamed_process = group_.processes[peer];
    }
    return report_.blamed_process >= 0;
  }

  JAX_EP_WORKER Failure find_cause() {
    // Peers that have blamed someone already are believed: ranks that are merely behind us
    // would otherwise look missing.
    const uint64_t roll_call_ns = lesser(kRollCallNs, group_.timeout_ns);
    const uint64_t start = now_ns();
    for (uint64_t elapsed = 0; elapsed < 2 * roll_call_ns; elapsed = ns_since(start)) {
      if (find_mismatch()) return Failure::kMismatch;
      if (find_blame()) return Failure::kPeerGaveUp;
      if (elapsed >= roll_call_ns && find_missing()) return Failure::kMissing;
      pause();
    }
    if (find_missing()) return Failure::kMissing;
    const int debtor = static_cast<int>(RankAtomic::peek(call_.counters->awaited_debtor)) - 1;
    if (debtor >= 0) {
      const int64_t offset = Mailbox::offset(debtor) + offsetof(Mailbox, has_given_up);
      if (!SystemAtomic::acquire(group_.word(group_.rank, offset))) report_.blamed_process = debtor;
    }
    return Failure::kPeerGaveUp;
  }

  const Call& call_;
  const Group& group_;
  const uint64_t* stamps_;
  Report& report_;
};

JAX_EP_COLD void report_failure(const Call& call, const uint64_t* stamps, Failure failure) {
  FailureReporter(call, stamps).run(failure);
}

}  // namespace jax_ep
