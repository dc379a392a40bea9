// One process with a thread and a stream for each rank, through peer access and the FFI
// handlers. Ranks are dealt to the GPUs in turn, so one GPU is enough.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "tests/native/cuda_rig.h"
#include "tests/native/ffi_call.h"
#include "tests/native/reference.h"
#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/protocol/report.h"
#include "xla_ffi/runtime/peer_access.h"
#include "xla_ffi/runtime/session.h"

namespace jax_ep::testing {
namespace {

constexpr uint64_t kSecondNs = 1'000'000'000;
constexpr int kDevices[] = {5, 2, 7, 0, 11, 3, 9, 4};  // As XLA might number them.
constexpr int64_t kWorkspaceBytes = 8 << 20;

int ordinal_of(int gpu) {
  int count;
  check_cuda(cudaGetDeviceCount(&count), "counting GPUs");
  return gpu % count;
}

void select_gpu(int gpu) { check_cuda(cudaSetDevice(ordinal_of(gpu)), "selecting a GPU"); }

// Made once and used at once, for the reason that gpu_rig.cc gives.
cudaStream_t stream_of(int gpu) {
  static const std::vector<cudaStream_t> all = [] {
    std::vector<cudaStream_t> made(std::size(kDevices));
    for (size_t index = 0; index < made.size(); ++index) {
      select_gpu(index);
      Counters* unused;
      check_cuda(cudaMalloc(reinterpret_cast<void**>(&unused), sizeof(Counters)), "allocating");
      check_cuda(cudaStreamCreateWithFlags(&made[index], cudaStreamNonBlocking), "a new stream");
      zero_counters(unused, made[index]);
      check_cuda(cudaStreamSynchronize(made[index]), "trying a stream");
      check_cuda(cudaFree(unused), "freeing");
    }
    return made;
  }();
  return all[gpu];
}

void expect_words(const std::string& text, const std::string& words) {
  expect(text.find(words) != std::string::npos, "'" + words + "' is not in '" + text + "'");
}

// Connects when it is made. The rig's processes are the GPUs of `peer_access`.
class PeersRig : public CudaRig {
 public:
  explicit PeersRig(int num_gpus) {
    std::vector<peer_access::Gpu> gpus;
    for (int gpu = 0; gpu < num_gpus; ++gpu) gpus.push_back({kDevices[gpu], ordinal_of(gpu)});
    for (const peer_access::Status& status :
         peer_access::connect(gpus, kWorkspaceBytes, kSecondNs)) {
      expect(status.obstacle.empty(), status.obstacle);
      expect(status.heard.size() == gpus.size(), "a handshake was not heard");
      num_sms = std::min(num_sms, status.num_sms);
    }
    for (int gpu = 0; gpu < num_gpus; ++gpu) {
      endpoints_.push_back(session::transport().endpoint(kDevices[gpu]));
      launchers_.emplace_back(stream_of(gpu));
    }
  }

  Launcher& launcher(int gpu, bool) override { return launchers_[gpu]; }
  void finish(int) override {}  // `on_each` does it, where it can catch an error.
  void close(int) override { throw std::logic_error("GPUs are disconnected together"); }

  // Returns what each GPU's thread threw, or "".
  std::vector<std::string> on_each(const std::function<void(int)>& program) {
    std::vector<std::string> errors(endpoints_.size());
    run([&](int gpu) {
      try {
        select_gpu(gpu);
        program(gpu);
        check_cuda(cudaStreamSynchronize(stream_of(gpu)), "running the kernels");
      } catch (const std::exception& error) {
        errors[gpu] = error.what();
      }
    });
    return errors;
  }

  void expect_success(const std::function<void(int)>& program) {
    for (const std::string& error : on_each(program)) expect(error.empty(), error);
  }

  int num_sms = 1 << 20;

 private:
  std::vector<StreamLauncher> launchers_;
};

// A layer on a mesh, which lists the GPUs of one group after another.
class Program {
 public:
  Program(PeersRig& rig, std::vector<int32_t> mesh, int num_ranks, const LayerShape& shape,
          std::mt19937& random, uint64_t timeout_ns = 5 * kSecondNs)
      : rig_(rig), mesh_(std::move(mesh)) {
    for (auto first = mesh_.begin(); first != mesh_.end(); first += num_ranks) {
      const std::vector<int32_t> members(first, first + num_ranks), labels(num_ranks);
      const Reference& reference = references_.emplace_back(shape, num_ranks, random);
      for (int rank = 0; rank < num_ranks; ++rank) {
        select_gpu(members[rank]);
        RankLayer layer(rig, rig.endpoint(members[rank]), members, labels, shape,
                        reference.rank(rank).ids, timeout_ns);
        reference.upload(rig, layer);
        layers_.emplace(members[rank], Part{layer, reference});
      }
    }
  }

