// Quantises an array in one pass. A block of threads holds 128 x 128 values in its registers.
#include <stdexcept>

#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/matmul/matmul.h"
#include "xla_ffi/matmul/quantize.cuh"

namespace jax_ep::matmul {
namespace {

constexpr int kNumThreads = 256;
constexpr int kRowsAtOnce = kNumThreads / 16, kRowsPerThread = kBlockSide / kRowsAtOnce;

// Eight values, as they are stored.
template <class T>
struct Stored {
  uint4 words[sizeof(T) / 2];

  __device__ Eight widen() const {
    if constexpr (sizeof(T) == 2) {
      return unpack<T>(words[0]);
    } else {
      Eight vector;
      memcpy(&vector, words, sizeof vector);
      return vector;
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kNumThreads, sizeof(T) == 2 ? 4 : 2)
    quantize_kernel(const Quantization job, uint32_t num_down, uint32_t num_across) {
  const uint32_t across = blockIdx.x % num_across, down = blockIdx.x / num_across % num_down;
  const int column = across * kBlockSide + threadIdx.x % 16 * 8;
  const int top = down * kBlockSide + threadIdx.x / 16;
  const int64_t first_row = int64_t{blockIdx.x / num_across / num_down} * job.height + top;
  const auto row_of = [&](int i) { return first_row + i * kRowsAtOnce; };
  const auto is_real = [&](int i) {
    return column < job.width && i * kRowsAtOnce < job.height - top;
  };

  Stored<T> vectors[kRowsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const T* from = static_cast<const T*>(job.array) + row_of(i) * job.width + column;
    if (is_real(i)) vectors[i] = *reinterpret_cast<const Stored<T>*>(from);
  }

  __shared__ uint32_t largest_by_row[kRowsAtOnce];
  if (job.has_square_blocks) {
    uint32_t largest = 0;
#pragma unroll
    for (const Stored<T>& vector : vectors) largest = max(largest, largest_of(vector.widen()));
    largest = largest_in_row(largest, 0);
    if (threadIdx.x % 16 == 0) largest_by_row[threadIdx.x / 16] = largest;
    __syncthreads();
  }

  float scale;
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const Eight vector = vectors[i].widen();
    if (i == 0 || !job.has_square_blocks) {
      const uint32_t own =
          job.has_square_blocks ? largest_by_row[threadIdx.x % 16] : largest_of(vector);
      scale = fp8::scale_for(largest_in_row(own, fp8::kLowestFloor), /*power_of_two=*/false);
      const int64_t index = job.has_square_blocks ? blockIdx.x : row_of(i) * num_across + across;
      const bool leads = (job.has_square_blocks ? threadIdx.x : threadIdx.x % 16) == 0;
      ptx::store_if(leads && is_real(i), job.result.scales + index, scale);
    }
    ptx::store_if(is_real(i),
                  static_cast<char*>(job.result.values) + row_of(i) * job.width + column,
                  to_fp8(vector, scale));
  }
}

}  // namespace

void launch(const Quantization& job, cudaStream_t stream) {
  const int64_t num_down = ceil_div<int64_t>(job.height, kBlockSide);
  const int64_t num_across = ceil_div<int64_t>(job.width, kBlockSide);
  const int64_t num_blocks = job.count * num_down * num_across;
  if (num_blocks > INT32_MAX) throw std::invalid_argument("the array is too large");
  const auto kernel = job.type == Quantization::Type::kBfloat16  ? quantize_kernel<__nv_bfloat16>
                      : job.type == Quantization::Type::kFloat16 ? quantize_kernel<__half>
                                                                 : quantize_kernel<float>;
  kernel<<<num_blocks, kNumThreads, 0, stream>>>(job, num_down, num_across);
  check_cuda(cudaGetLastError(), "launching the kernel that quantises");
}

}  // namespace jax_ep::matmul
