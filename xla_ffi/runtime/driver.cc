#include "xla_ffi/runtime/driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <cstring>
#include <optional>
#include <stdexcept>

// Calls the driver's function of this name, with the type that the header declares. The extension
// must import without a driver, so it is not linked to one.
#define JAX_EP_DRIVER(name, ...) \
  check(reinterpret_cast<decltype(&name)>(find(#name))(__VA_ARGS__), #name)

namespace jax_ep::driver {
namespace {

std::optional<CUmemGenericAllocationHandle> exported;

void* find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* symbol = library == nullptr ? nullptr : dlsym(library, name);
  if (symbol == nullptr) throw std::runtime_error(std::string("no CUDA driver has ") + name);
  return symbol;
}

void check(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  reinterpret_cast<decltype(&cuGetErrorName)>(find("cuGetErrorName"))(status, &name);
  throw std::runtime_error(std::string(call) + " gave " +
                           (name == nullptr ? std::to_string(status) : name));
}

CUdevice device_at(int ordinal) {
  CUdevice device;
  JAX_EP_DRIVER(cuInit, 0);
  JAX_EP_DRIVER(cuDeviceGet, &device, ordinal);
  return device;
}

}  // namespace

bool supports_dma_buf(int ordinal) {
  int is_supported = 0;
  JAX_EP_DRIVER(cuDeviceGetAttribute, &is_supported, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED,
                device_at(ordinal));
  return is_supported != 0;
}

std::string export_fabric_memory(int ordinal) {
  release_fabric_memory();
  CUmemAllocationProp properties = {};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_FABRIC;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device_at(ordinal);
  size_t num_bytes;
  JAX_EP_DRIVER(cuMemGetAllocationGranularity, &num_bytes, &properties,
                CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  CUmemGenericAllocationHandle memory;
  JAX_EP_DRIVER(cuMemCreate, &memory, num_bytes, &properties, 0);
  exported = memory;
  CUmemFabricHandle handle;
  JAX_EP_DRIVER(cuMemExportToShareableHandle, &handle, memory, CU_MEM_HANDLE_TYPE_FABRIC, 0);
  return {reinterpret_cast<const char*>(&handle), sizeof handle};
}

void import_fabric_memory(const std::string& bytes) {
  CUmemFabricHandle handle;
  if (bytes.size() != sizeof handle) throw std::invalid_argument("not a fabric handle");
  memcpy(&handle, bytes.data(), sizeof handle);
  CUmemGenericAllocationHandle memory;
  JAX_EP_DRIVER(cuMemImportFromShareableHandle, &memory, &handle, CU_MEM_HANDLE_TYPE_FABRIC);
  JAX_EP_DRIVER(cuMemRelease, memory);
}

void release_fabric_memory() {
  if (!exported) return;
  const CUmemGenericAllocationHandle memory = *exported;
  exported.reset();
  JAX_EP_DRIVER(cuMemRelease, memory);
}

}  // namespace jax_ep::driver
