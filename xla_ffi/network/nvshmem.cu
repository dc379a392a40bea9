// protocol/network.h on NVSHMEM's device API. A process is a PE, and the workspace is symmetric.
#include <nvshmem.h>
#include <nvshmemx.h>

#include "xla_ffi/protocol/network.h"

namespace jax_ep::network {

// Whether this GPU's threads see a NIC's writes in the order in which they arrived.
__device__ int gpu_orders_writes = 0;

extern "C" __attribute__((visibility("default"))) cudaError_t jax_ep_prepare_network() {
  int device, ordering;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  if (cudaDeviceGetAttribute(&ordering, cudaDevAttrGPUDirectRDMAWritesOrdering, device)) {
    (void)cudaGetLastError();
    return cudaSuccess;  // The default is right on any GPU.
  }
  const int is_ordered = ordering >= cudaGPUDirectRDMAWritesOrderingOwner;
  if (const cudaError_t error = cudaMemcpyToSymbol(gpu_orders_writes, &is_ordered, sizeof(int))) {
    return error;
  }
  return cudaStreamSynchronize(nullptr);
}

// NVSHMEM's proxy may send the flag as a plain write, which stays behind the data only in memory
// without relaxed ordering. jax_ep/runtime/rdma_plan.py sees to that.
//
// NVSHMEM picks the QP by the calling warp, and any worker may draw the item that sends a parcel,
// so the parcels to one peer spread over all of its QPs.
__device__ void put(Port port, int process, int64_t to, const char* from, int64_t num_bytes,
                    int64_t flag, uint64_t value) {
  __threadfence_system();  // What this lane wrote or acquired, before the NIC reads it.
  __syncwarp();
  nvshmemx_putmem_signal_nbi_warp(port.workspace + to, from, num_bytes,
                                  reinterpret_cast<uint64_t*>(port.workspace + flag), value,
                                  NVSHMEM_SIGNAL_SET, process);
}

__device__ void signal(Port port, int process, int64_t flag, uint64_t value) {
  // Where NVSHMEM has mapped the peer, its signal is a bare store. A receipt must not overtake the
  // load that saw the peer's flag.
  __threadfence_system();
  nvshmemx_signal_op(reinterpret_cast<uint64_t*>(port.workspace + flag), value, NVSHMEM_SIGNAL_SET,
                     process);
}

// A test that succeeds gives the same consistency as NVSHMEM's waits, which have no bound. It is a
// fence and then, without GDRCopy or on aarch64, a round trip to the proxy thread, which flushes
// the NIC's writes. A GPU that orders them needs only the fence, between the flag and the data.
__device__ void accept(uint64_t* flag, uint64_t value) {
  if (gpu_orders_writes) {
    __threadfence();
  } else {
    nvshmem_uint64_test(flag, NVSHMEM_CMP_EQ, value);
  }
}

}  // namespace jax_ep::network
