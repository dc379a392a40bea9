// Counts the serial round trips of each operation, by giving every remote access a delay.
//
// host_rig.cc is compiled for ThreadSanitizer, and this file stands in for that library. So it sees
// each load and store, whether or not the protocol expects it to be remote. Time is simulated: each
// worker has a clock, and an atomic word passes its writer's time to its readers.
//
//   a remote load    a round trip, which the loads of one call to the mover share
//   a remote store   arrives after half a round trip, and holds up any release for a whole one
//   a message        arrives after one trip through the network
#include <cstdio>
#include <map>
#include <mutex>
#include <utility>

#include "tests/native/host_mover.h"
#include "tests/native/random_layers.h"

namespace jax_ep::testing {
namespace {

constexpr int kOneWay = 1, kRoundTrip = 2, kNetworkTrip = 1000;

struct Clock {
  int process = -1;  // Until the thread enters an operation.
  int now = 0, acknowledged = 0;
  int paid_move = -1;
};

thread_local Clock own;
thread_local bool is_counting;  // The code here may itself be instrumented.

struct Simulation {
  Rig& rig;
  int num_processes;
  std::mutex mutex = {};
  std::map<const volatile void*, int> written = {}, on_their_way = {};
  int end = 0;

  bool is_remote(const volatile void* address) const {
    for (int process = 0; process < num_processes; ++process) {
      const char* start = rig.endpoint(process).workspaces[process];
      if (start <= address && address < start + rig.endpoint(process).num_workspace_bytes) {
        return own.process >= 0 && process != own.process;
      }
    }
    return false;
  }

  void load(const volatile void* address) const {
    if (is_remote(address)) own.now += kRoundTrip;
  }

  void store(const volatile void* address) const {
    if (is_remote(address)) own.acknowledged = own.now + kRoundTrip;
  }

  void copy(void* to, const void* from) const {
    if (is_remote(from) && std::exchange(own.paid_move, num_moves) != num_moves) load(from);
    store(to);
  }

  void read_word(const volatile void* word) {
    load(word);
    own.now = std::max(own.now, written[word]);
    end = std::max(end, own.now);
  }

  void write_word(const volatile void* word, bool releases) {
    if (releases) own.now = std::max(own.now, own.acknowledged);
    end = std::max(end, own.now);
    if (own.process < 0) {
      written[word] = on_their_way[word];
    } else if (is_remote(word)) {
      written[word] = own.now + kOneWay;
      if (!releases) store(word);  // On a GPU, flags to several ranks leave together.
    } else if (releases) {
      written[word] = std::max(written[word], own.now);
    }
  }

  // A worker starts by asking for its rank's lock.
  void notice_start(const volatile void* word) const {
    for (int process = 0; process < num_processes; ++process) {
      if (word == &rig.endpoint(process).state->running) own = {process};
    }
  }
};

Simulation* simulation;

template <class Action>
void count(Action action) {
  if (is_counting || simulation == nullptr) return;
  is_counting = true;
  action(*simulation);
  is_counting = false;
}

// `access` returns what it has read.
template <class Access>
auto atomically(const volatile void* word, bool reads, bool writes, int order, Access access) {
  std::unique_lock<std::mutex> lock;
  count([&](Simulation& all) {
    lock = std::unique_lock(all.mutex);
    if (reads) all.read_word(word);
    if (writes) all.write_word(word, order >= __ATOMIC_RELEASE);
  });
  const auto result = access();
  count([&](Simulation&) { lock.unlock(); });
  return result;
}

void print_trips(const char* name, Operation operation, int domain_size, int num_tokens) {
  constexpr int kNumRanks = 8;
  LayerShape shape{num_tokens,      /*top_k=*/8,    /*num_local_experts=*/4, 64 * num_tokens,
                   /*alignment=*/1, /*hidden=*/256, ElementType::kBfloat16};
  shape.encoding = Encoding::kFp8;
  shape.combines_directly = true;
  std::mt19937 random(1);
  const Reference reference(shape, kNumRanks, random);
  const auto rig = make_rig(kNumRanks, 8 << 20);
  std::vector<int32_t> members, labels;
  for (int rank = 0; rank < kNumRanks; ++rank) {
    members.push_back(rank);
    labels.push_back(rank / domain_size);
  }
  std::vector<RankLayer> layers;
  for (int rank : members) {
    layers.emplace_back(*rig, rig->endpoint(rank), members, labels, shape, reference.rank(rank).ids,
                        60 * kSecondNs);
    reference.upload(*rig, layers.back());
  }
  if (operation == Operation::kCombine) rig->run([&](int r) { layers[r].run(Operation::kPlan); });

  const uint64_t& num_messages = rig->endpoint(0).state->stats.traffic.num_messages;
  const uint64_t num_earlier = num_messages;
  Simulation counted{*rig, kNumRanks};
  rig->observe([](const char* flag) {
    count([&](Simulation& all) {
      const std::lock_guard lock(all.mutex);
      all.on_their_way[flag] = own.now + kNetworkTrip;
    });
  });
  while (!rig->is_quiet(/*but_for_receipts=*/false)) pause();
  simulation = &counted;
  rig->run([&](int rank) {
    layers[rank].tuning = {/*num_sms=*/300, /*chunk_tokens=*/16};  // A worker for each item.
    layers[rank].run(operation);
  });
  while (!rig->is_quiet(/*but_for_receipts=*/false)) pause();
  simulation = nullptr;
  for (int rank : members) expect(read_report(*rig->endpoint(rank).report).empty(), "it failed");
  if (domain_size == kNumRanks) {
    printf("%s, tokens=%d: %.1f round trips\n", name, num_tokens, 1.0 * counted.end / kRoundTrip);
  } else {
    printf("%s across domains: %d trips, %d messages\n", name, counted.end / kNetworkTrip,
           static_cast<int>(num_messages - num_earlier));
  }
}

}  // namespace

#define JAX_EP_PLAIN(name, action)                              \
  extern "C" void __tsan_##name(void* address) {                \
    count([&](const Simulation& all) { all.action(address); }); \
  }
