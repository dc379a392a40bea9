#include "xla_ffi/runtime/peer_access.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <mutex>
#include <sstream>
#include <thread>

#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/protocol/report.h"
#include "xla_ffi/runtime/preload.h"
#include "xla_ffi/runtime/session.h"
#include "xla_ffi/runtime/workspace.h"

namespace jax_ep::peer_access {
namespace {

using namespace std::chrono_literals;

bool can_access(int ordinal, int other) {
  int is_possible = ordinal == other;
  if (!is_possible) {
    check_cuda(cudaDeviceCanAccessPeer(&is_possible, ordinal, other), "asking about peer access");
  }
  return is_possible;
}

// From the current GPU, which is `ordinal`. It is never disabled, because XLA relies on it too.
bool enable_access(int ordinal, int other) {
  if (ordinal == other) return true;
  if (!can_access(ordinal, other)) return false;
  const cudaError_t status = cudaDeviceEnablePeerAccess(other, /*flags=*/0);
  cudaGetLastError();
  return status == cudaSuccess || status == cudaErrorPeerAccessAlreadyEnabled;
}

// On the current GPU. So far the endpoint maps only its own workspace.
Endpoint open_alone(int index, int num_gpus, int64_t num_workspace_bytes) {
  std::vector<char*> workspaces(num_gpus);
  const cudaError_t status =
      cudaMalloc(reinterpret_cast<void**>(&workspaces[index]), num_workspace_bytes);
  if (status == cudaErrorMemoryAllocation) {
    throw std::runtime_error("there is no room for a workspace of " +
                             std::to_string(num_workspace_bytes) +
                             " bytes outside XLA's memory pool; lower workspace_bytes or "
                             "XLA_PYTHON_CLIENT_MEM_FRACTION");
  }
  check_cuda(status, "allocating the workspace");
  try {
    return open_endpoint(index, workspaces, num_workspace_bytes);
  } catch (...) {
    cudaFree(workspaces[index]);
    throw;
  }
}

char* own_workspace(const Member& member) { return member.endpoint.port().workspace; }

void map_workspaces(Member& member, const std::vector<Member>& members) {
  for (const Member& other : members) {
    if (enable_access(member.ordinal, other.ordinal)) {
      member.endpoint.workspaces[other.endpoint.process] = own_workspace(other);
    }
  }
}

// It speaks if `listen_ns` is 0. Workspaces are fresh, so one word serves every connection.
std::vector<int> shake_hands_with_mapped(const Endpoint& endpoint, uint64_t listen_ns) {
  constexpr uint64_t kWord = 0x6a61785f6570;
  StreamLauncher launcher(nullptr);
  return shake_hands(endpoint, launcher, endpoint.mapped(), Contact::kMapping, kWord, listen_ns);
}

// Runs one step of connecting, unless an earlier one has failed on this GPU.
void attempt(int ordinal, Status& status, const std::function<void()>& step) {
  try {
    if (status.obstacle.empty()) on_gpu(ordinal, step);
  } catch (const std::exception& error) {
    status.obstacle = error.what();
  }
}

std::string describe_absence(const Group& group, const std::vector<int>& absent) {
  std::ostringstream text;
  const auto name = [&](int rank) {
    text << "rank " << rank << " (GPU " << group.processes[rank] << ")";
  };
  text << "an exchange failed on ";
  name(group.rank);
  for (int rank : absent) {
    text << (rank == absent.front() ? ": no answer from " : ", ");
    name(rank);
  }
  text << " within timeout_s=" << group.timeout_ns / 1e9
       << ". The program failed or is stuck on that GPU, or did not make this call.";
  return text.str();
}

class PeerAccess : public Transport {
 public:
  PeerAccess(std::vector<Member> members, const std::vector<Gpu>& gpus)
      : Transport(std::move(members)), gpus_(gpus), arrivals_(gpus.size() * gpus.size()) {}

  const Endpoint& endpoint(int device) const override {
    for (const Member& member : members) {
      if (gpus_[member.endpoint.process].device == device) return member.endpoint;
    }
    throw std::runtime_error("CUDA device " + std::to_string(device) +
                             " has no workspace; lower and compile this program again");
  }

  // Many CUDA calls wait for a GPU while they hold a lock that other threads need for a launch. So
  // no thread launches until all have left XLA's code, and none returns to it until all have
  // launched.
  std::string launch(const Group& group, const std::function<void()>& kernels) override {
    // Counted before `meet` checks, so that either that throws or `close` sees the count.
    ++num_launching_;
    const std::unique_ptr<std::atomic<int>, void (*)(std::atomic<int>*)> counted(
        &num_launching_, [](std::atomic<int>* count) { --*count; });
    if (std::string found = meet(group); !found.empty()) return found;
    kernels();
    return meet(group);
  }

  std::string failure() const override {
    for (const Member& member : members) {
      std::string report = read_report(*member.endpoint.report, "GPU");
      if (!report.empty()) return report;
    }
    return is_closed_ ? "" : absence();
  }

