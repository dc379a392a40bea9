// What the host reads of a rank: its failure in words, and its statistics.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "xla_ffi/protocol/layout.h"

namespace jax_ep {

const char* name_of(Operation operation);

// The first failure as a sentence, or "" if there has been none. Safe while kernels are running.
// `noun` is what the protocol's processes really are.
std::string read_report(Report& report, const char* noun = "process");

// The processes that a complete report holds to be silent.
std::set<int> blamed_processes(const Report& report);

// For jax_ep/runtime/stats.py: the three totals of `Traffic`, the nanoseconds spent waiting for
// each process, those for which each was late, and the tokens of each expert.
std::vector<uint64_t> list_stats(RankState& state, int num_processes);

}  // namespace jax_ep
