// Sending and receiving one flag. worker.h spreads these over a worker's lanes.
#pragma once

#include "xla_ffi/protocol/failure.h"

namespace jax_ep {

JAX_EP_WORKER void record_failure(const Call& call, Failure failure) {
  RankAtomic::swap_if(call.counters->failure, 0u, static_cast<uint32_t>(failure));
}

JAX_EP_WORKER bool must_give_up(const Call& call, uint64_t waited_ns) {
  return RankAtomic::peek(call.counters->failure) != 0 ||
         SystemAtomic::peek(call.group.alarm()) != 0 || waited_ns > call.group.timeout_ns;
}

JAX_EP_WORKER bool is_overdue(const Group& group, uint64_t waited_ns) {
  return waited_ns > group.timeout_ns / 2;
}

// Waits until a peer has set a word to `wanted`, ignoring its lowest bits. Returns false if the
// operation is to be abandoned.
JAX_EP_COLD bool poll_word(const Call& call, uint64_t& word, int num_ignored_bits, uint64_t wanted,
                           int peer, uint64_t stamp) {
  const Group& group = call.group;
  const uint64_t start = now_ns();
  for (uint32_t polls = 1; SystemAtomic::peek(word) >> num_ignored_bits != wanted; ++polls) {
    pause();
    // With fewer lanes, each has more waits to abandon before its peers' roll call ends.
    if (polls % Warp::kLanes != 0) continue;
    const uint64_t hello = peek_hello(group, peer, stamp), waited_ns = ns_since(start);
    if (peer != group.rank) {
      group.peer_state(peer).waiting.extend(start, start + waited_ns);
      if (hello != stamp) group.peer_state(peer).lateness.extend(start, start + waited_ns);
    }
    if (must_give_up(call, waited_ns) || is_mismatch(hello, stamp)) {
      RankAtomic::raise_to(call.counters->was_awaited[peer], 1u + is_overdue(group, waited_ns));
      record_failure(call, Failure::kMissing);  // FailureReporter refines this.
      return false;
    }
  }
  return true;
}

// For all lanes together. Each returns whether its share has arrived. After that, the network has
// read all that the previous operation put, so the staging area may be written.
JAX_EP_COLD bool await_owed_receipts(const Call& call) {
  const Group& group = call.group;
  const OwedReceipts& owed = group.state->owed;
  const uint64_t start = now_ns();
  for (uint32_t i = Warp::lane(); i < owed.count; i += Warp::kLanes) {
    const int debtor = owed.debtors[i];
    const uint64_t epoch = RankAtomic::peek(group.state->peer(debtor).epoch);
    const uint64_t stamp = Stamp::make(epoch, owed.signature);
    uint64_t& flag = group.word(group.rank, Mailbox::flag_offset(debtor, stamp, kReceiptFlag));
    while (SystemAtomic::acquire(flag) != stamp) {
      pause();
      if (!must_give_up(call, ns_since(start))) continue;
      RankAtomic::poke<uint32_t>(call.counters->awaited_debtor, 1 + debtor);
      JAX_EP_ROLLED
      for (int rank = 0; rank < group.size && is_overdue(group, ns_since(start)); ++rank) {
        if (group.processes[rank] != debtor) continue;
        RankAtomic::raise_to(call.counters->was_awaited[rank], 2u);
      }
      return false;
    }
  }
  return true;
}

// For one lane. Acquires what the flag guards.
JAX_EP_ROUTED_WORKER bool receive_flag(const Call& call, int peer, int flag, uint64_t stamp) {
  const Group& group = call.group;
  uint64_t& word = group.word(group.rank, group.flag_offset(peer, stamp, flag));
  JAX_EP_ROLLED
  while (SystemAtomic::acquire(word) != stamp) {
    if (!poll_word(call, word, 0, stamp, peer, stamp)) return false;
  }
  if constexpr (network::kIsCompiled) {
    const bool comes_with_data = flag != kHelloFlag && flag != kReceiptFlag;
    if (comes_with_data && !group.is_near(peer)) network::accept(&word, stamp);
  }
  return true;
}

// For all lanes together. See `Worker::put`.
JAX_EP_ROUTED_WORKER void put_with_flag(const Group& group, int peer, int64_t to, const char* from,
                                        int64_t num_bytes, int flag, uint64_t stamp) {
  if constexpr (network::kIsCompiled) {
    if (is_first_lane()) {
      Traffic& traffic = group.state->stats.traffic;
      RankAtomic::add(traffic.num_messages, uint64_t{1});
      RankAtomic::add<uint64_t>(
          flag < kFirstChunkFlag ? traffic.num_table_bytes : traffic.num_row_bytes, num_bytes);
    }
    scheduling_point();
    network::put(group.port, group.processes[peer], staging_offset(group.num_processes) + to, from,
                 num_bytes, group.flag_offset(group.rank, stamp, flag), stamp);
  }
}

}  // namespace jax_ep
