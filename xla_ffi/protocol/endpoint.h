// One process's end of the protocol: its private state, and its view of all workspaces. Where one
// process drives several GPUs, each of them counts as a process.
#pragma once

#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "xla_ffi/protocol/group.h"

namespace jax_ep {

struct Endpoint {
  int process;
  std::vector<char*> workspaces;  // By process. Null where it is not mapped here.
  int64_t num_workspace_bytes;
  RankState* state;
  Report* report;
  void* network_context = nullptr;
  std::set<int> lost = {};  // Processes that its groups go on without.

  network::Port port() const { return {workspaces[process], network_context}; }

  // The processes whose workspaces are mapped here.
  std::vector<int> mapped() const {
    std::vector<int> processes;
    for (size_t index = 0; index < workspaces.size(); ++index) {
      if (workspaces[index] != nullptr) processes.push_back(index);
    }
    return processes;
  }

  // `members` lists the group's processes in rank order, and must include this one. Those with
  // equal `labels` share a domain.
  Group group(const int32_t* members, const int32_t* labels, int size, uint64_t timeout_ns) const {
    const int num_processes = workspaces.size();
    if (size > kMaxRanks || num_processes > kMaxProcesses) {
      throw std::invalid_argument("the expert group or the job has too many processes");
    }
    Group group{-1, 0, num_processes, num_workspace_bytes, timeout_ns, state, report, port()};
    int32_t living_labels[kMaxRanks];
    for (int rank = 0; rank < size; ++rank) {
      if (members[rank] < 0 || members[rank] >= num_processes) throw unreachable(members[rank]);
      if (lost.count(members[rank])) {
        group.lost[group.num_lost++] = rank;
        continue;
      }
      if (members[rank] == process) group.rank = group.size;
      living_labels[group.size] = labels[rank];
      group.processes[group.size++] = members[rank];
    }
    group.domains = Domains(living_labels, group.size);
    if (group.rank < 0) throw std::invalid_argument("this GPU is not in the expert group");
    if (group.num_near() > kMaxDomainRanks) {
      throw std::invalid_argument("the expert group has too many ranks in one NVLink domain");
    }
    for (int index = 0; index < group.num_near(); ++index) {
      const int member = group.processes[group.near(index)];
      if (workspaces[member] == nullptr) throw unreachable(member);
      group.workspaces[index] = workspaces[member];
    }
    return group;
  }

 private:
  std::invalid_argument unreachable(int member) const {
    return std::invalid_argument("the job's GPU " + std::to_string(process) +
                                 " cannot reach the workspace of its GPU " +
                                 std::to_string(member));
  }
};

}  // namespace jax_ep
