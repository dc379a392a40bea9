#include "xla_ffi/handlers/handlers.h"

#include <optional>

#include "xla_ffi/handlers/operands.h"
#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/kernels/yardsticks.h"
#include "xla_ffi/runtime/network_library.h"
#include "xla_ffi/runtime/session.h"

namespace jax_ep {
namespace {

using ffi::Result;

// What an operation gets besides its own operands.
struct Invocation {
  const Context& context;
  const Attributes& attributes;
  RoutingTables routing;
  Planning planning;  // If it plans.
};

DispatchArgs dispatch_args(const Invocation& call, Wire wire, const std::vector<Rows>& tokens,
                           const std::vector<Rows>& rows) {
  DispatchArgs args{};
  args.routing = call.routing;
  args.has_padding = call.attributes.alignment > 1;
  args.zero_tail = call.attributes.zero_tail;
  set_payloads(args, wire, tokens, rows);
  return args;
}

DispatchArgs forward_args(const Invocation& call, ffi::RemainingArgs tokens,
                          ffi::RemainingRets rows) {
  Wire wire{call.attributes.encoding, ElementType::kBytes};
  if (wire.encoding != Encoding::kExact) wire.type = element_type(value_of(tokens.get<Matrix>(0)));
  std::vector<Rows> from, to;
  for (size_t i = 0; i < tokens.size(); ++i)
    from.push_back(rows_of(value_of(tokens.get<Matrix>(i))));
  for (size_t i = 0; i < rows.size(); ++i) to.push_back(rows_of(*value_of(rows.get<Matrix>(i))));
  return dispatch_args(call, wire, from, to);
}

void plan(const Invocation& call) { run_plan(call.context, {{}, call.routing, call.planning}); }

void dispatch(const Invocation& call, ffi::RemainingArgs tokens, ffi::RemainingRets rows) {
  run_dispatch(call.context, forward_args(call, tokens, rows));
}

void low_latency_dispatch(const Invocation& call, ffi::RemainingArgs tokens,
                          ffi::RemainingRets rows) {
  run_low_latency_dispatch(call.context, {forward_args(call, tokens, rows), call.planning});
}

void combine(const Invocation& call, Matrix rows, std::optional<EntryFloats> weights,
             Result<Matrix> tokens) {
  CombineArgs args{};
  args.routing = call.routing;
  args.row_bytes = rows_of(*tokens).stride;
  args.rows = rows_of(rows).base;
  args.weights = weights ? weights->typed_data() : nullptr;
  args.tokens = rows_of(*tokens).base;
  run_combine(call.context, args, element_type(*tokens), call.attributes.is_direct);
}

void combine_grad(const Invocation& call, Matrix tokens, EntryFloats weights,
                  std::optional<Matrix> saved_rows, Result<Matrix> rows,
                  std::optional<Result<EntryFloats>> dots) {
  DispatchArgs args = dispatch_args(call, {Encoding::kExact, element_type(*rows)},
                                    {rows_of(tokens)}, {rows_of(*rows)});
  args.weights = weights.typed_data();
  args.saved_rows = saved_rows ? rows_of(*saved_rows).base : nullptr;
  args.dots = dots ? (*dots)->typed_data() : nullptr;
  run_combine_grad(call.context, args);
}

ffi::Error as_error(const std::string& failure) {
  if (failure.empty()) return ffi::Error::Success();
  return ffi::Error(ffi::ErrorCode::kAborted, "jax_ep.CommunicationError: " + failure);
}

// `action` returns a failure, or "".
ffi::Error guard(const std::function<std::string()>& action) try {
  return as_error(action());
} catch (const std::invalid_argument& error) {
  return ffi::Error::InvalidArgument(std::string("jax_ep: ") + error.what());
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_ep: ") + error.what());
}

// Has the session's transport call `operation`. A group of one needs no session.
ffi::Error launch(cudaStream_t stream, int32_t device, ffi::RunId run, const Attributes& attributes,
                  Scratch scratch, const std::function<void(const Context&)>& operation) {
  Group group;
  const auto kernels = [&] {
    const int64_t all = current_device_info().num_sms;
    const auto count_sms = [&](int64_t wanted) -> int {
      return wanted > 0 ? std::min(wanted, all) : all;
    };
    Tuning tuning{count_sms(attributes.num_sms), static_cast<int>(attributes.chunk_tokens)};
    tuning.max_sms = count_sms(attributes.max_sms);
    StreamLauncher near(stream);
    const auto far = group.spans_domains() ? network_library::launcher(stream) : nullptr;
    operation({far ? *far : near, group, tuning, attributes.call_site,
               static_cast<char*>(scratch.untyped_data())});
  };
  return guard([&] {
    if (attributes.num_ranks == 1) {
      kernels();
      return std::string();
    }
    Transport& transport = session::transport();
    group = transport.find_group(device, run.run_id, [&](const Endpoint& endpoint) {
      return attributes.find_group(endpoint);
    });
    return transport.launch(group, kernels);
  });
}

auto bind_stream() { return ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>(); }

auto bind_exchange() {
  return bind_stream()
      .Ctx<ffi::DeviceOrdinal>()
      .Ctx<ffi::RunId>()
      .Attrs<Attributes>()
      .Ret<Scratch>();
}

// For an operation whose first arguments are a plan's tables.
auto bind_routed() {
  return bind_exchange()
      .Arg<Integers<2>>()
      .Arg<Integers<3>>()
      .Arg<Integers<1>>()
      .Arg<Integers<1>>();
}

template <auto kOperation>
constexpr auto kRouted = [](cudaStream_t stream, int32_t device, ffi::RunId run,
                            Attributes attributes, Result<Scratch> scratch, Integers<2> owners,
                            Integers<3> entry_rows, Integers<1> group_sizes,
                            Integers<1> expert_counts, auto... operands) -> ffi::Error {
  const RoutingTables routing =
      routing_of(owners, entry_rows, group_sizes, expert_counts, attributes);
  return launch(stream, device, run, attributes, *scratch, [&](const Context& context) {
    kOperation({context, attributes, routing, {}}, operands...);
  });
};

// For one that takes expert ids instead, and returns the tables and two counts.
auto bind_planning() {
  auto tables =
      bind_exchange().Ret<Integers<2>>().Ret<Integers<3>>().Ret<Integers<1>>().Ret<Integers<1>>();
  return std::move(tables).Ret<Integers<0>>().Ret<Integers<0>>().Arg<Integers<2>>();
}

template <auto kOperation>
constexpr auto kPlanning = [](cudaStream_t stream, int32_t device, ffi::RunId run,
                              Attributes attributes, Result<Scratch> scratch,
                              Result<Integers<2>> owners, Result<Integers<3>> entry_rows,
                              Result<Integers<1>> group_sizes, Result<Integers<1>> expert_counts,
                              Result<Integers<0>> num_dropped, Result<Integers<0>> num_invalid,
                              Integers<2> expert_ids, auto... operands) -> ffi::Error {
  const RoutingTables routing =
      routing_of(*owners, *entry_rows, *group_sizes, *expert_counts, attributes);
  const Planning planning{expert_ids.typed_data(), static_cast<int>(attributes.alignment),
                          num_dropped->typed_data(), num_invalid->typed_data()};
  return launch(stream, device, run, attributes, *scratch, [&](const Context& context) {
    kOperation({context, attributes, routing, planning}, operands...);
  });
};

auto bind_dispatch() { return bind_routed().RemainingArgs().RemainingRets(); }
auto bind_low_latency_dispatch() { return bind_planning().RemainingArgs().RemainingRets(); }
auto bind_combine() { return bind_routed().Arg<Matrix>().OptionalArg<EntryFloats>().Ret<Matrix>(); }
auto bind_combine_grad() {
  auto arguments = bind_routed().Arg<Matrix>().Arg<EntryFloats>().OptionalArg<Matrix>();
  return std::move(arguments).Ret<Matrix>().OptionalRet<EntryFloats>();
}

// These two serve the benchmarks, which `selftest` runs from an installed package.
auto bind_floor() { return bind_stream().Arg<Matrix>().Ret<Matrix>().Attr<int64_t>("num_sms"); }
constexpr auto kFloor = [](cudaStream_t stream, Matrix tokens, Result<Matrix> rows,
                           int64_t num_sms) {
  return guard([&] {
    const int num_tokens = tokens.dimensions()[0];
    launch_floor(rows_of(tokens).base, rows_of(*rows).base, num_tokens,
                 rows->dimensions()[0] / std::max(num_tokens, 1), rows_of(tokens).stride, num_sms,
                 stream);
    return "";
  });
};

// The first result is an alias of the first argument. The arguments only put the call in order.
auto bind_clock() {
  return bind_stream().RemainingArgs().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>();
}
constexpr auto kClock = [](cudaStream_t stream, ffi::RemainingArgs, Result<ffi::AnyBuffer>,
                           Result<ffi::AnyBuffer> time) {
  return guard([&] {
    launch_clock(static_cast<uint32_t*>(time->untyped_data()), stream);
    return "";
  });
};

// A replayed command buffer skips the execute stage, but XLA runs this one before every execution.
ffi::Error initialize(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return as_error(session::failure());
}
auto bind_initialize() {
  return ffi::Ffi::BindInitialize().RemainingArgs().RemainingRets().Attrs();
}

template <auto kBind, const auto& kHandler, ffi::Traits... kTraits>
FfiTarget target(const std::string& name) {
  XLA_FFI_DEFINE_HANDLER(kInitialize, initialize, bind_initialize(), {kTraits...});
  XLA_FFI_DEFINE_HANDLER(kExecute, kHandler, kBind(), {kTraits...});
  return {name, kInitialize, kExecute};
}

constexpr ffi::Traits kCapturable = ffi::Traits::kCmdBufferCompatible;

// XLA decides whether a command buffer may capture a call from its target's traits alone, and never
// from the call's attributes. So each operation has a second name for the same code, without the
// trait. jax_ep/backends/cuda.py says which calls need it.
template <auto kBind, const auto& kHandler>
void add_exchange(std::vector<FfiTarget>& targets, const std::string& name) {
  targets.push_back(target<kBind, kHandler, kCapturable>(name));
  targets.push_back(target<kBind, kHandler>(name + "_uncaptured"));
}

}  // namespace

std::vector<FfiTarget> ffi_targets() {
  std::vector<FfiTarget> targets;
  add_exchange<bind_planning, kPlanning<plan>>(targets, "jax_ep_plan");
  add_exchange<bind_dispatch, kRouted<dispatch>>(targets, "jax_ep_dispatch");
  add_exchange<bind_low_latency_dispatch, kPlanning<low_latency_dispatch>>(
      targets, "jax_ep_low_latency_dispatch");
  add_exchange<bind_combine, kRouted<combine>>(targets, "jax_ep_combine");
  add_exchange<bind_combine_grad, kRouted<combine_grad>>(targets, "jax_ep_combine_grad");
  targets.push_back(target<bind_floor, kFloor, kCapturable>("jax_ep_floor"));
  targets.push_back(target<bind_clock, kClock, kCapturable>("jax_ep_clock"));
  return targets;
}

}  // namespace jax_ep
