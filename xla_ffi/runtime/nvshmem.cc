#include "xla_ffi/runtime/nvshmem.h"

#include <dlfcn.h>
#include <nvshmem_host.h>

#include <cstring>
#include <stdexcept>

#include "xla_ffi/runtime/recovery.h"
#include "xla_ffi/runtime/workspace.h"

// The function of this name in the loaded library, with the type that the header declares.
#define JAX_EP_NVSHMEM(name) reinterpret_cast<decltype(&name)>(find(#name))

namespace jax_ep::nvshmem {
namespace {

void* library = nullptr;

void* find(const char* name) {
  void* symbol = library == nullptr ? nullptr : dlsym(library, name);
  if (symbol == nullptr) throw std::runtime_error(std::string("NVSHMEM lacks ") + name);
  return symbol;
}

void check(int status, const char* what) {
  if (status == 0) return;
  throw std::runtime_error(std::string("NVSHMEM failed to ") + what + " (status " +
                           std::to_string(status) + "); NVSHMEM_DEBUG=INFO gives the details");
}

std::string name_version(int major, int minor, int patch) {
  return std::to_string(major) + "." + std::to_string(minor) + "." + std::to_string(patch);
}

// Returns where each of the job's workspaces is mapped here, or null where it is not.
std::vector<char*> allocate(int process, const std::vector<int>& world, int num_processes,
                            int64_t num_workspace_bytes) {
  void* own = JAX_EP_NVSHMEM(nvshmem_align)(kStagingAlignment, num_workspace_bytes);
  if (own == nullptr) {
    throw std::runtime_error(
        "NVSHMEM could not allocate the workspace of " + std::to_string(num_workspace_bytes) +
        " bytes, which lies outside XLA's memory pool. Lower workspace_bytes or "
        "XLA_PYTHON_CLIENT_MEM_FRACTION");
  }
  std::vector<char*> workspaces(num_processes);
  for (size_t pe = 0; pe < world.size(); ++pe) {
    void* mapped = world[pe] == process ? own : JAX_EP_NVSHMEM(nvshmem_ptr)(own, pe);
    workspaces.at(world[pe]) = static_cast<char*>(mapped);
  }
  return workspaces;
}

class Nvshmem : public Recovery {
 public:
  using Recovery::Recovery;

  // It does not wait for the GPU, whose queue may never drain after a failure. NVSHMEM keeps the
  // memory for the next `allocate`.
  void close(const std::vector<Member>& all, bool all_are_well) override {
    forget_failure();
    on_gpu(members[0].ordinal, [&] {
      for (const Member& member : all) close_endpoint(member.endpoint);
      if (all_are_well) JAX_EP_NVSHMEM(nvshmem_free)(members[0].endpoint.port().workspace);
    });
  }
};

}  // namespace

std::string built_version() {
  return name_version(NVSHMEM_VENDOR_MAJOR_VERSION, NVSHMEM_VENDOR_MINOR_VERSION,
                      NVSHMEM_VENDOR_PATCH_VERSION);
}

std::string load(const std::string& path) {
  if (library == nullptr) library = dlopen(path.c_str(), RTLD_NOW | RTLD_GLOBAL);
  if (library == nullptr) throw std::runtime_error(dlerror());
  int major, minor, patch;
  JAX_EP_NVSHMEM(nvshmemx_vendor_get_version_info)(&major, &minor, &patch);
  const std::string version = name_version(major, minor, patch);
  // A library accepts the structures of its own version and of earlier ones.
  if (major != NVSHMEM_VENDOR_MAJOR_VERSION || minor < NVSHMEM_VENDOR_MINOR_VERSION) {
    throw std::runtime_error("NVSHMEM " + version + " is loaded, but this build needs " +
                             std::to_string(NVSHMEM_VENDOR_MAJOR_VERSION) + "." +
                             std::to_string(NVSHMEM_VENDOR_MINOR_VERSION) + " or a later " +
                             std::to_string(NVSHMEM_VENDOR_MAJOR_VERSION) + ".x");
  }
  return version;
}

std::string path() {
  Dl_info info;
  return dladdr(find("nvshmem_ptr"), &info) != 0 ? info.dli_fname : "";
}

std::string unique_id() {
  nvshmemx_uniqueid_t id = NVSHMEMX_UNIQUEID_INITIALIZER;
  check(JAX_EP_NVSHMEM(nvshmemx_get_uniqueid)(&id), "make a unique id");
  return {reinterpret_cast<const char*>(&id), sizeof id};
}

void start(const std::string& unique_id, int pe, int num_pes) {
  // NVSHMEM is handed a pointer to it, and does not say for how long it keeps that.
  static nvshmemx_uniqueid_t id;
  if (unique_id.size() != sizeof id) throw std::invalid_argument("not an NVSHMEM unique id");
  memcpy(&id, unique_id.data(), sizeof id);
  nvshmemx_init_attr_t attributes = NVSHMEMX_INIT_ATTR_INITIALIZER;
  check(JAX_EP_NVSHMEM(nvshmemx_set_attr_uniqueid_args)(pe, num_pes, &id, &attributes),
        "accept the unique id");
  check(JAX_EP_NVSHMEM(nvshmemx_hostlib_init_attr)(NVSHMEMX_INIT_WITH_UNIQUEID, &attributes),
        "start");
  if (JAX_EP_NVSHMEM(nvshmemx_init_status)() < NVSHMEM_STATUS_IS_INITIALIZED) {
    throw std::runtime_error("NVSHMEM found its peers but did not start on this GPU");
  }
}

std::vector<int> connect(int ordinal, int process, const std::vector<int>& world, int num_processes,
                         int64_t num_region_bytes, int num_regions) {
  on_gpu(ordinal, [&] {
    session::open([&] {
      const auto workspaces =
          allocate(process, world, num_processes, num_region_bytes * num_regions);
      return std::make_unique<Nvshmem>(
          open_regions(ordinal, process, workspaces, num_region_bytes, num_regions));
    });
  });
  return session::transport().endpoint(ordinal).mapped();
}

void attach(void* module) {
  check(JAX_EP_NVSHMEM(nvshmemx_cumodule_init)(static_cast<CUmodule>(module)),
        "accept the kernels that span NVLink domains");
}

}  // namespace jax_ep::nvshmem
