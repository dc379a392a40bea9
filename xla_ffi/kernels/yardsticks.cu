#include <stdexcept>

#include "xla_ffi/kernels/ptx.cuh"
#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/kernels/yardsticks.h"

namespace jax_ep {
namespace {

constexpr int kNumStages = 4;
constexpr int kMaxFloorRowBytes = 48 << 10;

// One thread per block keeps whole rows in flight, half of the stages loading and half draining.
__global__ void floor_kernel(const char* tokens, char* rows, int num_tokens, int fan_out,
                             int64_t row_bytes) {
  extern __shared__ __align__(128) char stages[];
  __shared__ uint64_t barriers[kNumStages];
  const auto stage = [&](int i) {
    return ptx::shared_address(stages + i % kNumStages * row_bytes);
  };
  const auto barrier = [&](int i) { return ptx::shared_address(&barriers[i % kNumStages]); };
  const auto token = [&](int i) { return int64_t{i} * gridDim.x + blockIdx.x; };
  const uint64_t policy = ptx::evict_normal_policy();
  const auto load = [&](int i) {
    if (token(i) >= num_tokens) return;
    ptx::expect_bytes(barrier(i), row_bytes);
    ptx::bulk_load(stage(i), tokens + token(i) * row_bytes, row_bytes, barrier(i), policy);
  };

  for (int i = 0; i < kNumStages; ++i) ptx::init_barrier(barrier(i));
  ptx::fence_proxy_async_shared();
  for (int i = 0; i < kNumStages / 2; ++i) load(i);
  for (int i = 0; token(i) < num_tokens; ++i) {
    wait_within_rank([&] { return ptx::try_wait(barrier(i), i / kNumStages % 2); });
    for (int copy = 0; copy < fan_out; ++copy) {
      ptx::bulk_store(rows + (token(i) * fan_out + copy) * row_bytes, stage(i), row_bytes, policy);
    }
    ptx::commit_stores();
    ptx::wait_for_stores_to_read<kNumStages / 2>();
    load(i + kNumStages / 2);
  }
  ptx::wait_for_stores_to_complete();
}

__global__ void clock_kernel(uint32_t* now) { *now = now_ns(); }

}  // namespace

void launch_clock(uint32_t* now, cudaStream_t stream) {
  clock_kernel<<<1, 1, 0, stream>>>(now);
  check_cuda(cudaGetLastError(), "launching the clock kernel");
}

void launch_floor(const char* tokens, char* rows, int num_tokens, int fan_out, int64_t row_bytes,
                  int num_sms, cudaStream_t stream) {
  if (!current_device_info().has_bulk_copy || row_bytes % 16 != 0 ||
      row_bytes > kMaxFloorRowBytes) {
    throw std::invalid_argument(
        "the floor kernel needs sm_90 or later, and rows of at most 48 KiB in multiples of 16 "
        "bytes");
  }
  check_cuda(cudaFuncSetAttribute(floor_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                  kNumStages * kMaxFloorRowBytes),
             "raising the floor kernel's shared memory");
  floor_kernel<<<num_sms, 1, kNumStages * row_bytes, stream>>>(tokens, rows, num_tokens, fan_out,
                                                               row_bytes);
  check_cuda(cudaGetLastError(), "launching the floor kernel");
}

}  // namespace jax_ep
