#include <cudaTypedefs.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/matmul/launch.h"

namespace jax_ep::matmul {
namespace {

__global__ void zero_counter_kernel(uint32_t* counter) { *counter = 0; }

// The extension does not link the driver, so that it loads on machines without one.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                              cudaEnableDefault),
             "finding cuTensorMapEncodeTiled");
  if (!function) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

Half half_of(const Problem& problem, int which, int offset) {
  const auto advance = [&](void* array, int value_bytes) -> void* {
    return array ? static_cast<char*>(array) + offset * value_bytes : nullptr;
  };
  const float* bias = problem.biases[which];
  return {offset, problem.width - offset, bias ? bias + offset : nullptr,
          advance(problem.results[which], problem.has_float32_results ? 4 : 2),
          advance(problem.activated, 2)};
}

// Whatever the groups' sizes, there are no more tiles than this.
int64_t most_tiles(const Params& params, int tile_height) {
  const Problem& problem = params.problem;
  const int64_t num_down =
      problem.product == Product::kWeights
          ? problem.num_groups * ceil_div<int64_t>(problem.depth, tile_height)
          : problem.num_groups + ceil_div<int64_t>(problem.num_rows, tile_height);
  return num_down * params.num_across;
}

// A turn on a shared SM must outweigh a cluster's start. Turns that find no tile cost time too.
constexpr int64_t kLeastTermsPerTurn = 4096, kMostTurns = 48;

// A running block never gives way to another kernel. So on shared SMs, clusters take short turns.
// Returns the number of all clusters.
int divide_turns(Params& params, int64_t num_tiles) {
  const Problem& problem = params.problem;
  const int room = std::max(current_device_info().num_sms / kClusterSize, 1);
  const int64_t num_terms = problem.product == Product::kWeights
                                ? ceil_div<int64_t>(problem.num_rows, problem.num_groups)
                                : int64_t{problem.depth} * (problem.left[1] ? 2 : 1);
  params.tiles_per_turn =
      std::max(ceil_div(kLeastTermsPerTurn, num_terms), ceil_div(num_tiles, room * kMostTurns));
  const int num_turns = ceil_div(num_tiles, int64_t{room} * params.tiles_per_turn);
  const int num_shared =
      num_turns > 1 ? std::min(ceil_div(problem.num_shared_sms, kClusterSize), room / 2) : 0;
  const int num_lasting = std::min<int64_t>(room - num_shared, num_tiles);
  params.num_lasting_blocks = num_lasting * kClusterSize;
  return num_lasting + num_shared * num_turns;
}

}  // namespace

CUtensorMap map_matrices(const void* array, int value_bytes, Extents extents, int spacing,
                         int box_height) {
  static const auto encode = find_encoder();
  const cuuint64_t count = extents.count, height = extents.height, width = extents.width;
  const cuuint64_t sizes[] = {width, height, count};
  const cuuint64_t strides[] = {width * value_bytes, width * value_bytes * spacing};
  const cuuint32_t box[] = {128u / value_bytes, static_cast<cuuint32_t>(box_height), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const auto type =
      value_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const CUresult status =
      encode(&map, type, 3, const_cast<void*>(array), sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("describing a matrix failed with CUresult " + std::to_string(status));
  }
  return map;
}

void launch_tiles(void (*kernel)(Params), Params params, int tile_height, int shared_bytes,
                  cudaStream_t stream) {
  const int64_t num_tiles = most_tiles(params, tile_height);
  if (num_tiles > INT32_MAX) throw std::invalid_argument("the product is too large");
  const int num_clusters = divide_turns(params, num_tiles);
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes),
      "loading a grouped product's kernel, which needs a Hopper GPU,");
  zero_counter_kernel<<<1, 1, 0, stream>>>(params.problem.counter);
  kernel<<<num_clusters * kClusterSize, 32 * kNumWarps, shared_bytes, stream>>>(params);
  check_cuda(cudaGetLastError(), "launching a grouped product");
}

void launch(const Problem& problem, cudaStream_t stream) {
  Params params{};
  params.problem = problem;
  params.is_paired = problem.product != Product::kInputs && problem.right[1];
  params.halves[0] = half_of(problem, 0, 0);
  params.halves[1] = params.is_paired ? half_of(problem, 1, 0) : half_of(problem, 0, kHalfWidth);
  params.num_across = ceil_div<int64_t>(problem.width, params.is_paired ? kHalfWidth : kTileWidth);
  problem.right_scales[0] ? launch_scaled(params, stream) : launch_unscaled(params, stream);
}

}  // namespace jax_ep::matmul
