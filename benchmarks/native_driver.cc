// Times the kernels without JAX: R ranks on R streams of one GPU. Made for profilers.
//
//   native_driver ranks=8 tokens=4096 hidden=7168 experts=256 top_k=8 fp8=0 sms=16 chunk=0,4,8
//
// `domain=4` puts the ranks in domains of 4, and with `direct=1` combine bypasses their gateways.
// `sms`, `warps`, `chunk`, `parts`, `cuts` and `ahead` take lists, and every combination is timed.
// Except for `sms`, 0 means the default. `columns` lists what to time, from 0. With `read_ids=1`,
// the expert ids are the numbers on standard input, which are repeated as needed.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <iostream>
#include <iterator>
#include <map>
#include <numeric>
#include <random>
#include <sstream>

#include "tests/native/layer.h"
#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/kernels/yardsticks.h"
#include "xla_ffi/protocol/report.h"

namespace jax_ep::testing {
namespace {

using Options = std::map<std::string, std::vector<int>>;

struct Column {
  const char* title;
  std::vector<Operation> operations;
};

const std::vector<Column> kColumns{
    {"plan", {Operation::kPlan}},
    {"dispatch", {Operation::kDispatch}},
    {"in one go", {Operation::kLowLatencyDispatch}},
    {"combine", {Operation::kCombine}},
    {"gradient", {Operation::kCombineGrad}},
    {"decode", {Operation::kLowLatencyDispatch, Operation::kCombine}}};

Options parse(int argc, char** argv) {
  Options options{{"ranks", {8}},
                  {"tokens", {4096}},
                  {"hidden", {7168}},
                  {"experts", {256}},
                  {"top_k", {8}},
                  {"sms", {16}},
                  {"chunk", {0}},
                  {"ahead", {0}},
                  {"parts", {0}},
                  {"cuts", {0}},
                  {"warps", {0}},
                  {"fp8", {0}},
                  {"calls", {10}},
                  {"repeats", {3}},
                  {"domain", {kMaxRanks}},
                  {"direct", {0}},
                  {"workspace_mib", {1024}},
                  {"read_ids", {0}},
                  {"columns", {0, 1, 2, 3, 4, 5}}};
  for (int i = 1; i < argc; ++i) {
    std::istringstream text(argv[i]);
    std::string name, value;
    std::getline(text, name, '=');
    if (options.count(name) == 0 || text.peek() == EOF) {
      throw std::invalid_argument(std::string("cannot read the option ") + argv[i]);
    }
    options[name].clear();
    while (std::getline(text, value, ',')) options[name].push_back(std::stoi(value));
  }
  for (int column : options["columns"]) {
    if (column < 0 || column >= static_cast<int>(kColumns.size())) {
      throw std::invalid_argument("there is no column " + std::to_string(column));
    }
  }
  return options;
}

// Each token picks distinct experts, uniformly.
std::vector<int32_t> draw_ids(int num_tokens, int top_k, int num_experts, std::mt19937& random) {
  std::vector<int32_t> experts(num_experts), ids;
  std::iota(experts.begin(), experts.end(), 0);
  for (int token = 0; token < num_tokens; ++token) {
    for (int k = 0; k < top_k; ++k)
      std::swap(experts[k], experts[k + random() % (num_experts - k)]);
    ids.insert(ids.end(), experts.begin(), experts.begin() + top_k);
  }
  return ids;
}

std::vector<int32_t> read_ids(int64_t count, int num_experts) {
  std::vector<int32_t> ids(std::istream_iterator<int32_t>(std::cin), {});
  const auto is_expert = [&](int32_t id) { return 0 <= id && id < num_experts; };
  if (ids.empty() || !std::cin.eof() || !std::all_of(ids.begin(), ids.end(), is_expert)) {
    throw std::invalid_argument("standard input must hold whole numbers from 0 to " +
                                std::to_string(num_experts - 1));
  }
  for (size_t i = 0; static_cast<int64_t>(ids.size()) < count; ++i) ids.push_back(ids[i]);
  ids.resize(count);
  return ids;
}

int rows_of_busiest_rank(const std::vector<int32_t>& ids, int num_local_experts) {
  std::map<int, int> rows;
  int most = 0;
  for (int32_t id : ids) most = std::max(most, ++rows[id / num_local_experts]);
  return most;
}

// Finite values that differ, since constant data draws less power and flatters the clocks.
void fill_with_noise(Rig& rig, char* memory, int64_t num_bytes, std::mt19937& random) {
  std::vector<uint32_t> noise(1 << 20);
  for (uint32_t& word : noise) word = random() & 0xbfffbfff;
  int64_t num_filled = std::min<int64_t>(num_bytes, 4 * noise.size());
  rig.copy(memory, noise.data(), num_filled);
  for (; num_filled < num_bytes; num_filled *= 2) {
    rig.copy(memory + num_filled, memory, std::min(num_filled, num_bytes - num_filled));
  }
}

// The median time of one call, in microseconds, where `run()` makes `calls` of them.
template <class Run>
double time_calls(Options& options, Run run) {
  std::vector<double> times;
  run();
  for (int repeat = 0; repeat < options["repeats"][0]; ++repeat) {
    const auto start = std::chrono::steady_clock::now();
    run();
    const std::chrono::duration<double, std::micro> elapsed =
        std::chrono::steady_clock::now() - start;
    times.push_back(elapsed.count() / options["calls"][0]);
  }
  std::sort(times.begin(), times.end());
  return times.at(times.size() / 2);
}

void time_floor(Rig& rig, Options& options, const LayerShape& shape) {
  const int num_tokens = options["ranks"][0] * shape.num_tokens;
  char* tokens = rig.allocate(num_tokens * shape.row_bytes());
  char* rows = rig.allocate(num_tokens * shape.row_bytes() * shape.top_k);
  printf("floor %.1f us\n", time_calls(options, [&] {
           for (int call = 0; call < options["calls"][0]; ++call) {
             launch_floor(tokens, rows, num_tokens, shape.top_k, shape.row_bytes(),
                          std::min(128, current_device_info().num_sms), nullptr);
           }
           check_cuda(cudaStreamSynchronize(nullptr), "running the floor kernel");
         }));
}

// Returns a function that runs `operations` on all ranks, `calls` times over, and waits for them.
auto record(Rig& rig, const std::vector<RankLayer>& layers,
            const std::vector<Operation>& operations, int calls) {
  std::vector<std::function<void()>> graphs;
  for (const RankLayer& layer : layers) {
    graphs.push_back(rig.record(layer.group.rank, [&] {
      for (int call = 0; call < calls; ++call) {
        for (Operation operation : operations) layer.run(operation);
      }
    }));
  }
  return [&rig, &layers, graphs] {
    for (const auto& replay : graphs) replay();
    for (const RankLayer& layer : layers) rig.finish(layer.group.rank);
    const std::string failure = read_report(*rig.endpoint(0).report);
    if (!failure.empty()) throw std::runtime_error(failure);
  };
}

void time_operations(Rig& rig, Options& options, std::vector<RankLayer>& layers, Tuning tuning) {
  printf("%5d %5d %5d %5d %5d %5d", tuning.num_sms, tuning.workers_per_sm, tuning.chunk_tokens,
         tuning.num_parts, tuning.num_cuts, tuning.num_chunks_ahead);
  for (RankLayer& layer : layers) layer.tuning = tuning;
  for (int column : options["columns"]) {
    const auto run = record(rig, layers, kColumns[column].operations, options["calls"][0]);
    printf(" %9.1f", time_calls(options, run));
  }
  puts("");
}

void run_benchmark(Options options) {
  const int num_ranks = options["ranks"][0], num_experts = options["experts"][0];
  const int num_tokens = options["tokens"][0], top_k = options["top_k"][0];
  if (num_ranks < 1 || num_experts < top_k || num_experts % num_ranks != 0) {
    throw std::invalid_argument("experts must be a multiple of ranks, and at least top_k");
  }
  const int num_entries = num_tokens * top_k;
  std::mt19937 random(0);
  const std::vector<int32_t> ids =
      options["read_ids"][0] ? read_ids(int64_t{num_ranks} * num_entries, num_experts)
                             : draw_ids(num_ranks * num_tokens, top_k, num_experts, random);
  LayerShape shape{num_tokens,
                   top_k,
                   num_experts / num_ranks,
                   /*capacity=*/rows_of_busiest_rank(ids, num_experts / num_ranks),
                   /*alignment=*/1,
                   options["hidden"][0],
                   ElementType::kBfloat16,
                   /*zero_tail=*/false};
  shape.encoding = static_cast<Encoding>(clamped(options["fp8"][0], 0, 3));
  shape.combines_directly = options["direct"][0];
  const auto rig = make_rig(num_ranks, int64_t{options["workspace_mib"][0]} << 20);
  std::vector<int32_t> members(num_ranks), labels;
  std::iota(members.begin(), members.end(), 0);
  for (int rank : members) labels.push_back(rank / std::max(options["domain"][0], 1));
  std::vector<RankLayer> layers;
  for (int rank : members) {
    const auto own_ids = ids.begin() + int64_t{rank} * num_entries;
    const RankLayer& layer = layers.emplace_back(*rig, rig->endpoint(rank), members, labels, shape,
                                                 std::vector(own_ids, own_ids + num_entries),
                                                 /*timeout_ns=*/5'000'000'000);
    fill_with_noise(*rig, layer.tokens.base, num_tokens * shape.row_bytes(), random);
    fill_with_noise(*rig, layer.rows.base, shape.capacity * shape.row_bytes(), random);
    rig->copy(layer.weights, std::vector<float>(shape.num_entries(), 0.3f).data(),
              shape.num_entries() * sizeof(float));
  }
  time_floor(*rig, options, shape);
  record(*rig, layers, {Operation::kPlan}, 1)();  // Every column needs its tables.
  printf("  sms warps chunk parts  cuts ahead");
  for (int column : options["columns"]) printf(" %9s", kColumns[column].title);
  puts("   (us)");
  std::vector<Tuning> tunings{{}};
  tunings[0].max_sms = current_device_info().num_sms / num_ranks;
  const auto vary = [&](const char* name, int Tuning::* field) {
    std::vector<Tuning> varied;
    for (Tuning tuning : tunings) {
      for (int value : options[name]) {
        tuning.*field = value;
        varied.push_back(tuning);
      }
    }
    tunings = varied;
  };
  vary("sms", &Tuning::num_sms);
  vary("warps", &Tuning::workers_per_sm);
  vary("chunk", &Tuning::chunk_tokens);
  vary("parts", &Tuning::num_parts);
  vary("cuts", &Tuning::num_cuts);
  vary("ahead", &Tuning::num_chunks_ahead);
  for (const Tuning& tuning : tunings) time_operations(*rig, options, layers, tuning);
}

}  // namespace
}  // namespace jax_ep::testing

int main(int argc, char** argv) {
  try {
    jax_ep::testing::run_benchmark(jax_ep::testing::parse(argc, argv));
  } catch (const std::exception& error) {
    fprintf(stderr, "native_driver: %s\n", error.what());
    return 1;
  }
}
