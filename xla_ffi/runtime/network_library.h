// Loads the kernels for groups that span NVLink domains. They are a library of their own, so that
// nothing else depends on NVSHMEM's device code.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "xla_ffi/protocol/operations.h"

namespace jax_ep::network_library {

// Needs no GPU. What the library links to must be loaded first. Later calls do nothing.
void load(const std::string& path);

// The CUmodule of its kernels on the current GPU. Throws if they were not built for that GPU.
void* module();

// Fits NVSHMEM's library to the current GPU. The tests' libraries need no such step.
void prepare();

std::unique_ptr<Launcher> launcher(cudaStream_t stream);

}  // namespace jax_ep::network_library
