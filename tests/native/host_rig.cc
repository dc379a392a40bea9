// Workers are threads. Only the mover and the network differ from what runs on a GPU.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <random>

#include "tests/native/host_lanes.h"
#include "tests/native/host_mover.h"
#include "tests/native/host_network.h"
#include "tests/native/rig.h"

namespace jax_ep {
namespace {

struct Killed {};
// Of the worker's process. Null unless that is to be killed.
thread_local std::atomic<int>* steps_to_live;

}  // namespace

// Mostly nothing, sometimes a yield, and now and then long enough for others to overtake.
void scheduling_point() {
  if (steps_to_live != nullptr && --*steps_to_live < 0) throw Killed{};
  static std::atomic<unsigned> next_seed;
  // Relaxed, so that it adds no ordering which could hide a race from ThreadSanitizer.
  thread_local std::minstd_rand random(next_seed.fetch_add(1, std::memory_order_relaxed) * 7919 +
                                       1);
  if (!is_first_lane()) return;
  const unsigned draw = random() % 128;
  if (draw == 0) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 1000));
  } else if (draw < 24) {
    std::this_thread::yield();
  }
}

void network::put(Port port, int process, int64_t to, const char* from, int64_t num_bytes,
                  int64_t flag, uint64_t value) {
  testing::once_per_worker([&] {
    static_cast<testing::HostNic*>(port.context)->send({process, to, from, num_bytes, flag, value});
  });
}

void network::signal(Port port, int process, int64_t flag, uint64_t value) {
  static_cast<testing::HostNic*>(port.context)->send({process, 0, nullptr, 0, flag, value});
}

void network::accept(uint64_t*, uint64_t) {}

namespace testing {
namespace {

class ThreadLauncher : public Launcher {
 public:
  void kill_after(int num_steps) { steps_to_live_ = std::make_unique<std::atomic<int>>(num_steps); }

  void start_workers_together() { starts_together_ = true; }

  void plan(const PlanArgs& args, int num_sms) override {
    launch(args.call, num_sms, args.routing.num_local_experts,
           [&](Worker& worker, Batch&, int32_t* table) { Planner(args, worker, table).run(); });
  }

  void dispatch(const DispatchArgs& args, int num_sms) override {
    move_rows<Dispatcher<HostMover, Direction::kForward>>(args, args.wire.type, num_sms);
  }

  void low_latency_dispatch(const LowLatencyArgs& args, int num_sms) override {
    launch(args.call, num_sms, args.routing.num_local_experts,
           [&](Worker& worker, Batch& batch, int32_t* table) {
             HostMover mover(args.wire.type);
             LowLatencyDispatcher(args, worker, mover, batch, table).run();
           });
  }

  void combine_grad(const DispatchArgs& args, int num_sms) override {
    move_rows<Dispatcher<HostMover, Direction::kGradient>>(args, args.wire.type, num_sms);
  }

  void combine(const CombineArgs& args, ElementType type, int num_sms) override {
    move_rows<Combiner<HostMover>>(args, type, num_sms);
  }

  void handshake(const HandshakeArgs& args) override {
    on_all_lanes([&] { shake_hands(args); });
  }

 private:
  template <class Protocol, class Args>
  void move_rows(const Args& args, ElementType type, int num_workers) {
    launch(args.call, num_workers, /*table_size=*/0, [&](Worker& worker, Batch& batch, int32_t*) {
      HostMover mover(type);
      Protocol(args, worker, mover, batch).run();
    });
  }

  // Every third launch runs its workers one after another, like blocks that do not fit together.
  template <class Body>
  void launch(const Call& call, int num_workers, int table_size, Body body) {
    if (call.group.size == 1) *call.counters = {};
    std::atomic<int> num_started = 0;
    const auto work = [&] {
      steps_to_live = steps_to_live_.get();
      if (steps_to_live != nullptr && *steps_to_live < 0) return;
      uint64_t stamps[kMaxRanks];
      Batch batch;
      std::vector<int32_t> table(table_size);
      on_all_lanes([&] {
        const Failure entry = enter(call, stamps);
        Warp::sync();
        Worker worker(call, entry, stamps, /*leads_block=*/true, num_workers);
        if (starts_together_) {
          for (++num_started; num_started < num_workers;) pause();
        }
        try {
          body(worker, batch, table.data());
        } catch (Killed) {
          record_failure(call, Failure::kMissing);  // Ends its other workers' waits.
          static_cast<HostNic*>(call.group.port.context)->lose_messages();
        }
      });
    };
    const bool in_turn = !starts_together_ && (++num_launches_ + call.group.rank) % 3 == 0;
    std::vector<std::thread> threads;
    for (int i = 1; i < num_workers; ++i) in_turn ? work() : void(threads.emplace_back(work));
    work();
    for (std::thread& thread : threads) thread.join();
  }

