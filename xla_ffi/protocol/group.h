// One expert group as one of its ranks sees it, and the arguments that all operations share.
#pragma once

#include "xla_ffi/protocol/layout.h"
#include "xla_ffi/protocol/network.h"

namespace jax_ep {

// `index % size` for an index below twice the size, without the code of a division.
JAX_EP_SHARED int wrap(int index, int size) { return index < size ? index : index - size; }

// A group of one has no workspace. No group holds a pointer into a far rank's.
struct Group {
  int rank = 0;
  int size = 1;
  int num_processes = 1;
  int64_t num_workspace_bytes = 0;
  uint64_t timeout_ns = 0;
  RankState* state = nullptr;
  Report* report = nullptr;
  network::Port port = {};
  uint16_t processes[kMaxRanks] = {};
  char* workspaces[kMaxDomainRanks] = {};  // By `near_index`.
  Domains domains = {};
  // A group that has lost ranks numbers the others afresh. These are the original numbers, in
  // order.
  int num_lost = 0;
  uint8_t lost[kMaxRanks] = {};

  JAX_EP_SHARED int original_size() const { return size + num_lost; }
  JAX_EP_SHARED int original(int other) const {
    JAX_EP_ROLLED
    for (int i = 0; i < num_lost; ++i) other += lost[i] <= other;
    return other;
  }
  // The inverse, or kUnrouted for a lost rank. A negative number stays as it is.
  JAX_EP_SHARED int current(int other) const {
    JAX_EP_ROLLED
    for (int i = num_lost - 1; i >= 0; --i) {
      other = lost[i] == other ? kUnrouted : other - (lost[i] < other);
    }
    return other;
  }

  JAX_EP_SHARED bool spans_domains() const {
#ifdef __CUDA_ARCH__
    return network::kIsCompiled;  // Each kind of group has its own kernels.
#else
    return domains.count() > 1;
#endif
  }
  JAX_EP_SHARED int domain() const { return domains.of(rank); }
  JAX_EP_SHARED bool is_rank(int other) const { return 0 <= other && other < size; }
  // The peers in an order that starts after this rank, so that no link is everyone's first.
  JAX_EP_SHARED int peer_after(int distance) const { return wrap(rank + distance, size); }

  // Near ranks include this one. Neighbours do not.
  JAX_EP_SHARED bool is_near(int other) const {
    return !spans_domains() || domains.of(other) == domain();
  }
  JAX_EP_SHARED bool is_neighbour(int other) const {
    return is_rank(other) && other != rank && is_near(other);
  }
  JAX_EP_SHARED int num_near() const { return spans_domains() ? domains.size(domain()) : size; }
  JAX_EP_SHARED int near(int index) const {
    return spans_domains() ? domains.member(domain(), index) : index;
  }
  JAX_EP_SHARED int near_index(int other) const {
    return spans_domains() ? domains.member_index(other) : other;
  }
  JAX_EP_SHARED int near_after(int distance) const {
    return near(wrap(near_index(rank) + distance, num_near()));
  }

  JAX_EP_SHARED int num_far() const { return size - num_near(); }
  // Each rank starts with another one.
  JAX_EP_ROUTED int far_in_turn(int turn) const {
    return domains.outsider(domain(), (rank + turn) % num_far());
  }

  JAX_EP_SHARED int num_guests() const { return spans_domains() ? domains.num_guests(rank) : 0; }
  JAX_EP_SHARED int guest(int index) const { return domains.guest(rank, index); }
  JAX_EP_SHARED int num_gateways() const { return spans_domains() ? domains.count() - 1 : 0; }
  JAX_EP_ROUTED int gateway(int turn) const {
    return domains.gateway((domain() + 1 + turn) % domains.count(), rank);
  }

  // The near rank that stages for `home`: `home` itself, or its gateway here.
  JAX_EP_SHARED int staging_rank(int home) const {
    return is_near(home) ? home : domains.gateway(domain(), home);
  }
  JAX_EP_SHARED int guest_index(int home) const { return domains.guest_index(domain(), home); }
  JAX_EP_SHARED bool is_gateway_or_guest(int far) const {
    return staging_rank(far) == rank || domains.gateway(domains.of(far), rank) == far;
  }

  JAX_EP_SHARED PeerState& peer_state(int other) const { return state->peer(processes[other]); }

  // `owner` must be near.
  JAX_EP_SHARED char* staging(int owner) const {
    return workspaces[near_index(owner)] + staging_offset(num_processes);
  }
  JAX_EP_SHARED uint64_t& word(int owner, int64_t offset) const {
    return *reinterpret_cast<uint64_t*>(workspaces[near_index(owner)] + offset);
  }
  JAX_EP_SHARED int64_t flag_offset(int sender, uint64_t stamp, int index) const {
    return Mailbox::flag_offset(processes[sender], stamp, index);
  }
  JAX_EP_SHARED Mailbox& mailbox_of(int sender) const {
    return reinterpret_cast<Mailbox&>(word(rank, Mailbox::offset(processes[sender])));
  }
  JAX_EP_SHARED uint64_t& alarm() const { return word(rank, kAlarmOffset); }

  // Sets a word in any rank's workspace. For one lane, whose earlier accesses it publishes to a
  // near rank. To a far rank it publishes nothing.
  JAX_EP_ROUTED_WORKER void post(int owner, int64_t offset, uint64_t value) const {
    if constexpr (network::kIsCompiled) {
      if (!is_near(owner)) {
        RankAtomic::add(state->stats.traffic.num_messages, uint64_t{1});
        return network::signal(port, processes[owner], offset, value);
      }
    }
    SystemAtomic::release(word(owner, offset), value);
  }
};

// One launch on one rank.
struct Call {
  Group group;
  StagingLayout layout;
  Counters* counters;
  uint64_t launch_id;  // Differs between launches that are live together. Below kContested.
  uint32_t signature;
  int num_tokens, top_k;
  int64_t row_bytes;   // In the staging area.
  bool pushes_tables;  // Expert ids or combine's weights go as tagged words, and are not staged.
};

// Whether the plan was made before the group's latest loss. If so, it is on every rank, and on some
// it may have failed.
JAX_EP_WORKER bool is_outdated(const Group& group, const RoutingTables& routing) {
  if (!routing.is_planned) return false;
  bool has_unmarked = false;
  JAX_EP_ROLLED
  for (int i = 0; i < group.num_lost && routing.num_entries() > 0; ++i) {
    has_unmarked |= routing.entry_rows_of(group.lost[i])[0] != kLost;
  }
  return has_unmarked;
}

// Where this domain finds `home`'s tables and box.
JAX_EP_ROUTED char* area_of(const Call& call, int home) {
  const Group& group = call.group;
  if (group.is_near(home)) return group.staging(home);
  return group.staging(group.staging_rank(home)) + call.layout.guest_area(group.guest_index(home));
}

}  // namespace jax_ep
