#include "xla_ffi/kernels/copy_mover.cuh"
#include "xla_ffi/kernels/launch.cuh"

namespace jax_ep {
namespace {

// The planner's tables follow the movers' storage.
template <class Reader>
__global__ void __launch_bounds__(Reader::kNumWarps* Warp::kLanes, 1)
    low_latency_kernel(const __grid_constant__ LowLatencyArgs args) {
  if constexpr (Reader::kIsCompiled) {
    auto* storages = shared_memory_at<WarpStorage<Reader>>(kHeaderBytes);
    auto* tables = reinterpret_cast<int32_t*>(storages + blockDim.x / Warp::kLanes);
    auto& storage = storages[warp_in_block()];
    CopyMover<Reader> mover(storage.reader);
    Worker worker = start_worker(args.call);
    int32_t* table = tables + warp_in_block() * args.routing.num_local_experts;
    LowLatencyDispatcher(args, worker, mover, storage.batch, table).run();
  } else {
    __trap();
  }
}

template <class Reader>
void launch_low_latency(const LowLatencyArgs& args, int num_sms, cudaStream_t stream) {
  const int bytes_per_warp =
      sizeof(WarpStorage<Reader>) + args.routing.num_local_experts * sizeof(int32_t);
  launch(low_latency_kernel<Reader>, args, num_sms,
         lesser(warps_for<Reader>(args.pass), warps_that_fit(bytes_per_warp)), bytes_per_warp,
         stream);
}

}  // namespace

void StreamLauncher::low_latency_dispatch(const LowLatencyArgs& args, int num_sms) {
  if (device_has_ring()) {
    launch_low_latency<RingReader>(args, num_sms, stream_);
  } else {
    launch_low_latency<DirectReader<uint4>>(args, num_sms, stream_);
  }
}

}  // namespace jax_ep
