// What lies where: the workspace that peers share, each rank's private state, and a plan's tables.
// docs/protocol.md explains how they are used.
#pragma once

#include <cstddef>
#include <cstdint>

#include "xla_ffi/protocol/domains.h"
#include "xla_ffi/protocol/stats.h"

namespace jax_ep {

inline constexpr int kMaxProcesses = 1 << 16;
inline constexpr int kMaxTopK = 128;
inline constexpr int kMaxEntries = 1 << 30;  // Leaves headroom in int for strided loops.
inline constexpr int64_t kMaxRowBytes = 16 << 20;
inline constexpr int kMaxArrays = 8;         // In one dispatch.
inline constexpr int kMaxChunkFlags = 2048;  // Per launch; longer inputs take several.
inline constexpr int kMaxChunkWords = 2304;  // Those flags and any tagged words, together.
inline constexpr int64_t kStagingAlignment = 1024;

enum class Operation : uint32_t { kPlan, kDispatch, kCombine, kCombineGrad, kLowLatencyDispatch };

// A flag holds a stamp: from the top, the number of operations that the two ranks have shared (40
// bits), the operation (3 bits) and a hash of its shapes and settings (21 bits).
struct Stamp {
  static constexpr int kHashBits = 21;
  static constexpr int kSignatureBits = 24;

  static JAX_EP_SHARED uint32_t signature(Operation operation, uint64_t hash) {
    return static_cast<uint32_t>(operation) << kHashBits | hash >> (64 - kHashBits);
  }
  static JAX_EP_SHARED uint64_t make(uint64_t epoch, uint32_t signature) {
    return epoch << kSignatureBits | signature;
  }
  static JAX_EP_SHARED uint64_t epoch(uint64_t stamp) { return stamp >> kSignatureBits; }
  static JAX_EP_SHARED Operation operation(uint64_t stamp) {
    return static_cast<Operation>(stamp >> kHashBits & 7);
  }
};

// "I have begun this operation." Within one domain, also: "Any tables that I stage are there."
inline constexpr int kHelloFlag = 0;
// "I have finished with your staging area." To a far rank: "All that you put to my domain has
// landed."
inline constexpr int kReceiptFlag = 1;
// Only across domains. To a guest: "Here are this domain's dot products."
inline constexpr int kDotsFlag = 2;
// To a gateway, one for each slice: "Here are my tables." To a near rank: "All have begun, and my
// tables and those of my guests are in place."
inline constexpr int kTablesFlag = 3, kMaxTableSlices = 8;
// From here on: "These rows of this chunk are in place."
inline constexpr int kFirstChunkFlag = kTablesFlag + kMaxTableSlices;

enum class Failure : uint32_t {
  kNone,
  kMissing,     // Peers did not answer within the timeout.
  kMismatch,    // A peer ran another operation, or the same with other shapes or settings.
  kPeerGaveUp,  // A peer abandoned the operation first.
  kOverlap,     // Two operations ran on this rank at once.
  kClosed,      // The workspace had been shut down.
};

// A workspace is a header, a Mailbox for every process, and the staging area. The header holds the
// alarm, which anyone sets for good once an operation has failed.
inline constexpr int64_t kAlarmOffset = 0, kHeaderSize = 128;

// What one process may write into another's workspace. No flag needs clearing.
struct Mailbox {
  static constexpr int kNumFlags = kFirstChunkFlag + kMaxChunkWords;

  uint64_t has_given_up, blame;     // See failure.h.
  uint64_t by_mapping, by_network;  // See handshake.h.
  uint64_t flags[2][kNumFlags];     // By epoch parity.

  static JAX_EP_SHARED constexpr int64_t offset(int sender) {
    return kHeaderSize + sender * int64_t{sizeof(Mailbox)};
  }
  static JAX_EP_SHARED int64_t flag_offset(int sender, uint64_t stamp, int index) {
    const int parity = Stamp::epoch(stamp) & 1;
    return offset(sender) + offsetof(Mailbox, flags) +
           (parity * kNumFlags + index) * sizeof(uint64_t);
  }
};

JAX_EP_SHARED constexpr int64_t staging_offset(int num_processes) {
  return round_up(Mailbox::offset(num_processes), kStagingAlignment);
}

// Byte offsets in the staging area during one launch, the same on all ranks. It starts with the
// rank's own area. Across domains there follow an area for each guest, the landings, and the dot
// products that come back. staging.h says what these hold.
struct StagingLayout {
  // Within an area, which starts with the expert ids if the operation plans.
  int64_t manifest, weights, dots, box;
  int64_t num_forwarded_bytes;  // The start of an area, which gateways get.
  int64_t slice_bytes;          // It travels in slices, by different workers and so different QPs.
  int num_slices;
  int64_t guests, num_guest_bytes, landings, returned_dots, num_dots_bytes;
  int64_t num_bytes;
  int box_rows_per_token, parcel_rows_per_token;
  bool has_slot_per_neighbour;  // In an inbox. Otherwise it has one for each k.
  bool is_direct;               // Parcels go to each far rank, and not to gateways.

