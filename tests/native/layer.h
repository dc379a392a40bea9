// The buffers and calls of one layer on one rank.
#pragma once

#include <vector>

#include "tests/native/elements.h"
#include "tests/native/rig.h"

namespace jax_ep::testing {

struct LayerShape {
  int num_tokens, top_k, num_local_experts, capacity, alignment, hidden;
  ElementType type;
  bool zero_tail = true, weighted = true, with_dots = true;
  Encoding encoding = Encoding::kExact;
  bool combines_directly = false;
  int extra_bytes = 0;  // Per token, of a second array that an exact dispatch carries.

  int num_entries() const { return num_tokens * top_k; }
  int64_t row_bytes() const { return int64_t{hidden} * size_of(type); }

  // The row sizes of dispatch's results.
  std::vector<int64_t> result_bytes() const {
    if (encoding == Encoding::kFp8 || encoding == Encoding::kPowerOfTwoFp8) {
      return {hidden, 4 * ceil_div(hidden, kFp8GroupChannels)};
    }
    if (encoding == Encoding::kExact && extra_bytes > 0) return {row_bytes(), extra_bytes};
    return {row_bytes()};
  }

  bool is_direct(Operation operation) const {
    return operation == Operation::kLowLatencyDispatch ||
           (operation == Operation::kCombine && combines_directly);
  }

  // A row's size in the staging area.
  int64_t wire_bytes(Operation operation) const {
    if (operation == Operation::kPlan) return 0;
    if (operation == Operation::kCombine) return row_bytes();
    if (operation == Operation::kCombineGrad) return outbox_row_bytes({row_bytes()});
    if (encoding == Encoding::kExact) return outbox_row_bytes({row_bytes(), extra_bytes});
    return outbox_row_bytes({hidden, 4 * ceil_div(hidden, kFp8GroupChannels)});
  }
};

struct RankLayer {
  // Members with equal `labels` share a domain.
  RankLayer(Rig& rig, const Endpoint& endpoint, const std::vector<int32_t>& members,
            const std::vector<int32_t>& labels, const LayerShape& shape,
            const std::vector<int32_t>& ids, uint64_t timeout_ns)
      : shape(shape),
        group(endpoint.group(members.data(), labels.data(), members.size(), timeout_ns)),
        launcher(&rig.launcher(endpoint.process, group.spans_domains())),
        expert_ids(rig.upload(ids)) {
    const auto table = [&](int64_t size) {
      return reinterpret_cast<int32_t*>(rig.allocate(4 * size));
    };
    routing = {table(shape.num_entries()),
               table(int64_t{group.original_size()} * shape.num_entries()),
               table(shape.num_local_experts),
               table(shape.num_local_experts),
               shape.num_tokens,
               shape.top_k,
               shape.num_local_experts,
               shape.capacity};
    counters = table(2);
    scratch = rig.allocate(scratch_bytes({Operation::kPlan, group.original_size(), shape.num_tokens,
                                          shape.top_k, shape.num_local_experts, 0}));
    const auto array = [&](int length, int64_t row_bytes) {
      return Rows{rig.allocate(length * row_bytes), row_bytes};
    };
    for (Rows* each : {&tokens, &combined}) *each = array(shape.num_tokens, shape.row_bytes());
    for (Rows* each : {&rows, &row_gradients}) *each = array(shape.capacity, shape.row_bytes());
    extras = array(shape.num_tokens, shape.extra_bytes);
    for (int64_t row_bytes : shape.result_bytes())
      dispatched.push_back(array(shape.capacity, row_bytes));
    for (float** each : {&weights, &dots})
      *each = reinterpret_cast<float*>(table(shape.num_entries()));
  }

  void run(Operation operation) const {
    const Context context{*launcher, group, tuning, /*call_site=*/0, scratch};
    const Planning planning{expert_ids, shape.alignment, counters, counters + 1};
    switch (operation) {
      case Operation::kPlan:
        return run_plan(context, {{}, routing, planning});
      case Operation::kDispatch:
        return run_dispatch(context, forward_args());
      case Operation::kLowLatencyDispatch:
        return run_low_latency_dispatch(context, {forward_args(), planning});
      case Operation::kCombine:
        return run_combine(context,
                           {{},
                            routing,
                            {},
                            shape.row_bytes(),
                            rows.base,
                            shape.weighted ? weights : nullptr,
                            combined.base},
                           shape.type, shape.combines_directly);
      case Operation::kCombineGrad:
        return run_combine_grad(context, gradient_args());
    }
  }

  DispatchArgs dispatch_args(Wire wire, const std::vector<Rows>& from,
                             const std::vector<Rows>& to) const {
    DispatchArgs args{};
    args.routing = routing;
    args.has_padding = shape.alignment > 1;
    args.zero_tail = shape.zero_tail;
    set_payloads(args, wire, from, to);
    return args;
  }

  DispatchArgs forward_args() const {
    std::vector<Rows> from{tokens};
    if (shape.encoding == Encoding::kExact && shape.extra_bytes > 0) from.push_back(extras);
    return dispatch_args({shape.encoding, shape.type}, from, dispatched);
  }

  DispatchArgs gradient_args() const {
    DispatchArgs args = dispatch_args({Encoding::kExact, shape.type}, {tokens}, {row_gradients});
    args.weights = weights;
    args.saved_rows = shape.with_dots ? rows.base : nullptr;
    args.dots = shape.with_dots ? dots : nullptr;
    return args;
  }

  LayerShape shape;
  Group group;
  Launcher* launcher;
  Tuning tuning{/*num_sms=*/2};
  // Inputs.
  int32_t* expert_ids;
  Rows tokens, extras, rows;
  float* weights;
  // Outputs.
  RoutingTables routing;
  int32_t* counters;  // Dropped, then invalid.
  std::vector<Rows> dispatched;
  Rows combined, row_gradients;
  float* dots;
  char* scratch;
};

}  // namespace jax_ep::testing
