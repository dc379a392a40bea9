// The kernel and its launch. layout.cuh says how it works.
#include <cudaTypedefs.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/matmul/loader.cuh"
#include "xla_ffi/matmul/worker.cuh"
#include "xla_ffi/matmul/writer.cuh"

namespace jax_ep::matmul {
namespace {

// A block starts with 168 for each thread.
constexpr int kWorkerRegisters = 192, kOtherRegisters = 120;

__device__ __forceinline__ void init_barriers(Shared& shared) {
  for (uint64_t& barrier : shared.stage_filled) ptx::init_barrier(barrier, 1);
  for (uint64_t& barrier : shared.stage_freed) {
    ptx::init_barrier(barrier, kClusterSize * kNumWorkerWarps);
  }
  for (uint64_t& barrier : shared.slab_filled) ptx::init_barrier(barrier, 1);
  for (uint64_t& barrier : shared.slab_freed) ptx::init_barrier(barrier, 1);
  for (uint64_t& barrier : shared.tile_filled) ptx::init_barrier(barrier, 1);
  for (uint64_t& barrier : shared.tile_freed) ptx::init_barrier(barrier, TileQueue::kNumTakers);
  // With the meeting that follows, puts this before any arrival or copy, from either block.
  ptx::fence_barrier_init();
}

template <class T, Product kProduct>
__global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(32 * kNumWarps, 1)
    grouped_matmul_kernel(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) char memory[];  // The swizzle repeats every 1024 bytes.
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) init_barriers(shared);
  ptx::meet_cluster_relaxed();

  const int warp = ptx::warp_id();
  if (warp < kNumWorkerWarps) {
    ptx::raise_registers<kWorkerRegisters>();
    multiply_tiles<T, kProduct>(params, shared, warp);
  } else {
    ptx::lower_registers<kOtherRegisters>();
    if (warp == kNumWorkerWarps) {
      load_tiles<kProduct>(params, shared);
    } else {
      write_tiles<T, kProduct>(params, shared, warp - kNumWorkerWarps - 1);
    }
  }
  // A block's shared memory must last for as long as the other block may arrive at its barriers.
  ptx::meet_cluster();
}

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

// Describes [count, height, width], whose matrices start `spacing` rows apart.
CUtensorMap map_matrices(const void* array, uint64_t count, uint64_t height, uint64_t width,
                         uint64_t spacing) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {width, height, count}, strides[] = {2 * width, 2 * width * spacing};
  const cuuint32_t box[] = {kSide, kSide, 1}, steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 3, const_cast<void*>(array), sizes, strides, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("describing a matrix failed with CUresult " + std::to_string(status));
  }
  return map;
}

// See `corner_of_rows`.
CUtensorMap map_rows(const void* array, int num_rows, int width) {
  return map_matrices(array, num_rows, std::min(num_rows, kSide), width, 1);
}

CUtensorMap map_right(const Problem& problem, const void* array) {
  const int depth = problem.depth, width = problem.width;
  if (problem.product == Product::kWeights) return map_rows(array, problem.num_rows, width);
  return problem.product == Product::kOutputs
             ? map_matrices(array, problem.num_groups, depth, width, depth)
             : map_matrices(array, problem.num_groups, width, depth, width);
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

int64_t divide_up(int64_t length, int64_t piece) { return (length + piece - 1) / piece; }

Params prepare(const Problem& problem) {
  Params params{};
  params.problem = problem;
  for (int i = 0; i < 2; ++i) {
    if (problem.left[i])
      params.left[i] = map_rows(problem.left[i], problem.num_rows, problem.depth);
    if (problem.right[i]) params.right[i] = map_right(problem, problem.right[i]);
  }
  params.is_paired = problem.product != Product::kInputs && problem.right[1];
  params.halves[0] = half_of(problem, 0, 0);
  params.halves[1] = params.is_paired ? half_of(problem, 1, 0) : half_of(problem, 0, kHalfWidth);
  params.num_across = divide_up(problem.width, params.is_paired ? kHalfWidth : kTileWidth);
  return params;
}

// Whatever the groups' sizes, there are no more tiles than this.
int64_t most_tiles(const Params& params) {
  const Problem& problem = params.problem;
  const int64_t num_down = problem.product == Product::kWeights
                               ? problem.num_groups * divide_up(problem.depth, kTileHeight)
                               : problem.num_groups + divide_up(problem.num_rows, kTileHeight);
  return num_down * params.num_across;
}

template <class T>
auto kernel_for(Product product) {
  return product == Product::kOutputs  ? grouped_matmul_kernel<T, Product::kOutputs>
         : product == Product::kInputs ? grouped_matmul_kernel<T, Product::kInputs>
                                       : grouped_matmul_kernel<T, Product::kWeights>;
}

}  // namespace

void launch(const Problem& problem, cudaStream_t stream) {
  const Params params = prepare(problem);
  if (most_tiles(params) > INT32_MAX) throw std::invalid_argument("the product is too large");
  const auto kernel = problem.is_float16 ? kernel_for<__half>(problem.product)
                                         : kernel_for<__nv_bfloat16>(problem.product);
  const int room = std::max(current_device_info().num_sms / kClusterSize, 1);
  const int num_clusters = std::min<int64_t>(room, most_tiles(params));
  check_cuda(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, sizeof(Shared)),
      "loading a grouped product's kernel, which needs a Hopper GPU,");
  zero_counter_kernel<<<1, 1, 0, stream>>>(problem.counter);
  kernel<<<num_clusters * kClusterSize, 32 * kNumWarps, sizeof(Shared), stream>>>(params);
  check_cuda(cudaGetLastError(), "launching a grouped product");
}

}  // namespace jax_ep::matmul