  void close(const std::vector<Member>& all, bool) override {
    is_closed_ = true;
    while (num_launching_ > 0) std::this_thread::sleep_for(50us);  // Their meetings end at once.
    std::exception_ptr first_error;  // A GPU that has faulted must not keep the others open.
    const auto on_each_gpu = [&](const std::vector<Member>& gpus, void (*step)(const Member&)) {
      for (const Member& member : gpus) {
        try {
          on_gpu(member.ordinal, [&] { step(member); });
        } catch (const std::exception&) {
          if (!first_error) first_error = std::current_exception();
        }
      }
    };
    // A workspace is in use until the kernels of every GPU have ended.
    on_each_gpu(members,
                [](const Member&) { check_cuda(cudaDeviceSynchronize(), "waiting for the GPU"); });
    on_each_gpu(all, [](const Member& member) { close_endpoint(member.endpoint); });
    on_each_gpu(members, [](const Member& member) {
      check_cuda(cudaFree(own_workspace(member)), "freeing a workspace");
    });
    if (first_error) std::rethrow_exception(first_error);
  }

 private:
  // Waits until the thread of each rank has called this as often, and returns "". After the group's
  // timeout it returns a failure instead, and from then on does so at once.
  std::string meet(const Group& group) {
    if (is_closed_) throw stale_program();
    if (std::string found = absence(); !found.empty()) return found;
    for (int rank = 0; rank < group.size; ++rank) ++arrivals(group, group.rank, rank);
    const auto start = std::chrono::steady_clock::now();
    for (std::vector<int> absent; !(absent = find_absent(group)).empty();) {
      const auto waited = std::chrono::steady_clock::now() - start;
      if (waited > std::chrono::nanoseconds(group.timeout_ns)) {
        const std::lock_guard lock(mutex_);
        if (absence_.empty()) absence_ = describe_absence(group, absent);
        return absence_;
      }
      if (waited > 1ms && is_closed_) throw stale_program();
      // A thread that saw a failure when its program started never comes. One that is merely behind
      // is given time, so that the running program ends on all GPUs alike.
      if (waited > 1s) {
        if (std::string found = session::failure(); !found.empty()) return found;
      }
      // Waking from a sleep takes longer than a small operation.
      waited < 1ms ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
    }
    return "";
  }

  // Like epochs, they are counted for each pair, and so serve any groups. Each GPU has one thread
  // in `meet` at a time.
  std::atomic<uint64_t>& arrivals(const Group& group, int from, int to) {
    return arrivals_[group.processes[from] * gpus_.size() + group.processes[to]];
  }

  std::vector<int> find_absent(const Group& group) {
    std::vector<int> ranks;
    for (int rank = 0; rank < group.size; ++rank) {
      if (arrivals(group, rank, group.rank) < arrivals(group, group.rank, rank))
        ranks.push_back(rank);
    }
    return ranks;
  }

  std::string absence() const {
    const std::lock_guard lock(mutex_);
    return absence_;
  }

  const std::vector<Gpu> gpus_;
  std::vector<std::atomic<uint64_t>> arrivals_;
  std::atomic<int> num_launching_ = 0;
  std::atomic<bool> is_closed_ = false;
  mutable std::mutex mutex_;
  std::string absence_;  // Who failed to meet. Guarded by `mutex_`.
};

std::vector<Member> open_members(const std::vector<Gpu>& gpus, int64_t num_workspace_bytes,
                                 uint64_t listen_ns, std::vector<Status>& statuses) {
  const int num_gpus = gpus.size();
  std::vector<Member> members;
  for (int index = 0; index < num_gpus; ++index) {
    const Gpu& gpu = gpus[index];
    const auto is_same = [&](const Gpu& other) { return other.ordinal == gpu.ordinal; };
    attempt(gpu.ordinal, statuses[index], [&] {
      const int num_sharers = std::count_if(gpus.begin(), gpus.end(), is_same);
      statuses[index].num_sms = std::max(1, current_device_info().num_sms / num_sharers);
      preload_kernels();
      members.push_back({gpu.ordinal, open_alone(index, num_gpus, num_workspace_bytes)});
    });
  }
  // All have spoken before any listens, so no kernel here waits for another.
  for (Member& member : members) {
    attempt(member.ordinal, statuses[member.endpoint.process], [&] {
      map_workspaces(member, members);
      shake_hands_with_mapped(member.endpoint, 0);
    });
  }
  for (const Member& member : members) {
    Status& status = statuses[member.endpoint.process];
    attempt(member.ordinal, status, [&] {
      status.heard = shake_hands_with_mapped(member.endpoint, std::max<uint64_t>(listen_ns, 1));
    });
  }
  return members;
}

}  // namespace

std::vector<std::vector<int>> survey(const std::vector<int>& ordinals) {
  std::vector<std::vector<int>> reachable(ordinals.size());
  on_new_thread([&] {
    for (size_t one = 0; one < ordinals.size(); ++one) {
      for (size_t other = 0; other < ordinals.size(); ++other) {
        if (can_access(ordinals[one], ordinals[other])) reachable[one].push_back(other);
      }
    }
  });
  return reachable;
}

std::vector<Status> connect(const std::vector<Gpu>& gpus, int64_t num_workspace_bytes,
                            uint64_t listen_ns) {
  std::vector<Status> statuses(gpus.size());
  session::open([&] {
    return std::make_unique<PeerAccess>(
        open_members(gpus, num_workspace_bytes, listen_ns, statuses), gpus);
  });
  return statuses;
}

}  // namespace jax_ep::peer_access