  int num_launches_ = 0;
  bool starts_together_ = false;
  std::unique_ptr<std::atomic<int>> steps_to_live_;
};

class HostRig : public Rig {
 public:
  HostRig(int num_processes, int64_t num_workspace_bytes, unsigned seed)
      : launchers_(num_processes) {
    std::vector<char*> workspaces;
    for (int process = 0; process < num_processes; ++process) {
      workspaces.push_back(allocate(num_workspace_bytes));
      memset(workspaces.back(), 0, staging_offset(num_processes));
    }
    for (int process = 0; process < num_processes; ++process) {
      nics_.push_back(std::make_unique<HostNic>(workspaces, seed * kMaxRanks + process));
      endpoints_.push_back({process, workspaces, num_workspace_bytes,
                            zeroed<RankState>(RankState::num_bytes(num_processes)),
                            zeroed<Report>(sizeof(Report)), nics_.back().get()});
    }
  }

  char* allocate(int64_t num_bytes) override {
    char* memory = allocations_.emplace_back(new (kAlignment) char[num_bytes], Free{}).get();
    return static_cast<char*>(memset(memory, kGarbageByte, num_bytes));
  }
  void copy(void* to, const void* from, int64_t num_bytes) override {
    if (num_bytes > 0) memcpy(to, from, num_bytes);
  }
  Launcher& launcher(int process, bool) override { return launchers_[process]; }
  void finish(int) override {}
  void close(int process) override { endpoints_[process].state->is_closed = true; }
  void spoil_staging(int process) override {
    const Endpoint& own = endpoints_[process];
    // Otherwise the network may still be reading it, and the next operation must wait.
    if (!has_owed_receipts(own)) return;
    const int64_t start = staging_offset(endpoints_.size());
    memset(own.workspaces[process] + start, kGarbageByte, own.num_workspace_bytes - start);
  }
  void kill_after(int process, int num_steps) override {
    launchers_[process].kill_after(num_steps);
  }
  void observe(std::function<void(const char*)> observer) override {
    for (ThreadLauncher& launcher : launchers_) launcher.start_workers_together();
    for (const auto& nic : nics_) nic->observer = observer;
  }
  bool is_quiet(bool but_for_receipts) override {
    const auto may_remain = [&](int64_t flag) {
      const int64_t within =
          (flag - Mailbox::offset(0)) % sizeof(Mailbox) - offsetof(Mailbox, flags);
      return but_for_receipts && within / sizeof(uint64_t) % Mailbox::kNumFlags == kReceiptFlag;
    };
    return std::all_of(nics_.begin(), nics_.end(),
                       [&](const auto& nic) { return nic->holds_only(may_remain); });
  }

 private:
  static constexpr std::align_val_t kAlignment{256};
  struct Free {
    void operator()(char* memory) const { operator delete[](memory, kAlignment); }
  };

  static bool has_owed_receipts(const Endpoint& own) {
    const OwedReceipts& owed = own.state->owed;
    return std::all_of(owed.debtors, owed.debtors + owed.count, [&](int debtor) {
      const uint64_t stamp = Stamp::make(own.state->peer(debtor).epoch, owed.signature);
      char* flag = own.workspaces[own.process] + Mailbox::flag_offset(debtor, stamp, kReceiptFlag);
      return SystemAtomic::acquire(*reinterpret_cast<uint64_t*>(flag)) == stamp;
    });
  }

  template <class T>
  T* zeroed(int64_t num_bytes) {
    return static_cast<T*>(memset(allocate(num_bytes), 0, num_bytes));
  }

  std::vector<ThreadLauncher> launchers_;
  std::vector<std::unique_ptr<char, Free>> allocations_;
  std::vector<std::unique_ptr<HostNic>> nics_;  // Stopped before the memory is freed.
};

}  // namespace

std::unique_ptr<Rig> make_rig(int num_processes, int64_t num_workspace_bytes, unsigned seed) {
  return std::make_unique<HostRig>(num_processes, num_workspace_bytes, seed);
}

bool is_gpu_rig() { return false; }

}  // namespace testing
}  // namespace jax_ep
