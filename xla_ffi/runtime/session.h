// This process's endpoints, where the FFI handlers find them. Everything here is thread-safe, and
// leaves the calling thread's current device and last error alone.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "xla_ffi/protocol/endpoint.h"

namespace jax_ep {

// An endpoint of this process, and CUDA's number for its GPU.
struct Member {
  int ordinal;
  Endpoint endpoint;
};

// What depends on how the workspaces are mapped: by NVSHMEM, or by peer access.
class Transport {
 public:
  using GroupFinder = std::function<Group(const Endpoint&)>;

  explicit Transport(std::vector<Member> members) : members(std::move(members)) {}
  virtual ~Transport() = default;

  // `device` is what XLA tells a handler. Throws if it has no workspace.
  virtual const Endpoint& endpoint(int device) const = 0;

  // For one operation of the execution that XLA calls `run_id`.
  virtual Group find_group(int device, int64_t /*run_id*/, const GroupFinder& find) {
    return find(endpoint(device));
  }

  // Calls `kernels`, which launches one operation of the group. Returns a failure, or "".
  virtual std::string launch(const Group&, const std::function<void()>& kernels) {
    kernels();
    return "";
  }

  // What has gone wrong, or "". It reads host memory only.
  virtual std::string failure() const = 0;

  // Closes the endpoints of `all`, which are its own and those of all earlier transports, and frees
  // its workspaces. A collective free must be skipped unless `all_are_well`.
  virtual void close(const std::vector<Member>& all, bool all_are_well) = 0;

  const std::vector<Member> members;
};

inline std::runtime_error stale_program() {
  return std::runtime_error(
      "this program was compiled before jax_ep.shutdown() or in another process, and must be "
      "lowered and compiled again. In a job of several processes, the cuda backend needs "
      "jax_ep.initialize() first");
}

namespace session {

// Closes any transport that was left open, and then makes the next. It is never destroyed.
void open(const std::function<std::unique_ptr<Transport>()>& connect);

// Closes the open transport, if there is one, and forgets all failures.
void close(bool all_are_well);

// Throws `stale_program()` if none is open.
Transport& transport();

// The first failure of any transport, or "".
std::string failure();

// The sum of `list_stats` over this process's endpoints.
std::vector<uint64_t> read_stats();

}  // namespace session
}  // namespace jax_ep
