#include "xla_ffi/runtime/ah_hook.h"

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "xla_ffi/runtime/jump_slot.h"

namespace jax_ep::ah_hook {
namespace {

constexpr int kStaticRate = 28;  // Its offset in libibverbs' `struct ibv_ah_attr`.
constexpr uint8_t kFullRate = 0;

using CreateAh = void* (*)(void* protection_domain, uint8_t* attributes);
std::atomic<CreateAh> original;

// Edits the caller's own copy, because the plugin goes on to connect a QP with it.
void* create_ah(void* protection_domain, uint8_t* attributes) {
  attributes[kStaticRate] = kFullRate;
  return original.load()(protection_domain, attributes);
}

// The plugin does not link to libibverbs, but looks its functions up when it starts.
void* look_up(void* library, const char* name) {
  void* symbol = dlsym(library, name);
  if (symbol == nullptr || strcmp(name, "ibv_create_ah") != 0) return symbol;
  original = reinterpret_cast<CreateAh>(symbol);
  return reinterpret_cast<void*>(&create_ah);
}

}  // namespace

void install(const std::string& plugin_path) {
  std::unique_ptr<void, int (*)(void*)> plugin(dlopen(plugin_path.c_str(), RTLD_NOW), dlclose);
  if (plugin == nullptr) throw std::runtime_error(dlerror());
  JumpSlot(plugin.get(), "dlsym").redirect(reinterpret_cast<void*>(&look_up));
  (void)plugin.release();
}

}  // namespace jax_ep::ah_hook
