// Several processes' worth of endpoints in one program. host_rig.cc runs them on threads, and
// gpu_rig.cc on the streams of one GPU.
#pragma once

#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "xla_ffi/protocol/endpoint.h"
#include "xla_ffi/protocol/operations.h"

namespace jax_ep::testing {

// What fresh memory and staging areas hold, so that reading something unwritten shows.
inline constexpr uint8_t kGarbageByte = 0x5b;

class Rig {
 public:
  virtual ~Rig() = default;

  // The memory lasts as long as the rig.
  virtual char* allocate(int64_t num_bytes) = 0;
  // In either direction, while no operation is running.
  virtual void copy(void* to, const void* from, int64_t num_bytes) = 0;
  virtual Launcher& launcher(int process, bool spans_domains) = 0;
  // Waits for the process's launches.
  virtual void finish(int process) = 0;
  virtual void close(int process) = 0;
  // Between two operations of the process, if it then has its staging area to itself.
  virtual void spoil_staging(int) {}
  // On the host alone: the process stops dead after so many steps, and its messages are lost.
  virtual void kill_after(int, int) { throw std::logic_error("this rig cannot kill a process"); }
  // On the host alone: from now on, all workers of a launch draw their first items before any goes
  // on, and a worker that sends a message passes its flag to the function.
  virtual void observe(std::function<void(const char*)>) {
    throw std::logic_error("this rig cannot be observed");
  }
  // Whether every message between domains has landed.
  virtual bool is_quiet(bool /*but_for_receipts*/) { return true; }

  // Returns a function that does what `launches()` would on this process, at less cost to the host.
  virtual std::function<void()> record(int, std::function<void()> launches) { return launches; }

  const Endpoint& endpoint(int process) const { return endpoints_[process]; }

  // Runs `program(process)` for all processes at once, and waits for what they launch.
  void run(const std::function<void(int)>& program) {
    std::vector<std::thread> threads;
    for (const Endpoint& endpoint : endpoints_) {
      threads.emplace_back([&, process = endpoint.process] {
        program(process);
        finish(process);
      });
    }
    for (std::thread& thread : threads) thread.join();
  }

  template <class T>
  T* upload(const std::vector<T>& values) {
    char* memory = allocate(values.size() * sizeof(T));
    copy(memory, values.data(), values.size() * sizeof(T));
    return reinterpret_cast<T*>(memory);
  }

  template <class T>
  std::vector<T> download(const T* memory, size_t count) {
    std::vector<T> values(count);
    copy(values.data(), memory, count * sizeof(T));
    return values;
  }

 protected:
  std::vector<Endpoint> endpoints_;
};

// `seed` decides the delays of a rig that adds any.
std::unique_ptr<Rig> make_rig(int num_processes, int64_t num_workspace_bytes, unsigned seed = 0);

inline constexpr int kMaxGpuRigProcesses = 16;

// A GPU rig is fast enough for wide rows.
bool is_gpu_rig();

}  // namespace jax_ep::testing
