// Repairs the address handles of NVSHMEM's IBGDA plugin. Older versions leave the rate of one
// uninitialised, and on RoCE the kernel refuses most values: "Unable to create ah".
#pragma once

#include <string>

namespace jax_ep::ah_hook {

// Loads the plugin for good and hooks it. Call it before NVSHMEM starts. Throws std::runtime_error,
// and has then changed nothing.
void install(const std::string& plugin_path);

}  // namespace jax_ep::ah_hook
