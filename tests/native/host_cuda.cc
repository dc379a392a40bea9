// Eight pretended GPUs on the host: as much of CUDA and of xla_ffi/kernels as the handlers and the
// runtime use. A stream is a launcher of host_rig.cc.
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "tests/native/rig.h"
#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/kernels/yardsticks.h"
#include "xla_ffi/runtime/network_library.h"
#include "xla_ffi/runtime/preload.h"

namespace {

constexpr int kNumDevices = 8;
constexpr size_t kDeviceBytes = 1 << 30;

// Masks of devices. Access that is enabled stays so, as XLA leaves it.
unsigned isolated, full, mute, enabled[kNumDevices];

std::mutex mutex;
std::map<void*, size_t> allocations;
auto& streams = *new std::map<cudaStream_t, std::unique_ptr<jax_ep::testing::Rig>>;
thread_local int current_device;
thread_local cudaError_t last_error;

bool has(unsigned mask, int device) { return mask >> device & 1; }
cudaError_t fail(cudaError_t error) { return last_error = error; }

}  // namespace

// Devices without peer access, without free memory, and whose handshakes are lost.
extern "C" void host_spoil_devices(unsigned isolated_mask, unsigned full_mask, unsigned mute_mask) {
  isolated = isolated_mask, full = full_mask, mute = mute_mask;
}

extern "C" int host_count_allocations(size_t num_bytes) {
  const std::lock_guard lock(mutex);
  int count = 0;
  for (const auto& allocation : allocations) count += allocation.second == num_bytes;
  return count;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kNumDevices;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kNumDevices) return fail(cudaErrorInvalidDevice);
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* is_possible, int device, int peer) {
  *is_possible = device != peer && !has(isolated, device) && !has(isolated, peer);
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned) {
  if (has(enabled[current_device], peer)) return fail(cudaErrorPeerAccessAlreadyEnabled);
  enabled[current_device] |= 1u << peer;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t num_bytes) {
  if (has(full, current_device) || num_bytes > kDeviceBytes) return fail(cudaErrorMemoryAllocation);
  *memory = aligned_alloc(256, jax_ep::round_up<size_t>(num_bytes, 256));
  memset(*memory, jax_ep::testing::kGarbageByte, num_bytes);
  const std::lock_guard lock(mutex);
  allocations[*memory] = num_bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  const std::lock_guard lock(mutex);
  allocations.erase(memory);
  return cudaFreeHost(memory);
}

cudaError_t cudaHostAlloc(void** memory, size_t num_bytes, unsigned) {
  *memory = malloc(num_bytes);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* memory) {
  free(memory);
  return cudaSuccess;
}

cudaError_t cudaMemset(void* memory, int value, size_t num_bytes) {
  memset(memory, value, num_bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t num_bytes, cudaMemcpyKind) {
  if (num_bytes > 0) memcpy(to, from, num_bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  auto rig = jax_ep::testing::make_rig(1, jax_ep::staging_offset(1));
  *stream = &rig->launcher(0, /*spans_domains=*/false);
  const std::lock_guard lock(mutex);
  streams[*stream] = std::move(rig);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  streams.erase(stream);
  return cudaSuccess;
}

namespace jax_ep {

void check_cuda(cudaError_t status, const char* what) {
  if (status != cudaSuccess) throw std::runtime_error(std::string(what) + " failed");
}

const DeviceInfo& current_device_info() {
  static const DeviceInfo info{/*num_sms=*/3, /*max_shared_bytes=*/0, /*has_bulk_copy=*/false};
  return info;
}

void preload_kernels() {}
void zero_counters(Counters* counters, cudaStream_t) { *counters = {}; }

void StreamLauncher::plan(const PlanArgs& args, int num_sms) { stream_->plan(args, num_sms); }
void StreamLauncher::dispatch(const DispatchArgs& args, int num_sms) {
  stream_->dispatch(args, num_sms);
}
void StreamLauncher::low_latency_dispatch(const LowLatencyArgs& args, int num_sms) {
  stream_->low_latency_dispatch(args, num_sms);
}
void StreamLauncher::combine_grad(const DispatchArgs& args, int num_sms) {
  stream_->combine_grad(args, num_sms);
}
void StreamLauncher::combine(const CombineArgs& args, ElementType type, int num_sms) {
  stream_->combine(args, type, num_sms);
}

// Always on the default stream. Like the real one, it trips over an error that was left behind.
void StreamLauncher::handshake(const HandshakeArgs& args) {
  check_cuda(cudaGetLastError(), "launching the handshake");
  if (!args.listens && has(mute, current_device)) return;
  testing::make_rig(1, staging_offset(1))->launcher(0, /*spans_domains=*/false).handshake(args);
}

std::unique_ptr<Launcher> network_library::launcher(cudaStream_t stream) {
  return std::make_unique<StreamLauncher>(stream);
}

void launch_floor(const char*, char*, int, int, int64_t, int, cudaStream_t) {
  throw std::logic_error("the benchmarks' kernels need a GPU");
}
void launch_clock(uint32_t*, cudaStream_t) {
  throw std::logic_error("the benchmarks' kernels need a GPU");
}

}  // namespace jax_ep
