#include "xla_ffi/protocol/operations.h"

#include <algorithm>
#include <initializer_list>
#include <stdexcept>

namespace jax_ep {
namespace {

uint64_t mix(uint64_t hash, int64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15ull;
  return (hash ^ hash >> 29) * 0xbf58476d1ce4e5b9ull;
}

constexpr int kOpeningAndClosingItems = 8;

// Within one domain, if the words fit beside the pass's flags.
bool pushes_tables(const Shape& shape, const Pass& pass) {
  const bool sums = shape.operation == Operation::kCombine;
  if (shape.num_ranks == 1 || shape.spread.spans_domains() || !(sums || shape.plans()))
    return false;
  const int64_t num_words = sums && !shape.has_weights ? 0 : pass.tokens.times(shape.top_k).size();
  return num_words + pass.num_chunks() * pass.flags_per_chunk <= kMaxChunkWords;
}

// The signature covers everything that two ranks must agree on to address each other's memory, and
// to take their work in the same order.
Call make_call(const Context& context, const Shape& shape, const RoutingTables& routing,
               const Pass& pass, std::initializer_list<int64_t> details) {
  const Group& group = context.group;
  uint64_t hash = mix(1, context.call_site);
  for (int64_t value : {shape.num_tokens, shape.top_k, shape.num_local_experts, routing.capacity}) {
    hash = mix(hash, value);
  }
  const int num_tokens = pass.tokens.size();
  const StagingLayout layout =
      lay_out(shape, num_tokens, std::min(pass.num_guest_chunks * pass.chunk_tokens, num_tokens));
  hash = mix(hash, shape.row_bytes);
  for (bool value : {layout.is_direct, shape.has_weights, shape.has_dots}) hash = mix(hash, value);
  for (int64_t value : details) hash = mix(hash, value);
  for (int rank = 0; rank < group.size; ++rank) {
    hash = mix(hash, group.processes[rank] * kMaxRanks + group.domains.of(rank));
  }
  return {group,
          layout,
          group.size == 1 ? reinterpret_cast<Counters*>(context.scratch) : &group.state->counters,
          reinterpret_cast<uint64_t>(context.scratch),
          Stamp::signature(shape.operation, hash),
          shape.num_tokens,
          shape.top_k,
          shape.row_bytes,
          pushes_tables(shape, pass)};
}

void set_counts(const Context& context, const RoutingTables& routing, Planning& planning) {
  planning.counts = {routing.num_entries(), routing.num_local_experts, context.group.size,
                     context.group.num_lost,
                     reinterpret_cast<int32_t*>(context.scratch + kCountersBytes)};
}

// A worker that would get no item only delays the others, at the ticket and when it leaves.
int fit_grid(int64_t num_items, int num_sms, Pass& pass) {
  pass.workers_per_sm =
      std::min<int64_t>(pass.workers_per_sm, ceil_div<int64_t>(num_items, num_sms));
  return std::min<int64_t>(num_sms, num_items);
}

// Roughly. Rows that it may have to clear count too.
int64_t count_items(const DispatchArgs& args) {
  constexpr int64_t kClearedBytesPerItem = 16 << 10;
  const Pass& pass = args.pass;
  const int64_t num_cleared = args.has_padding || args.zero_tail ? args.routing.capacity : 0;
  return kOpeningAndClosingItems +
         int64_t{pass.num_chunks()} *
             (pass.num_parts + args.call.group.size + args.call.group.num_far()) +
         num_cleared * args.payloads[0].rows.stride / kClearedBytesPerItem;
}

int64_t count_items(const LowLatencyArgs& args) {
  const PlanCounts& counts = args.planning.counts;
  return count_items(static_cast<const DispatchArgs&>(args)) + counts.num_segments +
         counts.num_rows() + counts.num_scans();
}

int64_t count_items(const CombineArgs& args) {
  const Pass& pass = args.pass;
  const int per_part = args.call.group.size + args.num_sums_per_chunk() * pass.num_cuts;
  return kOpeningAndClosingItems + int64_t{pass.num_chunks()} * pass.num_parts * per_part;
}

Shape shape_of(Operation operation, const Group& group, const RoutingTables& routing,
               const std::vector<int64_t>& sizes, bool combines_directly = false) {
  Shape shape = make_shape(operation, group.size, routing.num_tokens, routing.top_k,
                           routing.num_local_experts, sizes, combines_directly);
  shape.spread = group.domains.spread();
  return shape;
}

Shape shape_of(Operation operation, const Group& group, const DispatchArgs& args) {
  std::vector<int64_t> sizes;
  for (int i = 0; i < args.num_arrays; ++i) sizes.push_back(args.payloads[i].num_bytes);
  Shape shape = shape_of(operation, group, args.routing, sizes);
  shape.has_weights = args.weights != nullptr;
  shape.has_dots = args.dots != nullptr;
  return shape;
}

// What the receiver of a token assumes about it, beyond the size of its row in the outbox.
uint64_t variant_of(const DispatchArgs& args) {
  uint64_t hash =
      mix(mix(1, static_cast<int>(args.wire.encoding)), static_cast<int>(args.wire.type));
  for (int i = 0; i < args.num_arrays; ++i) hash = mix(hash, args.payloads[i].num_bytes);
  return hash;
}

// Calls `launch(num_sms)` for each pass, with `args.call`, `args.pass` and `args.row_bytes` filled
// in.
template <class Args, class Launch>
void for_each_pass(const Context& context, const Shape& shape, Args& args, int64_t variant,
                   Launch launch) {
  const Group& group = context.group;
  args.row_bytes = shape.row_bytes;
  for (const Pass& pass :
       choose_passes(shape, context.tuning, group.num_processes, group.num_workspace_bytes)) {
    args.pass = pass;
    args.call = make_call(context, shape, args.routing, pass,
                          {variant, pass.tokens.begin, pass.tokens.end, pass.chunk_tokens,
                           pass.num_parts, pass.num_chunks_ahead, pass.num_guest_chunks});
    launch(fit_grid(count_items(args), context.tuning.num_sms, args.pass));
  }
}

}  // namespace

void set_payloads(DispatchArgs& args, Wire wire, const std::vector<Rows>& tokens,
                  const std::vector<Rows>& rows) {
  std::vector<int64_t> sizes;
  for (const Rows& array : tokens) sizes.push_back(array.stride);
  sizes = wire_sizes(wire.encoding, sizes, wire.type == ElementType::kFloat32 ? 4 : 2);
  if (sizes.size() > kMaxArrays) throw std::invalid_argument("too many arrays for one dispatch");
  args.wire = wire;
  args.num_arrays = sizes.size();
  int64_t offset = 0;
  for (size_t i = 0; i < sizes.size(); ++i) {
    args.payloads[i] = {i < tokens.size() ? tokens[i] : Rows{}, i < rows.size() ? rows[i] : Rows{},
                        static_cast<int>(sizes[i]), static_cast<int>(offset)};
    offset += round_up<int64_t>(sizes[i], kPayloadAlignment);
  }
}

void run_plan(const Context& context, PlanArgs args) {
  const Group& group = context.group;
  const Shape shape = shape_of(Operation::kPlan, group, args.routing, {});
  check_limits(shape);
  check_workspace(shape, group.num_processes, group.num_workspace_bytes);
  Pass all{};  // It has no flags.
  all.tokens.end = shape.num_tokens;
  all.chunk_tokens = 1;
  args.call = make_call(context, shape, args.routing, all, {args.planning.alignment});
  set_counts(context, args.routing, args.planning);
  context.launcher.plan(args, context.tuning.num_sms);
}

void run_dispatch(const Context& context, DispatchArgs args) {
  for_each_pass(context, shape_of(Operation::kDispatch, context.group, args), args,
                variant_of(args), [&](int num_sms) { context.launcher.dispatch(args, num_sms); });
}

void run_low_latency_dispatch(const Context& context, LowLatencyArgs args) {
  set_counts(context, args.routing, args.planning);
  for_each_pass(context, shape_of(Operation::kLowLatencyDispatch, context.group, args), args,
                mix(variant_of(args), args.planning.alignment),
                [&](int num_sms) { context.launcher.low_latency_dispatch(args, num_sms); });
}

void run_combine_grad(const Context& context, DispatchArgs args) {
  for_each_pass(context, shape_of(Operation::kCombineGrad, context.group, args), args,
                variant_of(args),
                [&](int num_sms) { context.launcher.combine_grad(args, num_sms); });
}

void run_combine(const Context& context, CombineArgs args, ElementType type, bool directly) {
  Shape shape =
      shape_of(Operation::kCombine, context.group, args.routing, {args.row_bytes}, directly);
  shape.has_weights = args.weights != nullptr;
  for_each_pass(context, shape, args, static_cast<int>(type),
                [&](int num_sms) { context.launcher.combine(args, type, num_sms); });
}

}  // namespace jax_ep
