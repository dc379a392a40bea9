// The XLA FFI targets. jax_ep/backends/cuda.py emits the calls.
#pragma once

#include <string>
#include <vector>

#include "xla/ffi/api/c_api.h"

namespace jax_ep {

struct FfiTarget {
  std::string name;
  XLA_FFI_Handler* initialize;  // May be null.
  XLA_FFI_Handler* execute;
};

std::vector<FfiTarget> ffi_targets();

// Those that jax_ep/matmul/hopper.py calls.
std::vector<FfiTarget> matmul_targets();

}  // namespace jax_ep
