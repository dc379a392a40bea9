// A network that does the worst that NVSHMEM's specification allows. Each message is held for a
// random time, so any may overtake any other. A put reads its source only when it lands, and its
// flag may follow long after its data.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <random>
#include <thread>
#include <vector>

#include "xla_ffi/protocol/atomics.h"

namespace jax_ep::testing {

// One process's. Its thread orders nothing but that process's own messages for ThreadSanitizer.
class HostNic {
 public:
  struct Message {
    int process;
    int64_t to;
    const char* from;
    int64_t num_bytes, flag;
    uint64_t value;
  };

  HostNic(std::vector<char*> workspaces, unsigned seed)
      : workspaces_(std::move(workspaces)), random_(seed + 1) {}

  // What is still on its way is lost.
  ~HostNic() {
    {
      const std::lock_guard lock(mutex_);
      is_closing_ = true;
    }
    has_changed_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

  std::function<void(const char* flag)> observer;

  void send(const Message& message) {
    if (observer) observer(workspaces_[message.process] + message.flag);
    const std::lock_guard lock(mutex_);
    if (!thread_.joinable()) thread_ = std::thread([this] { deliver_all(); });
    if (hold(message)) has_changed_.notify_one();
  }

  void lose_messages() {
    const std::lock_guard lock(mutex_);
    held_.clear();
  }

  bool holds_only(const std::function<bool(int64_t flag)>& is_allowed) {
    const std::lock_guard lock(mutex_);
    return std::all_of(held_.begin(), held_.end(),
                       [&](const auto& held) { return is_allowed(held.second.flag); });
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Returns whether it is now the first that is due.
  bool hold(const Message& message) {
    const unsigned draw = random_() % 32;
    const unsigned longest_us = draw == 0 ? 3000 : draw < 12 ? 200 : 1;
    const auto due = Clock::now() + std::chrono::microseconds(random_() % longest_us);
    const auto place = held_.emplace(due, message);
    return place == held_.begin();
  }

  void deliver_all() {
    std::unique_lock lock(mutex_);
    while (!is_closing_) {
      if (held_.empty()) {
        has_changed_.wait(lock);
      } else if (const auto due = held_.begin()->first; Clock::now() < due) {
        has_changed_.wait_until(lock, due);
      } else {
        Message message = held_.extract(held_.begin()).mapped();
        char* workspace = workspaces_[message.process];
        if (message.num_bytes == 0) {
          SystemAtomic::release(*reinterpret_cast<uint64_t*>(workspace + message.flag),
                                message.value);
          continue;
        }
        memcpy(workspace + message.to, message.from, message.num_bytes);
        message.num_bytes = 0;
        hold(message);
      }
    }
  }

  const std::vector<char*> workspaces_;
  std::minstd_rand random_;
  std::mutex mutex_;
  std::condition_variable has_changed_;
  std::multimap<Clock::time_point, Message> held_;
  bool is_closing_ = false;
  std::thread thread_;
};

}  // namespace jax_ep::testing