  RankLayer& layer(int gpu) { return layers_.at(gpu).layer; }

  void verify() {
    const std::string failure = session::failure();
    expect(failure.empty(), failure);
    for (const auto& [gpu, part] : layers_) part.reference.verify(rig_, part.layer);
  }

  // Through its handler, with the operands that jax_ep/backends/cuda.py gives it.
  void call(int gpu, Operation operation) {
    const RankLayer& own = layer(gpu);
    const LayerShape& shape = own.shape;
    const int64_t num_tokens = shape.num_tokens, top_k = shape.top_k;
    const auto type =
        shape.type == ElementType::kFloat32 ? XLA_FFI_DataType_F32 : XLA_FFI_DataType_BF16;
    const auto integers = [](int32_t* data, std::vector<int64_t> dimensions) {
      return FfiBuffer{data, XLA_FFI_DataType_S32, dimensions};
    };
    const auto floats = [&](float* data) {
      return FfiBuffer{data, XLA_FFI_DataType_F32, {num_tokens, top_k}};
    };
    const auto tokens = [&](Rows x) { return FfiBuffer{x.base, type, {num_tokens, shape.hidden}}; };
    const auto rows = [&](Rows x) {
      return FfiBuffer{x.base, type, {shape.capacity, shape.hidden}};
    };
    const auto after_tables = [&](std::vector<FfiBuffer> rest) {
      rest.insert(rest.begin(),
                  {integers(own.routing.owners, {num_tokens, top_k}),
                   integers(own.routing.entry_rows, {own.group.size, num_tokens, top_k}),
                   integers(own.routing.group_sizes, {shape.num_local_experts}),
                   integers(own.routing.expert_counts, {shape.num_local_experts})});
      return rest;
    };
    const FfiBuffer ids = integers(own.expert_ids, {num_tokens, top_k}),
                    dropped = integers(own.counters, {}), invalid = integers(own.counters + 1, {});
    FfiCall call(stream_of(gpu), kDevices[gpu]);
    set_attributes(call, own);
    const auto run = [&](const std::string& name, std::vector<FfiBuffer> arguments,
                         std::vector<FfiBuffer> results) {
      results.insert(results.begin(), {own.scratch, XLA_FFI_DataType_U8, {kCountersBytes}});
      call.run("jax_ep_" + name + "_uncaptured", arguments, results);
    };
    switch (operation) {
      case Operation::kPlan:
        return run("plan", {ids}, after_tables({dropped, invalid}));
      case Operation::kDispatch:
        return run("dispatch", after_tables({tokens(own.tokens)}), {rows(own.dispatched[0])});
      case Operation::kLowLatencyDispatch:
        return run("low_latency_dispatch", {ids, tokens(own.tokens)},
                   after_tables({dropped, invalid, rows(own.dispatched[0])}));
      case Operation::kCombine:
        return run("combine", after_tables({rows(own.rows), floats(own.weights)}),
                   {tokens(own.combined)});
      case Operation::kCombineGrad:
        return run("combine_grad",
                   after_tables({tokens(own.tokens), floats(own.weights), rows(own.rows)}),
                   {rows(own.row_gradients), floats(own.dots)});
    }
  }

 private:
  struct Part {
    RankLayer layer;
    const Reference& reference;
  };

  void set_attributes(FfiCall& call, const RankLayer& own) const {
    call.set_array("processes", mesh_);
    call.set_array("domains", std::vector<int32_t>(mesh_.size()));
    call.set("num_ranks", own.group.size);
    call.set("capacity", own.shape.capacity);
    call.set("alignment", own.shape.alignment);
    call.set_flag("zero_tail", own.shape.zero_tail);
    for (const char* name : {"num_sms", "max_sms"}) call.set(name, rig_.num_sms);
    call.set("timeout_ns", own.group.timeout_ns);
    for (const char* name : {"chunk_tokens", "call_site"}) call.set(name, 0);
    call.set_flag("is_direct", false);
    call.set_flag("is_planned", true);
    call.set_scalar("encoding", XLA_FFI_DataType_S32, Encoding::kExact);
  }

