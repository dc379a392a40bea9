#include "xla_ffi/handlers/handlers.h"

#include "xla_ffi/handlers/invocation.h"
#include "xla_ffi/kernels/yardsticks.h"

namespace jax_ep {
namespace {

// Every operation that does not plan takes the plan's tables first.
constexpr int kNumTables = 4;

Routing routing_from_arguments(const Invocation& call) {
  return routing_of([&](int i) { return call.argument(i); }, call.attribute("capacity"));
}

Routing routing_from_results(const Invocation& call) {
  return routing_of([&](int i) { return call.result(i); }, call.attribute("capacity"));
}

Planning planning_of(const Invocation& call) {
  return {call.input<int32_t>(0), static_cast<int>(call.attribute("alignment")),
          call.output<int32_t>(kNumTables), call.output<int32_t>(kNumTables + 1),
          /*scratch=*/nullptr};
}

DispatchArgs dispatch_args(const Invocation& call, const Routing& routing, Wire wire,
                           const std::vector<Rows>& tokens, const std::vector<Rows>& rows) {
  DispatchArgs args{};
  args.routing = routing;
  args.has_padding = call.attribute("alignment") > 1;
  args.zero_tail = call.attribute("zero_tail");
  load_cargo(args, wire, tokens, rows);
  return args;
}

// For a call whose last arguments are tokens, and whose last results are their rows.
DispatchArgs forward_args(const Invocation& call, const Routing& routing, int first_argument,
                          int first_result) {
  const auto encoding = static_cast<Encoding>(call.attribute("encoding"));
  const Wire wire{encoding, encoding == Encoding::kExact
                                ? ElementType::kBytes
                                : element_type(call.argument(first_argument))};
  std::vector<Rows> tokens, rows;
  for (size_t i = first_argument; i < call.num_arguments(); ++i)
    tokens.push_back(rows_of(call.argument(i)));
  for (size_t i = first_result; i < call.num_results(); ++i)
    rows.push_back(rows_of(call.result(i)));
  return dispatch_args(call, routing, wire, tokens, rows);
}

// (expert_ids) -> (tables, num_dropped, num_invalid)
void plan(Invocation& call) {
  run_plan(call.context(), {{}, routing_from_results(call), planning_of(call)});
}

// (tables, tokens...) -> (rows...)
void dispatch(Invocation& call) {
  run_dispatch(call.context(), forward_args(call, routing_from_arguments(call), kNumTables, 0));
}

// (expert_ids, tokens...) -> (tables, num_dropped, num_invalid, rows...)
void low_latency_dispatch(Invocation& call) {
  const DispatchArgs args = forward_args(call, routing_from_results(call), 1, kNumTables + 2);
  run_low_latency_dispatch(call.context(), {args, planning_of(call)});
}

// (tables, tokens, weights[, saved_rows]) -> (rows[, dots])
void combine_grad(Invocation& call) {
  DispatchArgs args = dispatch_args(
      call, routing_from_arguments(call), {Encoding::kExact, element_type(call.result(0))},
      {rows_of(call.argument(kNumTables))}, {rows_of(call.result(0))});
  args.weights = call.input<float>(kNumTables + 1);
  args.saved_rows = call.input(kNumTables + 2);
  args.dots = call.output<float>(1);
  run_combine_grad(call.context(), args);
}

// (tables, rows[, weights]) -> (tokens)
void combine(Invocation& call) {
  CombineArgs args{};
  args.routing = routing_from_arguments(call);
  args.row_bytes = row_bytes_of(call.result(0));
  args.rows = call.input(kNumTables);
  args.weights = call.input<float>(kNumTables + 1);
  args.tokens = call.output(0);
  run_combine(call.context(), args, element_type(call.result(0)), call.attribute("is_direct"));
}

// For the benchmarks, and without scratch memory. (tokens) -> (rows)
void copy_at_floor(Invocation& call) {
  const Rows tokens = rows_of(call.argument(0));
  const int num_tokens = call.argument(0).dimensions()[0];
  launch_floor(tokens.base, rows_of(call.result(0)).base, num_tokens,
               call.result(0).dimensions()[0] / std::max(num_tokens, 1), tokens.stride,
               call.attribute("num_sms"), call.stream());
}

// Likewise. (x, anything...) -> (x, aliased, and the time)
void read_clock(Invocation& call) {
  launch_clock(static_cast<uint32_t*>(call.result(1).untyped_data()), call.stream());
}

ffi::Error as_error(const std::string& failure) {
  if (failure.empty()) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kAborted, "jax_ep.CommunicationError: " + failure);
}

// A replayed command buffer skips the execute stage, but XLA runs this one before every execution.
ffi::Error initialize(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return as_error(session::failure());
}

// For the exception that is being handled.
ffi::Error caught() try { throw; } catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(std::string("jax_ep: ") + error.what());
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_ep: ") + error.what());
}

