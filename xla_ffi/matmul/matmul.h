// The grouped matrix products for Hopper, on 16-bit floats or block-scaled FP8, with float32 sums.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jax_ep::matmul {

// With M rows in G groups, and all arrays dense and in row-major order:
enum class Product {
  kOutputs,  // left [M, depth] times right [G, depth, width] gives [M, width].
  kInputs,   // left [M, depth] times the transposes of right [G, width, depth] gives [M, width].
  kWeights,  // The transpose of left [M, depth] times right [M, width] gives [G, depth, width].
};

// In the order of `NAMED` in jax_ep/matmul/activations.py. The first three have a gate.
enum class Activation { kSwiglu, kGeglu, kSwigluOai, kGelu, kRelu2, kNone };

constexpr bool has_gate(Activation activation) { return activation < Activation::kGelu; }

// The columns of a tile.
constexpr int kTileWidth = 256;

// The side of the blocks that share a scale: 1 x 128 in rows, and 128 x 128 in matrices.
constexpr int kBlockSide = 128;

struct Quantized {
  void* values;  // E4M3.
  float* scales;
};

// Where there are two of an array, the second may be null. Given both, kInputs adds the two
// products, and the others multiply one left by each right. A gate comes first.
struct Problem {
  Product product;
  bool is_float16;
  int num_rows, num_groups;
  int depth, width;       // Multiples of 8, or of 16 with scales.
  const int32_t* bounds;  // [G + 1], ascending, from 0 to M at most. Group g starts at bounds[g].
  const void* left[2];
  const void* right[2];
  // A factor with scales is in E4M3. The left has them only if the right does, and then all other
  // 16-bit arrays are bfloat16. kWeights takes none.
  const float* left_scales[2];
  const float* right_scales[2];
  const float* biases[2];  // [G, width] or null, for kOutputs.
  void* results[2];
  bool has_float32_results;  // Only without an activation.
  bool zero_tail;            // Likewise.
  uint32_t* counter;         // Scratch memory.
  int num_shared_sms;        // These are freed now and then, for a more urgent stream to take.

  // With kOutputs, `activated` gets the activation of the results, which may then be null.
  // With kInputs, the product u is not stored. Let a be the activation of `preactivations`, and w a
  // row's weight. The results are the gradients of w <u, a> for the preactivations, and may take
  // their place. `activated` gets w a, and `dots` each tile's share of <u, a>.
  Activation activation = Activation::kNone;
  void* activated;
  const void* preactivations[2];
  const float* row_weights;  // [M]
  float* dots;               // [ceil(width / kTileWidth), M]
  // If the left has scales, kOutputs stores the unrounded activation in the first of these instead,
  // and kInputs also stores its results in them.
  Quantized quantized[2];
};

// Allocates nothing and never waits, so it can be captured in a graph. Throws if CUDA refuses.
void launch(const Problem& problem, cudaStream_t stream);

// [count, height, width] becomes `result`, with the bits of jax_ep/backends/fp8.py and its lowest
// floor.
struct Quantization {
  enum class Type { kBfloat16, kFloat16, kFloat32 } type;
  const void* array;
  int64_t count;
  int height, width;  // The width is a multiple of 8.
  bool has_square_blocks;
  Quantized result;
};

void launch(const Quantization& quantization, cudaStream_t stream);

}  // namespace jax_ep::matmul