  JAX_EP_SHARED int64_t guest_area(int index) const { return guests + index * num_guest_bytes; }
  JAX_EP_SHARED int64_t returned_dots_of(int domain) const {
    return returned_dots + domain * (box - dots);
  }
};

// The first failure, in memory that the host can read without touching the stream.
struct Report {
  uint32_t failure;  // A Failure, written last.
  Operation operation, peer_operation;
  int32_t rank, peer, blamed_process;
  int32_t num_ranks, num_tokens, top_k;
  int64_t row_bytes;
  uint64_t timeout_ns;
  int32_t processes[kMaxRanks], original_ranks[kMaxRanks];
  bool missing[kMaxRanks];
  bool overdue[kMaxRanks];  // Awaited for most of the timeout, whether or not it spoke up later.
};

// The parts of an operation whose items are counted. Each has those that it needs.
enum class Phase { kStageIds, kCount, kScan, kSummarize, kStageTables, kServe, kNumPhases };

// Zero when a launch starts. The last worker to leave sees to that, because a memset before each
// launch took as long as the rest of a small operation. A group of one has no state, so its
// counters are in scratch memory and are zeroed first.
struct Counters {
  uint32_t next_ticket;
  uint32_t num_workers_gone;
  alignas(32) uint32_t num_items_done[static_cast<int>(Phase::kNumPhases)];
  uint32_t num_invalid;
  uint32_t failure;
  // 1 for a peer that a worker was waiting for when it gave up, and 2 if that was overdue.
  uint32_t was_awaited[kMaxRanks];
  uint32_t awaited_debtor;  // Likewise for a receipt that was owed: 1 + the process, or 0.
};

// What a rank knows of another process, or of its own.
struct PeerState {
  uint64_t epoch;  // The operations shared with it so far.
  Stopwatch waiting;
  Stopwatch lateness;  // The part of `waiting` before it had begun the operation.
  uint32_t has_our_blame;
};

// The far receipts that the previous operation did not wait for. A process may be listed twice.
struct OwedReceipts {
  uint32_t count, signature;
  uint16_t debtors[2 * kMaxRanks];
};

// Private to a rank. It outlives the workspace, so that a stale CUDA graph finds it closed. It is
// followed by a PeerState for every process.
struct RankState {
  // Set in `running` for good by a launch that finds another there, so that no more are admitted.
  static constexpr uint64_t kContested = uint64_t{1} << 63;

  uint32_t is_closed;
  uint32_t reported;
  uint64_t running;  // Identifies the launch that is using the workspace, or 0.
  uint64_t blame;    // Whom this rank blames since it failed. See `encode_blame`.
  OwedReceipts owed;
  Counters counters;
  Stats stats;

  static constexpr int64_t num_bytes(int num_processes) {
    return sizeof(RankState) + num_processes * sizeof(PeerState);
  }
  JAX_EP_SHARED PeerState& peer(int process) {
    return reinterpret_cast<PeerState*>(this + 1)[process];
  }
};

// Markers in a plan's tables.
inline constexpr int32_t kUnrouted = -1;
inline constexpr int32_t kDropped = -2;
inline constexpr int32_t kLost = -3;  // Fills the `entry_rows` of a rank that has been lost.

// A plan's tables. An entry is a (token, k) pair. Ranks have their original numbers here.
struct RoutingTables {
  int32_t* owners;         // [T, K]: the rank that serves each of our entries, or kUnrouted.
  int32_t* entry_rows;     // [R, T, K]: our row for each rank's entries, or a marker.
  int32_t* group_sizes;    // [E / R]
  int32_t* expert_counts;  // [E / R]
  int num_tokens, top_k, num_local_experts, capacity;
  bool is_planned = true;  // Otherwise the caller wrote them, and knows of no lost rank.

  JAX_EP_SHARED int num_entries() const { return num_tokens * top_k; }
  JAX_EP_SHARED int32_t* entry_rows_of(int home) const {
    return entry_rows + int64_t{home} * num_entries();
  }
  // Checked at each use, so that even a corrupt plan cannot reach outside the buffers.
  JAX_EP_SHARED bool is_row(int32_t row) const { return 0 <= row && row < capacity; }
};

}  // namespace jax_ep
