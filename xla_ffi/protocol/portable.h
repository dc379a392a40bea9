// The few primitives in which the protocol is written. On a GPU a worker is a warp of 32 lanes; on
// the host it is a thread, so the same source runs under ThreadSanitizer.
#pragma once

#include <cstdint>

// Most code here runs once for each item, and takes longer to fetch than to run. So loops are
// JAX_EP_ROLLED unless they must keep several loads in flight.
#ifdef __CUDACC__
#define JAX_EP_SHARED __host__ __device__ __forceinline__
#define JAX_EP_WORKER __device__ __forceinline__
#define JAX_EP_COLD inline __device__ __noinline__
#define JAX_EP_LINKED __device__
#define JAX_EP_UNROLL _Pragma("unroll")
#define JAX_EP_ROLLED _Pragma("unroll 1")
#else
#include <chrono>
#include <cstdlib>
#include <thread>
#define JAX_EP_SHARED inline
#define JAX_EP_WORKER inline
#define JAX_EP_COLD inline
#define JAX_EP_LINKED
#define JAX_EP_UNROLL
#define JAX_EP_ROLLED
#endif

// For what is a few instructions within one domain, and many across domains. Inlining those makes
// the network's kernels several times as slow to compile.
#if defined(__CUDACC__) && defined(JAX_EP_WITH_NETWORK)
#define JAX_EP_ROUTED inline __host__ __device__ __noinline__
#define JAX_EP_ROUTED_WORKER JAX_EP_COLD
#else
#define JAX_EP_ROUTED JAX_EP_SHARED
#define JAX_EP_ROUTED_WORKER JAX_EP_WORKER
#endif

namespace jax_ep {

template <class T>
JAX_EP_SHARED constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
JAX_EP_SHARED constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}
template <class T>
JAX_EP_SHARED constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
JAX_EP_SHARED constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
JAX_EP_SHARED constexpr T clamped(T x, T low, T high) {
  return greater(low, lesser(x, high));
}

#ifdef __CUDACC__

// Every function but `lane` must be called by all lanes together.
struct Warp {
  static constexpr int kLanes = 32;
  static constexpr uint32_t kAll = 0xffffffffu;

  static JAX_EP_WORKER int lane() { return threadIdx.x % kLanes; }
  // Also orders the lanes' memory accesses, which lets one lane's release or acquire cover all.
  static JAX_EP_WORKER void sync() { __syncwarp(); }
  static JAX_EP_WORKER uint32_t vote(bool yes) { return __ballot_sync(kAll, yes); }
  static JAX_EP_WORKER uint32_t lanes_holding(int value) { return __match_any_sync(kAll, value); }
  template <class T>
  static JAX_EP_WORKER T from_lane(T value, int source) {
    return __shfl_sync(kAll, value, source);
  }
};

JAX_EP_WORKER int count_bits(uint32_t bits) { return __popc(bits); }

JAX_EP_WORKER uint64_t now_ns() {
  uint64_t ns;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
  return ns;
}
JAX_EP_WORKER void pause() { __nanosleep(64); }
JAX_EP_WORKER void halt() { __trap(); }
JAX_EP_WORKER void scheduling_point() {}

#else

// One lane, unless the program that runs the protocol supplies more.
#ifdef JAX_EP_HOST_LANES
int host_lane();
// Waits for all lanes, and returns what each passed.
const uint64_t* gather_from_lanes(uint64_t value);
#else
#define JAX_EP_HOST_LANES 1
inline int host_lane() { return 0; }
inline const uint64_t* gather_from_lanes(const uint64_t& value) { return &value; }
#endif

struct Warp {
  static constexpr int kLanes = JAX_EP_HOST_LANES;

  static int lane() { return host_lane(); }
  static void sync() { gather_from_lanes(0); }
  static uint32_t vote(bool yes) { return lanes_with(yes, true); }
  static uint32_t lanes_holding(int value) { return lanes_with(value, value); }
  template <class T>
  static T from_lane(T value, int source) {
    return static_cast<T>(gather_from_lanes(value)[source]);
  }

 private:
  static uint32_t lanes_with(uint64_t own, uint64_t wanted) {
    const uint64_t* values = gather_from_lanes(own);
    uint32_t lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane) lanes |= uint32_t{values[lane] == wanted} << lane;
    return lanes;
  }
};

inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }

inline uint64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}
inline void pause() { std::this_thread::yield(); }
inline void halt() { std::abort(); }
// Defined by the program that runs the protocol on the host; the tests delay workers here.
void scheduling_point();

#endif

// Zero if the clock has stepped back.
JAX_EP_WORKER uint64_t ns_since(uint64_t start) { return greater<int64_t>(now_ns() - start, 0); }

JAX_EP_WORKER bool is_first_lane() { return Warp::lane() == 0; }

// How many of the lanes in `mask` come before this one.
JAX_EP_WORKER int lanes_before(uint32_t mask) {
  return count_bits(mask & ((1u << Warp::lane()) - 1));
}

// The sum of `value` over this lane and those before it.
template <class T>
JAX_EP_WORKER T running_sum(T value) {
  JAX_EP_UNROLL
  for (int step = 1; step < Warp::kLanes; step *= 2) {
    const T earlier = Warp::from_lane(value, greater(Warp::lane() - step, 0));
    if (Warp::lane() >= step) value += earlier;
  }
  return value;
}

// The sum of `value` over all lanes, in a fixed order.
template <class T>
JAX_EP_WORKER T warp_sum(T value) {
  JAX_EP_UNROLL
  for (int step = Warp::kLanes / 2; step > 0; step /= 2) {
    value += Warp::from_lane(value, Warp::lane() ^ step);
  }
  return value;
}

inline constexpr uint32_t kMostPolls = 1u << 28;

// Waits for this rank's own work, so that reaching the bound means a broken GPU. If a peer can
// delay that work, the bound must outlast the timeout. Polls are counted and not timed, because a
// descheduled process must not trip it.
template <class Ready, class Count = uint32_t>
JAX_EP_WORKER void wait_within_rank(Ready ready, Count most_polls = kMostPolls) {
  for (Count polls = 0; !ready(); ++polls) {
    if (polls == most_polls) halt();
  }
}

}  // namespace jax_ep
