// Named wrappers for PTX: mostly that of bulk copies, which sm_90 introduced.
#pragma once

#include <cstdint>

#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define JAX_EP_HAS_BULK_COPY 1
#define JAX_EP_BULK_ASM(...) asm volatile(__VA_ARGS__)
#else
#define JAX_EP_HAS_BULK_COPY 0
#define JAX_EP_BULK_ASM(...) __trap()
#endif

namespace jax_ep::ptx {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void prefetch_to_l2(const void* pointer) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(pointer));
}

__device__ __forceinline__ float approximate_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// How long L2 should keep what a copy touches.
__device__ __forceinline__ uint64_t evict_first_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
__device__ __forceinline__ uint64_t evict_normal_policy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void init_barrier(uint32_t barrier) {
  JAX_EP_BULK_ASM("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
}

// Whether the barrier has left the phase with this parity. Sleeps for a while if it has not.
__device__ __forceinline__ bool try_wait(uint32_t barrier, uint32_t parity) {
  uint32_t done = 0;
  JAX_EP_BULK_ASM(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; "
      "}" : "=r"(done) : "r"(barrier),
      "r"(parity) : "memory");
  return done;
}

// The barrier's phase ends when loads of so many bytes have landed.
__device__ __forceinline__ void expect_bytes(uint32_t barrier, uint32_t num_bytes) {
  JAX_EP_BULK_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                  "r"(num_bytes) : "memory");
}

// Global to shared.
__device__ __forceinline__ void bulk_load(uint32_t to, const void* from, uint32_t num_bytes,
                                          uint32_t barrier, uint64_t policy) {
  JAX_EP_BULK_ASM(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], %4;" ::"r"(to),
      "l"(from), "r"(num_bytes), "r"(barrier), "l"(policy) : "memory");
}

// Shared to global, as part of this thread's open group of stores.
__device__ __forceinline__ void bulk_store(void* to, uint32_t from, uint32_t num_bytes,
                                           uint64_t policy) {
  JAX_EP_BULK_ASM(
      "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(to),
      "r"(from), "r"(num_bytes), "l"(policy) : "memory");
}

__device__ __forceinline__ void commit_stores() {
  JAX_EP_BULK_ASM("cp.async.bulk.commit_group;" :: : "memory");
}

// Until all but the newest `kPending` groups have read their source. They may not have written yet.
template <int kPending>
__device__ __forceinline__ void wait_for_stores_to_read() {
  JAX_EP_BULK_ASM("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void wait_for_stores_to_complete() {
  JAX_EP_BULK_ASM("cp.async.bulk.wait_group 0;" :: : "memory");
}

// Bulk copies run in the async proxy, which ordinary fences and barriers do not order. These do.
__device__ __forceinline__ void fence_proxy_async_shared() {
  JAX_EP_BULK_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}
__device__ __forceinline__ void fence_proxy_async_global() {
  JAX_EP_BULK_ASM("fence.proxy.async.global;" :: : "memory");
}

}  // namespace jax_ep::ptx