#define JAX_EP_SIZE(bytes) JAX_EP_PLAIN(read##bytes, load) JAX_EP_PLAIN(write##bytes, store)
JAX_EP_SIZE(1);
JAX_EP_SIZE(2);
JAX_EP_SIZE(4);
JAX_EP_SIZE(8);
JAX_EP_SIZE(16);
JAX_EP_SIZE(_range);

// A relaxed update, such as drawing a ticket, passes on no time.
#define JAX_EP_UPDATE(T, bits, name)                                                         \
  extern "C" T __tsan_atomic##bits##_fetch_##name(volatile T* word, T value, int order) {    \
    return atomically(word, order != __ATOMIC_RELAXED, true, order,                          \
                      [&] { return __atomic_fetch_##name(word, value, __ATOMIC_SEQ_CST); }); \
  }
#define JAX_EP_ATOMICS(T, bits)                                                                \
  JAX_EP_UPDATE(T, bits, add)                                                                  \
  JAX_EP_UPDATE(T, bits, sub)                                                                  \
  JAX_EP_UPDATE(T, bits, and)                                                                  \
  JAX_EP_UPDATE(T, bits, or)                                                                   \
  extern "C" T __tsan_atomic##bits##_load(const volatile T* word, int order) {                 \
    return atomically(word, true, false, order,                                                \
                      [&] { return __atomic_load_n(word, __ATOMIC_SEQ_CST); });                \
  }                                                                                            \
  extern "C" void __tsan_atomic##bits##_store(volatile T* word, T value, int order) {          \
    atomically(word, false, true, order,                                                       \
               [&] { return __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST); });            \
  }                                                                                            \
  extern "C" bool __tsan_atomic##bits##_compare_exchange_strong(volatile T* word, T* expected, \
                                                                T value, int, int) {           \
    count([&](const Simulation& all) { all.notice_start(word); });                             \
    return __atomic_compare_exchange_n(word, expected, value, false, __ATOMIC_SEQ_CST,         \
                                       __ATOMIC_SEQ_CST);                                      \
  }
JAX_EP_ATOMICS(uint8_t, 8);
JAX_EP_ATOMICS(uint32_t, 32);
JAX_EP_ATOMICS(uint64_t, 64);

extern "C" {
void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit() {}
void __tsan_vptr_update(void**, void*) {}

// The program is linked with --wrap=memcpy.
void* __real_memcpy(void* to, const void* from, size_t num_bytes);
void* __wrap_memcpy(void* to, const void* from, size_t num_bytes) {
  count([&](const Simulation& all) { all.copy(to, from); });
  return __real_memcpy(to, from, num_bytes);
}
}

}  // namespace jax_ep::testing

int main() {
  using jax_ep::Operation;
  for (const auto& [domain_size, num_tokens] : {std::pair{8, 1}, {8, 128}, {2, 1}}) {
    for (const auto& [name, operation] : {std::pair{"plan", Operation::kPlan},
                                          {"low_latency_dispatch", Operation::kLowLatencyDispatch},
                                          {"low_latency_combine", Operation::kCombine}}) {
      jax_ep::testing::print_trips(name, operation, domain_size, num_tokens);
    }
  }
}