template <void (*kOperation)(Invocation&)>
ffi::Error execute(cudaStream_t stream, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                   ffi::Dictionary attributes) try {
  Invocation call(stream, arguments, results, attributes);
  kOperation(call);
  return ffi::Error::Success();
} catch (const std::exception&) {
  return caught();
}

template <void (*kOperation)(Invocation&)>
ffi::Error exchange(cudaStream_t stream, int32_t device, ffi::RemainingArgs arguments,
                    ffi::RemainingRets results, ffi::Dictionary attributes) try {
  Invocation call(stream, arguments, results, attributes);
  if (call.attribute("num_ranks") == 1)
    return execute<kOperation>(stream, arguments, results, attributes);
  Transport& transport = session::transport();
  return as_error(
      transport.launch(call.join_group(transport.endpoint(device)), [&] { kOperation(call); }));
} catch (const std::exception&) {
  return caught();
}

template <class Binding>
auto with_operands(Binding binding) {
  return std::move(binding).RemainingArgs().RemainingRets().Attrs();
}
auto bind_initialize() { return with_operands(ffi::Ffi::BindInitialize()); }
auto bind_execute() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

template <void (*kOperation)(Invocation&)>
FfiTarget target(const char* name) {
  XLA_FFI_DEFINE_HANDLER(kInitialize, initialize, bind_initialize(),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(kExecute, execute<kOperation>, with_operands(bind_execute()),
                         {ffi::Traits::kCmdBufferCompatible});
  return {name, kInitialize, kExecute};
}

// XLA decides whether a command buffer may capture a call from its target's traits alone, and never
// from the call's attributes. So each operation has a second name for the same code, without the
// trait. jax_ep/backends/cuda.py says which calls need it.
template <void (*kOperation)(Invocation&)>
void add_exchange(std::vector<FfiTarget>& targets, const std::string& name) {
  XLA_FFI_DEFINE_HANDLER(kInitialize, initialize, bind_initialize(),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(kExecute, exchange<kOperation>,
                         with_operands(bind_execute().Ctx<ffi::DeviceOrdinal>()),
                         {ffi::Traits::kCmdBufferCompatible});
  XLA_FFI_DEFINE_HANDLER(kInitializeUncaptured, initialize, bind_initialize());
  XLA_FFI_DEFINE_HANDLER(kExecuteUncaptured, exchange<kOperation>,
                         with_operands(bind_execute().Ctx<ffi::DeviceOrdinal>()));
  targets.push_back({name, kInitialize, kExecute});
  targets.push_back({name + "_uncaptured", kInitializeUncaptured, kExecuteUncaptured});
}

}  // namespace

std::vector<FfiTarget> ffi_targets() {
  std::vector<FfiTarget> targets;
  add_exchange<plan>(targets, "jax_ep_plan");
  add_exchange<dispatch>(targets, "jax_ep_dispatch");
  add_exchange<low_latency_dispatch>(targets, "jax_ep_low_latency_dispatch");
  add_exchange<combine>(targets, "jax_ep_combine");
  add_exchange<combine_grad>(targets, "jax_ep_combine_grad");
  targets.push_back(target<copy_at_floor>("jax_ep_floor"));
  targets.push_back(target<read_clock>("jax_ep_clock"));
  return targets;
}

}  // namespace jax_ep