  PeersRig& rig_;
  std::vector<int32_t> mesh_;
  std::list<Reference> references_;
  std::map<int, Part> layers_;
};

const LayerShape kSmall{
    /*num_tokens=*/9,     /*top_k=*/2,     /*num_local_experts=*/2,
    /*capacity=*/72,      /*alignment=*/1, /*hidden=*/8,
    ElementType::kFloat32};
// Its combine takes several passes on three ranks or more.
const LayerShape kLarge{/*num_tokens=*/1100,     /*top_k=*/2,
                        /*num_local_experts=*/3,
                        /*capacity=*/2000,       /*alignment=*/8,
                        /*hidden=*/2048,         ElementType::kBfloat16};

// What XLA may do between two of our calls. Without the handlers' meetings, this waits for a peer's
// kernel on the same GPU, which is waiting for this thread's.
void block_in_cuda(std::mt19937& random) {
  std::this_thread::sleep_for(std::chrono::microseconds(random() % 3000));
  void* memory;
  check_cuda(cudaMalloc(&memory, 4 << 20), "allocating");
  check_cuda(cudaDeviceSynchronize(), "waiting for the GPU");
  check_cuda(cudaFree(memory), "freeing");
}

void run_layer(PeersRig& rig, int num_gpus, int num_ranks, const LayerShape& shape, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> mesh(num_gpus);
  std::iota(mesh.begin(), mesh.end(), 0);
  std::shuffle(mesh.begin(), mesh.end(), random);
  Program program(rig, mesh, num_ranks, shape, random);
  std::vector<Operation> order{Operation::kPlan, Operation::kDispatch};
  if (seed % 2) order = {Operation::kLowLatencyDispatch};
  order.insert(order.end(), {Operation::kCombine, Operation::kCombineGrad});
  rig.expect_success([&](int gpu) {
    std::mt19937 delays(seed * kMaxRanks + gpu);
    for (Operation operation : order) {
      if (num_ranks == num_gpus) block_in_cuda(delays);  // Threads meet only within their group.
      program.call(gpu, operation);
    }
  });
  program.verify();
}

// It must come first, and it bypasses the meetings. If GPU 3 had to load combine's kernel now, CUDA
// could make it wait for the others' timeout, and they would report it missing.
void test_no_launch_has_to_load_a_kernel() {
  PeersRig rig(4);
  std::mt19937 random(1);
  Program program(rig, {0, 1, 2, 3}, 4, kSmall, random);
  rig.expect_success([&](int gpu) { program.call(gpu, Operation::kPlan); });
  rig.expect_success([&](int gpu) {
    if (gpu == 3) std::this_thread::sleep_for(std::chrono::milliseconds(200));
    program.layer(gpu).run(gpu == 3 ? Operation::kCombine : Operation::kDispatch);
  });
  expect_words(read_report(*rig.endpoint(3).report, "GPU"), "ran dispatch");
  expect_words(session::failure(), "rank 3 (GPU 3)");
  for (const std::string& error :
       rig.on_each([&](int gpu) { program.call(gpu, Operation::kPlan); })) {
    expect_words(error, "CommunicationError: dispatch failed on rank 0 (GPU 0)");
  }
}

void test_layers_on_changing_meshes() {
  unsigned seed = 0;
  for (int num_gpus : {2, 3, 8}) {
    PeersRig rig(num_gpus);
    for (int num_ranks = num_gpus; num_ranks > 1; num_ranks /= 2) {
      for (const LayerShape& shape : {kSmall, kSmall, kLarge}) {
        run_layer(rig, num_gpus, num_ranks, shape, seed++);
      }
    }
    session::close(/*all_are_well=*/true);
  }
}

void test_the_stats_sum_over_gpus() {
  PeersRig rig(3);
  std::mt19937 random(2);
  Program program(rig, {2, 0, 1}, 3, kSmall, random);
  rig.expect_success([&](int gpu) { program.call(gpu, Operation::kPlan); });
  std::vector<uint64_t> wanted(3 * kSmall.num_local_experts);
  for (int gpu = 0; gpu < 3; ++gpu) {
    for (size_t id : rig.download(program.layer(gpu).expert_ids, kSmall.num_entries())) {
      if (id < wanted.size()) ++wanted[id];
    }
  }
  const std::vector<uint64_t> stats = session::read_stats();
  expect(stats.size() == 3 + 2 * 3 + wanted.size(), "the stats have another length");
  expect_equal({stats.end() - wanted.size(), stats.end()}, wanted, "the experts' tokens");
}

void test_a_missing_thread_is_named() {
  PeersRig rig(4);
  std::mt19937 random(3);
  Program program(rig, {3, 2, 1, 0}, 4, kSmall, random, kSecondNs / 2);
  const std::string words = "no answer from rank 1 (GPU 2) within timeout_s=0.5";
  const std::vector<std::string> errors = rig.on_each([&](int gpu) {
    if (gpu != 2) program.call(gpu, Operation::kPlan);
  });
  for (int gpu : {0, 1, 3}) expect_words(errors[gpu], words);
  expect_words(session::failure(), words);
  for (const std::string& error :
       rig.on_each([&](int gpu) { program.call(gpu, Operation::kPlan); })) {
    expect_words(error, words);
  }
}

void test_a_missing_kernel_is_named() {
  PeersRig rig(4);
  std::mt19937 random(4);
  Program program(rig, {3, 2, 1, 0}, 4, kSmall, random, kSecondNs / 2);
  rig.expect_success([&](int gpu) {
    if (gpu != 2) program.layer(gpu).run(Operation::kPlan);
  });
  expect_words(session::failure(), "rank 1 (GPU 2)");
  expect_equal(rig.download(program.layer(0).counters, 2), {-1, -1}, "poison");
}

void test_a_restart_after_failures() {
  PeersRig rig(4);
  run_layer(rig, 4, 4, kSmall, 0);
}

void test_a_gpu_without_room_is_left_out() {
  const auto statuses = peer_access::connect({{0, 0}, {1, 0}}, int64_t{1} << 40, kSecondNs);
  for (const peer_access::Status& status : statuses)
    expect_words(status.obstacle, "there is no room");
  check_cuda(cudaGetLastError(), "keeping the caller's error state");
}

void test_stale_programs_are_refused() {
  PeersRig rig(2);
  std::mt19937 random(5);
  Program program(rig, {0, 1}, 2, kSmall, random);
  session::close(/*all_are_well=*/true);
  for (const std::string& error :
       rig.on_each([&](int gpu) { program.call(gpu, Operation::kPlan); })) {
    expect_words(error, "compiled before jax_ep.shutdown()");
  }
  // As a CUDA graph would, with pointers to the workspaces that have been freed.
  rig.expect_success([&](int gpu) {
    program.layer(gpu).tuning.num_sms = 1;  // Refused blocks all write the same poison at once.
    program.layer(gpu).run(Operation::kPlan);
  });
  expect_words(session::failure(), "compiled before jax_ep.shutdown()");
  expect_equal(rig.download(program.layer(0).counters, 2), {-1, -1}, "poison");
}

void test_only_the_plain_targets_may_be_captured() {
  for (const std::string operation :
       {"plan", "dispatch", "low_latency_dispatch", "combine", "combine_grad"}) {
    const std::string name = "jax_ep_" + operation;
    expect(FfiCall::is_capturable(name), name + " would stay out of command buffers");
    expect(!FfiCall::is_capturable(name + "_uncaptured"), name + " would skip the meetings");
  }
}

const std::pair<const char*, void (*)()> kTests[] = {
    {"no launch has to load a kernel", test_no_launch_has_to_load_a_kernel},
    {"layers on changing meshes", test_layers_on_changing_meshes},
    {"the stats sum over GPUs", test_the_stats_sum_over_gpus},
    {"a missing thread is named", test_a_missing_thread_is_named},
    {"a missing kernel is named", test_a_missing_kernel_is_named},
    {"a GPU without room is left out", test_a_gpu_without_room_is_left_out},
    {"a restart after failures", test_a_restart_after_failures},
    {"stale programs are refused", test_stale_programs_are_refused},
    {"only the plain targets may be captured", test_only_the_plain_targets_may_be_captured}};

// Returns what went wrong, or "".
std::string attempt(void (*step)()) try {
  step();
  return "";
} catch (const std::exception& error) {
  return std::string("FAILED: ") + error.what();
}

}  // namespace
}  // namespace jax_ep::testing

int main() {
  using namespace jax_ep::testing;
  alarm(180);  // Ends the process if anything hangs.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*overwrite=*/0);  // See gpu_rig.cc.
  setenv("CUDA_MODULE_LOADING", "LAZY", /*overwrite=*/0);
  setbuf(stdout, nullptr);
  bool has_failed = false;
  for (const auto& [name, test] : kTests) {
    printf("%s: ", name);
    std::string error = attempt([] { stream_of(0); });
    if (error.empty()) error = attempt(test);
    error += attempt([] { jax_ep::session::close(/*all_are_well=*/true); });
    puts(error.empty() ? "ok" : error.c_str());
    has_failed |= !error.empty();
  }
  puts(has_failed ? "FAILED" : "passed");
  return has_failed;
}
