// A short table, which a home pushes to every peer of its domain along with its hello.
//
// Each entry's value shares one 64-bit store with a tag, so it needs neither a fence nor a flag,
// and arrives in half a round trip. The words lie among the chunk flags, from the last one down.
// Like those, they have a copy for each parity of the epoch, so they need no permission either.
#pragma once

#include <cstring>

#include "xla_ffi/protocol/schedule.h"
#include "xla_ffi/protocol/worker.h"

namespace jax_ep {

// Values are 32 bits wide. All lanes call `send`, `receive` and `await` together.
class TaggedWords {
 public:
  static constexpr int kInFlight = 8;

  JAX_EP_WORKER TaggedWords(Worker& worker, int first_entry)
      : worker_(worker), group_(worker.call().group), first_entry_(first_entry) {}

  template <class T>
  JAX_EP_WORKER void send(const T* table, Span entries) const {
    JAX_EP_ROLLED
    for (int base = entries.begin + Warp::lane(); base < entries.end; base += kStride) {
      T values[kInFlight] = {};
      for_each(base, entries.end, [&](int i) { values[i] = table[base + i * Warp::kLanes]; });
      JAX_EP_ROLLED
      for (int distance = 1; distance < group_.size; ++distance) {
        const int peer = group_.peer_after(distance);
        const uint64_t tag = tag_for(peer) << kValueBits;
        uint64_t* words = word(peer, group_.rank, base);
        scheduling_point();
        for_each(base, entries.end, [&](int i) {
          SystemAtomic::poke(words[i * kStep], tag | same_bits<uint32_t>(values[i]));
        });
      }
    }
  }

  // Lane l gets the entries from `entries.begin + l` on, a warp apart, as far as `values` reaches.
  template <class T>
  [[nodiscard]] JAX_EP_WORKER bool receive(int home, Span entries, T (&values)[kInFlight]) const {
    const uint64_t tag = tag_for(home);
    const int first = entries.begin + Warp::lane();
    uint64_t* words = word(group_.rank, home, first);
    int missing;
    do {
      uint64_t seen[kInFlight] = {};
      for_each(first, entries.end, [&](int i) { seen[i] = SystemAtomic::peek(words[i * kStep]); });
      missing = -1;
      for_each(first, entries.end, [&](int i) {
        values[i] = same_bits<T>(static_cast<uint32_t>(seen[i]));
        if (seen[i] >> kValueBits != tag) missing = i;
      });
    } while (missing >= 0 && poll_word(worker_.call(), words[missing * kStep], kValueBits, tag,
                                       home, worker_.stamp(home)));
    return worker_.agree(missing < 0);
  }

  // After this, any lane may `read` these entries.
  [[nodiscard]] JAX_EP_WORKER bool await(int home, Span entries) const {
    JAX_EP_ROLLED
    for (uint32_t unused[kInFlight]; entries.size() > 0; entries.begin += kStride) {
      if (!receive(home, entries, unused)) return false;
    }
    return true;
  }

  template <class T>
  JAX_EP_WORKER T read(int home, int entry) const {
    return same_bits<T>(static_cast<uint32_t>(SystemAtomic::peek(*word(group_.rank, home, entry))));
  }

 private:
  static constexpr int kValueBits = 32, kStride = kInFlight * Warp::kLanes;
  static constexpr int kStep = -Warp::kLanes;  // From one of a lane's words to its next.

  template <class To, class From>
  static JAX_EP_WORKER To same_bits(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
  }

  template <class Visit>
  static JAX_EP_WORKER void for_each(int first, int end, Visit visit) {
    JAX_EP_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * Warp::kLanes < end) visit(i);
    }
  }

  // No stamp has the top bit. `Worker::unlock` wipes a word long before its tag comes round again.
  JAX_EP_WORKER uint64_t tag_for(int peer) const {
    return static_cast<uint32_t>(Stamp::epoch(worker_.stamp(peer))) | 1u << 31;
  }

  JAX_EP_WORKER uint64_t* word(int receiver, int sender, int entry) const {
    const uint64_t stamp = worker_.stamp(receiver == group_.rank ? sender : receiver);
    uint64_t& last =
        group_.word(receiver, group_.flag_offset(sender, stamp, Mailbox::kNumFlags - 1));
    return &last - (entry - first_entry_);
  }

  Worker& worker_;
  const Group& group_;
  const int first_entry_;
};

}  // namespace jax_ep
