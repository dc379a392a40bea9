// The transport of a job with one process for each GPU. NVSHMEM's host library is loaded at run
// time, so that the extension imports without it, and kernels for one domain need none of its
// device code. `start`, `connect` and closing are collective, and may block while a peer is
// missing.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace jax_ep::nvshmem {

// Throws std::runtime_error if the library is missing or too old. Returns its version.
std::string load(const std::string& path);

// The version whose headers and device library this was built with.
std::string built_version();

// The file that `load` found. Its plugins lie beside it.
std::string path();

std::string unique_id();

// Joins the other PEs of a world, on the current GPU. It is never stopped: with 3.4.5, a process
// that has started it twice crashes at exit.
void start(const std::string& unique_id, int pe, int num_pes);

// Opens the session, with a workspace in each process of the world, which lists them in the order
// of their PEs. Returns the processes whose workspaces are mapped here.
std::vector<int> connect(int ordinal, int process, const std::vector<int>& world, int num_processes,
                         int64_t num_region_bytes, int num_regions);

// Lets the kernels of a CUmodule call NVSHMEM, from now on.
void attach(void* module);

}  // namespace jax_ep::nvshmem
