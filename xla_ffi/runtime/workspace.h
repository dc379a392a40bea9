// Turns mapped GPU memory into an endpoint, however it was mapped.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "xla_ffi/protocol/endpoint.h"
#include "xla_ffi/protocol/operations.h"
#include "xla_ffi/runtime/session.h"

namespace jax_ep {

// The current device and the last error belong to a thread, so these run `action` on a new one.
// Restoring the device instead would create a context on GPU 0 for a caller that had none.
void on_new_thread(const std::function<void()>& action);
void on_gpu(int ordinal, const std::function<void()>& action);

// Prepares this process's workspace on the current GPU. No peer may use it before this returns.
// The endpoint's state and report are never freed, because a CUDA graph may still point to them.
Endpoint open_endpoint(int process, std::vector<char*> workspaces, int64_t num_workspace_bytes);

// An endpoint for each of the regions into which the workspaces are cut. See recovery.h.
std::vector<Member> open_regions(int ordinal, int process, std::vector<char*> workspaces,
                                 int64_t num_region_bytes, int num_regions);

// Makes any later launch fail without touching a workspace, and clears the report for it. No
// operation may be running.
void close_endpoint(const Endpoint& endpoint);

// One half of a handshake, with a launcher on the default stream. It speaks if `listen_ns` is 0,
// and otherwise returns the processes that were heard.
std::vector<int> shake_hands(const Endpoint& endpoint, Launcher& launcher,
                             const std::vector<int>& processes, Contact::Way way, uint64_t word,
                             uint64_t listen_ns);

// `list_stats` of a copy of its state. It does not wait for running operations.
std::vector<uint64_t> copy_stats(const Endpoint& endpoint);

}  // namespace jax_ep
