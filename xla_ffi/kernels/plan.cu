#include "xla_ffi/kernels/launch.cuh"

namespace jax_ep {
namespace {

#ifdef JAX_EP_WITH_NETWORK
constexpr int kMaxWarps = 16;  // Leaves each thread the registers that CMakeLists.txt allows.
#else
constexpr int kMaxWarps = 32;
#endif

__global__ void __launch_bounds__(kMaxWarps* Warp::kLanes, 1)
    plan_kernel(const __grid_constant__ PlanArgs args) {
  int32_t* table =
      shared_memory_at<int32_t>(kHeaderBytes) + warp_in_block() * args.routing.num_local_experts;
  Worker worker = start_worker(args.call);
  Planner(args, worker, table).run();
}

}  // namespace

// A plan is bound by latency, so it gets a warp for each item of its widest phase, over as many SMs
// as it may use.
void StreamLauncher::plan(const PlanArgs& args, int num_sms) {
  const PlanCounts& counts = args.planning.counts;
  const int num_sharing = args.call.group.size > 1 ? 2 + counts.num_segments : 0;
  const int num_items = counts.num_rows() + num_sharing;
  const int table_bytes = args.routing.num_local_experts * sizeof(int32_t);
  const int num_warps =
      lesser(ceil_div(num_items, num_sms), lesser(kMaxWarps, warps_that_fit(table_bytes)));
  launch(plan_kernel, args, lesser(num_sms, num_items), num_warps, table_bytes, stream_);
}

}  // namespace jax_ep
