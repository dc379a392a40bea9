// Layers of different shapes, on changing groups and domains, back to back, with ranks delayed at
// random. Every byte of their results is checked, and every byte that crossed between domains.
#pragma once

#include <algorithm>
#include <chrono>
#include <numeric>
#include <set>

#include "tests/native/reference.h"
#include "xla_ffi/protocol/report.h"

namespace jax_ep::testing {

inline constexpr uint64_t kSecondNs = 1'000'000'000;

enum class Mode {
  kAnyShape,     // Up to 8 processes, in one domain or several.
  kAnySchedule,  // Small shapes across domains, up to 64 processes, and every chunk size in turn.
  kRings,        // So many guests and tokens that a gateway's inboxes hold only some chunks.
};

inline int pick(std::mt19937& random, std::initializer_list<int> choices) {
  return choices.begin()[random() % choices.size()];
}

inline LayerShape draw_shape(Mode mode, int num_ranks, std::mt19937& random) {
  LayerShape shape{};
  shape.top_k = pick(random, {1, 2, 2, 3, 8, 8, 10, 33, 128});
  shape.num_tokens = pick(random, {0, 1, 2, 5, 17, 64, shape.top_k <= 8 ? 700 : 7});
  shape.num_local_experts = pick(random, {1, 2, 3, 33, 130});
  if (mode == Mode::kAnySchedule) {
    shape.top_k = pick(random, {1, 2, 3, 8});
    shape.num_tokens = random() % (num_ranks > 8 ? 7 : 13);
    shape.num_local_experts = pick(random, {1, 2});
  }
  if (mode == Mode::kRings) {
    shape.top_k = 8;
    shape.num_tokens = 70 + random() % 130;
    shape.num_local_experts = 1;
  }
  shape.alignment = pick(random, {1, 1, 3, 8});
  const int worst_case =
      num_ranks * shape.num_entries() + shape.num_local_experts * (shape.alignment - 1);
  shape.capacity =
      round_up(pick(random, {worst_case, worst_case, shape.num_entries() / 2, 0}), shape.alignment);
  shape.type = static_cast<ElementType>(pick(random, {1, 2, 3}));
  shape.hidden = pick(random, {1, 3, 8, shape.capacity <= 500 ? 300 : 2});
  if (is_gpu_rig()) {
    shape.hidden = pick(random, {1, 7, 8, 130, 256, 264, 2880, 7168});
    while (int64_t{shape.hidden} * shape.capacity > 1 << 21)
      shape.hidden = shape.hidden / 16 * 8 + 8;
  }
  shape.zero_tail = random() % 2;
  shape.weighted = random() % 4;
  shape.with_dots = random() % 4;
  shape.encoding = static_cast<Encoding>(pick(random, {0, 0, 0, 1, 2, 3}));
  shape.extra_bytes =
      pick(random, {0, 0, 1, 12, is_gpu_rig() && shape.capacity <= 4000 ? 528 : 32});
  shape.combines_directly = mode != Mode::kRings && random() % 2;
  return shape;
}

struct Exchange {
  std::vector<int32_t> members, labels;
  LayerShape shape;
  Reference reference;
  Tuning tuning;
  std::vector<Operation> order;
  std::set<int> lost;  // Processes, which sit this exchange out.

