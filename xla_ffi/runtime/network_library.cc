#include "xla_ffi/runtime/network_library.h"

#include <dlfcn.h>

#include <atomic>
#include <stdexcept>

#include "xla_ffi/kernels/stream_launcher.h"

namespace jax_ep::network_library {
namespace {

std::atomic<Launcher* (*)(cudaStream_t)> new_launcher;
cudaError_t (*find_kernel)(cudaFunction_t*);
std::string loaded_path;

// Libraries stay loaded for good.
template <class Function>
Function find(const char* path, const char* name) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* symbol = library == nullptr ? nullptr : dlsym(library, name);
  if (symbol == nullptr) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function>(symbol);
}

void check_loaded() {
  if (new_launcher != nullptr) return;
  throw std::runtime_error(
      "this program spans NVLink domains, and jax_ep.initialize() has not connected any");
}

}  // namespace

void load(const std::string& path) {
  if (new_launcher != nullptr) return;
  loaded_path = path;
  find_kernel = find<decltype(find_kernel)>(path.c_str(), "jax_ep_find_kernel");
  new_launcher = find<Launcher* (*)(cudaStream_t)>(path.c_str(), "jax_ep_new_launcher");
}

void* module() {
  check_loaded();
  cudaFunction_t kernel;
  check_cuda(find_kernel(&kernel), "loading the kernels that span NVLink domains");
  void* module;
  const auto get_module = find<int (*)(void**, cudaFunction_t)>("libcuda.so.1", "cuFuncGetModule");
  if (const int status = get_module(&module, kernel)) {
    throw std::runtime_error("cuFuncGetModule failed with status " + std::to_string(status));
  }
  return module;
}

void prepare() {
  check_loaded();
  check_cuda(find<cudaError_t (*)()>(loaded_path.c_str(), "jax_ep_prepare_network")(),
             "preparing the kernels that span NVLink domains");
}

std::unique_ptr<Launcher> launcher(cudaStream_t stream) {
  check_loaded();
  return std::unique_ptr<Launcher>(new_launcher.load()(stream));
}

}  // namespace jax_ep::network_library
