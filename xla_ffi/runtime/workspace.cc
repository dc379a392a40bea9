#include "xla_ffi/runtime/workspace.h"

#include <future>
#include <memory>
#include <utility>

#include "xla_ffi/kernels/stream_launcher.h"
#include "xla_ffi/protocol/report.h"

namespace jax_ep {

void on_new_thread(const std::function<void()>& action) {
  std::async(std::launch::async, action).get();
}

void on_gpu(int ordinal, const std::function<void()>& action) {
  on_new_thread([&] {
    check_cuda(cudaSetDevice(ordinal), "selecting the GPU");
    action();
  });
}

Endpoint open_endpoint(int process, std::vector<char*> workspaces, int64_t num_workspace_bytes) {
  const int num_processes = workspaces.size();
  const int64_t header_bytes = staging_offset(num_processes);
  if (num_workspace_bytes < header_bytes) {
    throw std::invalid_argument("the workspace has no room for its flags");
  }
  RankState* state;
  Report* report;
  check_cuda(cudaMalloc(reinterpret_cast<void**>(&state), RankState::num_bytes(num_processes)),
             "allocating a rank's state");
  // With unified addressing, the GPU reaches pinned memory through the host's own pointer.
  check_cuda(cudaHostAlloc(reinterpret_cast<void**>(&report), sizeof(Report), cudaHostAllocMapped),
             "allocating the failure report");
  *report = {};
  check_cuda(cudaMemset(state, 0, RankState::num_bytes(num_processes)), "zeroing a rank's state");
  check_cuda(cudaMemset(workspaces[process], 0, header_bytes), "zeroing the workspace's flags");
  check_cuda(cudaStreamSynchronize(nullptr), "preparing the workspace");
  return {process, std::move(workspaces), num_workspace_bytes, state, report};
}

std::vector<Member> open_regions(int ordinal, int process, std::vector<char*> workspaces,
                                 int64_t num_region_bytes, int num_regions) {
  std::vector<Member> regions;
  for (int index = 0; index < num_regions; ++index) {
    regions.push_back({ordinal, open_endpoint(process, workspaces, num_region_bytes)});
    for (char*& workspace : workspaces) workspace += workspace == nullptr ? 0 : num_region_bytes;
  }
  return regions;
}

void close_endpoint(const Endpoint& endpoint) {
  const auto closed = std::make_unique<RankState>();
  closed->is_closed = true;
  check_cuda(cudaMemcpy(endpoint.state, closed.get(), sizeof(RankState), cudaMemcpyHostToDevice),
             "closing the workspace");
  check_cuda(cudaStreamSynchronize(nullptr), "closing the workspace");
  *endpoint.report = {};
}

std::vector<int> shake_hands(const Endpoint& endpoint, Launcher& launcher,
                             const std::vector<int>& processes, Contact::Way way, uint64_t word,
                             uint64_t listen_ns) {
  const int num_processes = endpoint.workspaces.size();
  Contact* contacts;
  check_cuda(cudaHostAlloc(reinterpret_cast<void**>(&contacts), num_processes * sizeof(Contact),
                           cudaHostAllocMapped),
             "allocating for the handshake");
  const std::unique_ptr<Contact, cudaError_t (*)(void*)> owner(contacts, cudaFreeHost);
  std::fill_n(contacts, num_processes, Contact{});
  for (int process : processes) contacts[process] = {endpoint.workspaces.at(process), way, false};
  launcher.handshake({endpoint.port(), endpoint.process, num_processes, contacts, word,
                      /*listens=*/listen_ns > 0, listen_ns});
  check_cuda(cudaStreamSynchronize(nullptr), "the handshake");
  std::vector<int> heard;
  for (int process : processes) {
    if (contacts[process].is_heard) heard.push_back(process);
  }
  return heard;
}

std::vector<uint64_t> copy_stats(const Endpoint& endpoint) {
  const int64_t num_bytes = RankState::num_bytes(endpoint.workspaces.size());
  std::vector<uint64_t> words(num_bytes / sizeof(uint64_t));
  cudaStream_t stream;
  check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  const std::unique_ptr<CUstream_st, cudaError_t (*)(cudaStream_t)> owner(stream,
                                                                          cudaStreamDestroy);
  check_cuda(
      cudaMemcpyAsync(words.data(), endpoint.state, num_bytes, cudaMemcpyDeviceToHost, stream),
      "reading the statistics");
  check_cuda(cudaStreamSynchronize(stream), "reading the statistics");
  return list_stats(*reinterpret_cast<RankState*>(words.data()), endpoint.workspaces.size());
}

}  // namespace jax_ep