  // As the first survivor sees it.
  Group group(int num_processes) const {
    const int first = *std::find_if(members.begin(), members.end(),
                                    [&](int member) { return !lost.count(member); });
    char anywhere;
    const Endpoint endpoint{first, std::vector(num_processes, &anywhere), 0, {}, {}, {}, lost};
    return endpoint.group(members.data(), labels.data(), members.size(), 0);
  }
};

// Even, or of any sizes and in any order.
inline std::vector<int32_t> draw_domains(Mode mode, int num_processes, std::mt19937& random) {
  std::vector<int32_t> labels(num_processes);
  if (mode == Mode::kRings) {
    labels[random() % num_processes] = 1;
    return labels;
  }
  if (num_processes == 1 || (mode == Mode::kAnyShape && random() % 2)) return labels;
  const int domain_size = 1 + random() % std::min(num_processes - 1, 8);
  const bool is_even = random() % 2;
  for (int process = 0; process < num_processes; ++process) {
    labels[process] = (is_even ? process : random() % num_processes) / domain_size;
  }
  return labels;
}

// Splits the processes into groups of any size, with their ranks in any order.
inline void draw_round(Mode mode, const std::vector<int32_t>& labels, std::mt19937& random,
                       std::vector<Exchange>& exchanges) {
  const int num_processes = labels.size();
  std::vector<int32_t> processes(num_processes);
  std::iota(processes.begin(), processes.end(), 0);
  std::shuffle(processes.begin(), processes.end(), random);
  while (!processes.empty()) {
    const int size =
        mode == Mode::kRings || random() % 3 ? processes.size() : 1 + random() % processes.size();
    const std::vector<int32_t> members(processes.end() - size, processes.end());
    processes.resize(processes.size() - size);
    std::vector<int32_t> their_labels;
    for (int member : members) their_labels.push_back(labels[member]);
    const LayerShape shape = draw_shape(mode, size, random);
    std::vector<Operation> order{Operation::kLowLatencyDispatch, Operation::kCombine,
                                 Operation::kCombineGrad};
    if (random() % 2) {
      order[0] = Operation::kPlan;
      order.push_back(Operation::kDispatch);
    }
    std::shuffle(order.begin() + 1, order.end(), random);
    Tuning tuning{pick(random, {1, 2, 3, is_gpu_rig() ? 128 / num_processes : 5}),
                  pick(random, {0, 0, 1, 3, 4, 1000}), pick(random, {0, 1, 2, 100}),
                  pick(random, {0, 0, 1, 2, 5})};
    tuning.num_cuts = pick(random, {0, 0, 2, 3});
    tuning.max_sms = pick(random, {0, 132});
    if (mode == Mode::kAnySchedule) {
      tuning.num_sms = 1 + random() % (num_processes > 8 ? 2 : 3);
      tuning.chunk_tokens = 1 + random() % (shape.num_tokens + 1);
    }
    std::set<int> lost, lost_ranks;
    for (int count = random() % 4 ? 0 : 1 + random() % 2; count > 0; --count) {
      const int rank = random() % size;
      if (static_cast<int>(lost.size()) + 1 == size) break;
      lost_ranks.insert(rank);
      lost.insert(members[rank]);
    }
    const Reference reference(shape, size, random, lost_ranks);
    exchanges.push_back({members, their_labels, shape, reference, tuning, order, lost});
  }
}

// Barely enough, so that long inputs take several passes.
inline int64_t smallest_workspace(const std::vector<Exchange>& exchanges, int num_processes) {
  int64_t num_bytes = staging_offset(num_processes);
  for (const Exchange& exchange : exchanges) {
    const LayerShape& layer = exchange.shape;
    const Group group = exchange.group(num_processes);
    for (Operation operation : exchange.order) {
      const Shape shape{operation,
                        group.size,
                        layer.num_tokens,
                        layer.top_k,
                        layer.num_local_experts,
                        layer.wire_bytes(operation),
                        group.domains.spread(),
                        layer.is_direct(operation)};
      num_bytes = std::max(num_bytes, least_workspace_bytes(shape, num_processes));
    }
  }
  return num_bytes;
}

// One row for each token and far target, from its home in a dispatch and to it in a combine.
inline void count_row_bytes(const Exchange& exchange, std::vector<uint64_t>& by_process) {
  const LayerShape& shape = exchange.shape;
  const Group group = exchange.group(by_process.size());
  const Domains& domains = group.domains;
  const int size = group.size;
  for (Operation operation : exchange.order) {
    for (int home = 0; home < size; ++home) {
      for (int token = 0; token < shape.num_tokens; ++token) {
        std::set<int> targets;
        for (int k = 0; k < shape.top_k; ++k) {
          const int id = exchange.reference.rank(group.original(home)).ids[token * shape.top_k + k];
          const int owner = id < 0 ? kUnrouted : group.current(id / shape.num_local_experts);
          if (!group.is_rank(owner) || domains.of(owner) == domains.of(home)) continue;
          targets.insert(shape.is_direct(operation) ? owner
                                                    : domains.gateway(domains.of(owner), home));
        }
        for (int target : targets) {
          const int sender = operation == Operation::kCombine ? target : home;
          by_process[group.processes[sender]] += shape.wire_bytes(operation);
        }
      }
    }
  }
}

inline int draw_num_processes(Mode mode, unsigned seed, std::mt19937& random) {
  if (mode == Mode::kAnyShape) return pick(random, {1, 2, 2, 3, 4, 5, 8});
  if (mode == Mode::kRings) return 8;
  const int many = seed % 200 == 199 ? 64 : 9 + random() % 24;
  if (seed % 50 != 49) return pick(random, {2, 3, 4, 4, 5, 6, 8});
  return is_gpu_rig() ? kMaxGpuRigProcesses : many;
}

inline void test_random_layers(Mode mode, unsigned seed, uint64_t timeout_ns) {
  std::mt19937 random(seed);
  const int num_processes = draw_num_processes(mode, seed, random);
  const std::vector<int32_t> labels = draw_domains(mode, num_processes, random);
  std::vector<Exchange> exchanges;
  for (int round = 0; round < (mode == Mode::kAnyShape ? 4 : 2); ++round) {
    draw_round(mode, labels, random, exchanges);
  }
  const int64_t least_bytes = smallest_workspace(exchanges, num_processes);
  const auto rig = make_rig(num_processes, (mode == Mode::kRings ? 4 : 1) * least_bytes, seed);

  std::vector<std::vector<std::pair<const Exchange*, RankLayer>>> programs(num_processes);
  std::vector<uint64_t> row_bytes(num_processes);
  for (const Exchange& exchange : exchanges) {
    count_row_bytes(exchange, row_bytes);
    for (size_t rank = 0; rank < exchange.members.size(); ++rank) {
      const int process = exchange.members[rank];
      if (exchange.lost.count(process)) continue;
      Endpoint endpoint = rig->endpoint(process);
      endpoint.lost = exchange.lost;
      RankLayer layer(*rig, endpoint, exchange.members, exchange.labels, exchange.shape,
                      exchange.reference.rank(rank).ids, timeout_ns);
      layer.tuning = exchange.tuning;
      exchange.reference.upload(*rig, layer);
      programs[process].emplace_back(&exchange, layer);
    }
  }
  rig->run([&](int process) {
    std::mt19937 delays(seed * kMaxRanks + process);
    for (const auto& [exchange, layer] : programs[process]) {
      for (Operation operation : exchange->order) {
        if (delays() % 4 == 0)
          std::this_thread::sleep_for(std::chrono::microseconds(delays() % 2000));
        rig->spoil_staging(process);
        layer.run(operation);
      }
    }
  });
  for (int process = 0; process < num_processes; ++process) {
    const Endpoint& endpoint = rig->endpoint(process);
    const std::string failure = read_report(*endpoint.report);
    expect(failure.empty(), failure);
    for (const auto& [exchange, layer] : programs[process]) exchange->reference.verify(*rig, layer);
    expect_equal(rig->download(&endpoint.state->stats.traffic.num_row_bytes, 1),
                 {row_bytes[process]}, "the payload between domains");
  }
  expect(rig->is_quiet(/*but_for_receipts=*/true), "a message outlived its operation");
}

}  // namespace jax_ep::testing
