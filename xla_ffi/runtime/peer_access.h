// The transport of a process that drives several GPUs, which reach each other by CUDA peer access.
// docs/one-process.md says why it does not hang. GPUs are numbered by their place in the list that
// `connect` gets, and the protocol takes each for a process.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace jax_ep::peer_access {

// The two numbers are equal, except in tests that give one GPU several ranks.
struct Gpu {
  int device;   // What XLA tells a handler.
  int ordinal;  // CUDA's.
};

struct Status {
  std::string obstacle;    // Why this GPU has no endpoint, or "".
  int num_sms = 0;         // Its share, if the ordinal is repeated.
  std::vector<int> heard;  // The GPUs whose handshake arrived, this one included.
};

// For each GPU, those whose memory CUDA would let it map. It takes no GPU memory.
std::vector<std::vector<int>> survey(const std::vector<int>& ordinals);

// Opens the session: loads the kernels, allocates the workspaces and shakes hands. A GPU that fails
// is left out.
std::vector<Status> connect(const std::vector<Gpu>& gpus, int64_t num_workspace_bytes,
                            uint64_t listen_ns);

}  // namespace jax_ep::peer_access
