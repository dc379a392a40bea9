// The form in which tokens travel.
#pragma once

#include <cstdint>

namespace jax_ep {

enum class ElementType { kBytes, kBfloat16, kFloat16, kFloat32, kFloat64 };

// The values match jax_ep/backends/interface.py.
enum class Encoding : int32_t {
  kExact,
  kFp8,            // E4M3 values, and a float32 scale for each group of channels.
  kPowerOfTwoFp8,  // The same, with scales rounded up to a power of two.
  kThroughFp8,     // As kFp8 on the way, but rows arrive in the tokens' own type.
};

inline constexpr int kFp8GroupChannels = 128;

struct Wire {
  Encoding encoding;
  ElementType type;  // Of the tokens. kBytes if they are only copied.
};

}  // namespace jax_ep
