// Asks CUDA's driver whether NVSHMEM can work, before NVSHMEM finds out by ending the process. All
// functions throw std::runtime_error, naming the driver's call and its error.
#pragma once

#include <string>

namespace jax_ep::driver {

// Whether a NIC can be given this GPU's memory without the module nvidia_peermem.
bool supports_dma_buf(int ordinal);

// Allocates the least memory that other hosts of an NVLink fabric can import, and returns its
// handle. The memory stays until `release_fabric_memory`.
std::string export_fabric_memory(int ordinal);

// Imports another process's memory, and lets go of it again.
void import_fabric_memory(const std::string& handle);

// Does nothing if there is none.
void release_fabric_memory();

}  // namespace jax_ep::driver
