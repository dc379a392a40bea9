#include "xla_ffi/runtime/preload.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "xla_ffi/kernels/stream_launcher.h"

namespace jax_ep {
namespace {

// Filled by static constructors, which may run before this file's.
std::vector<const void*>& kernels() {
  static std::vector<const void*> all;
  return all;
}

// Returns the stack that each of its threads needs.
size_t preload(const void* kernel) {
  cudaFuncAttributes attributes;
  const int max_shared_bytes = current_device_info().max_shared_bytes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, kernel);
  // The build suits this GPU, or `current_device_info` would have thrown. But the matmul's kernels
  // are for Hopper alone.
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return 0;
  }
  check_cuda(status, "loading a kernel");
  const int room = max_shared_bytes - attributes.sharedSizeBytes;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room),
             "raising a kernel's shared memory");
  return attributes.localSizeBytes;
}

}  // namespace

void preload_kernels() {
  if (kernels().empty()) throw std::runtime_error("this build has no list of its kernels");
  size_t needed = 0, stack_bytes;
  for (const void* kernel : kernels()) needed = std::max(needed, preload(kernel));
  // A launch that needs a larger stack would wait for the GPU, and then allocate it.
  check_cuda(cudaDeviceGetLimit(&stack_bytes, cudaLimitStackSize), "reading the stack size");
  if (needed <= stack_bytes) return;
  check_cuda(cudaDeviceSetLimit(cudaLimitStackSize, needed), "raising the stack size");
}

}  // namespace jax_ep

// CUDA cannot list a binary's kernels, and a list kept by hand would miss some. But the code that
// nvcc emits announces each one to the function that crt/host_runtime.h declares under this name,
// and the linker's --wrap sends those calls here.
extern "C" {

void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*,
                                   dim3*, dim3*, int*);

void __wrap___cudaRegisterFunction(void** binary, const char* kernel, char* symbol,
                                   const char* name, int thread_limit, uint3* thread, uint3* block,
                                   dim3* block_size, dim3* grid_size, int* warp_size) {
  jax_ep::kernels().push_back(kernel);
  __real___cudaRegisterFunction(binary, kernel, symbol, name, thread_limit, thread, block,
                                block_size, grid_size, warp_size);
}
}
