// The host's side of an operation: cutting it into launches, and signing them.
#pragma once

#include <cstdint>
#include <vector>

#include "xla_ffi/protocol/combine.h"
#include "xla_ffi/protocol/handshake.h"
#include "xla_ffi/protocol/low_latency.h"
#include "xla_ffi/protocol/tuning.h"

namespace jax_ep {

// Runs one launch of a protocol, asynchronously and after all earlier ones: on a CUDA stream, or in
// the tests on threads. In a group of one, it zeroes `call.counters` first.
class Launcher {
 public:
  virtual ~Launcher() = default;
  virtual void plan(const PlanArgs& args, int num_sms) = 0;
  virtual void dispatch(const DispatchArgs& args, int num_sms) = 0;
  virtual void low_latency_dispatch(const LowLatencyArgs& args, int num_sms) = 0;
  virtual void combine_grad(const DispatchArgs& args, int num_sms) = 0;
  virtual void combine(const CombineArgs& args, ElementType type, int num_sms) = 0;
  virtual void handshake(const HandshakeArgs& args) = 0;
};

// What all operations are given. `scratch` holds `scratch_bytes` of the rank's own memory.
struct Context {
  Launcher& launcher;
  const Group& group;
  Tuning tuning;
  int64_t call_site;  // Tells apart operations that look alike. Equal on all ranks.
  char* scratch;
};

// Sets `wire`, `payloads` and `num_arrays`, for arrays whose rows are contiguous. With
// FP8 there is one of `tokens`, and `rows` are the values and the scales, or the restored values.
void set_payloads(DispatchArgs& args, Wire wire, const std::vector<Rows>& tokens,
                  const std::vector<Rows>& rows);

// Each fills in `args.call` and `args.pass`, and launches once or more. A combine that goes
// `directly` bypasses the gateways.
void run_plan(const Context& context, PlanArgs args);
void run_dispatch(const Context& context, DispatchArgs args);
void run_low_latency_dispatch(const Context& context, LowLatencyArgs args);
void run_combine_grad(const Context& context, DispatchArgs args);
void run_combine(const Context& context, CombineArgs args, ElementType type, bool directly);

}  // namespace jax_ep
