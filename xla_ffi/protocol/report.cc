#include "xla_ffi/protocol/report.h"

#include <iterator>
#include <sstream>

namespace jax_ep {
namespace {

std::string name_rank(const Report& report, int rank, const std::string& noun) {
  return "rank " + std::to_string(report.original_ranks[rank]) + " (" + noun + " " +
         std::to_string(report.processes[rank]) + ")";
}

// The process may belong to another expert group, where its rank means nothing to the reader.
std::string name_process(const Report& report, int process, const std::string& noun) {
  for (int rank = 0; rank < report.num_ranks; ++rank) {
    if (report.processes[rank] == process) return name_rank(report, rank, noun);
  }
  return noun + " " + std::to_string(process);
}

std::string name_missing(const Report& report, const std::string& noun) {
  std::string names;
  for (int rank = 0; rank < report.num_ranks; ++rank) {
    if (report.missing[rank]) names += (names.empty() ? "" : ", ") + name_rank(report, rank, noun);
  }
  return names;
}

}  // namespace

const char* name_of(Operation operation) {
  constexpr const char* kNames[] = {"plan", "dispatch", "combine", "combine's gradient",
                                    "low_latency_dispatch"};
  return kNames[static_cast<int>(operation) % std::size(kNames)];
}

std::string read_report(Report& report, const char* noun) {
  // Pairs with the release in `FailureReporter::run`.
  const auto failure = static_cast<Failure>(SystemAtomic::acquire(report.failure));
  if (failure == Failure::kNone) return "";

  const double timeout_s = report.timeout_ns / 1e9;
  std::ostringstream text;
  text << name_of(report.operation) << " failed on " << name_rank(report, report.rank, noun)
       << ": ";
  switch (failure) {
    case Failure::kMissing:
      text << "no answer from " << name_missing(report, noun) << " within timeout_s=" << timeout_s
           << ". That " << noun << " is dead or stuck, or did not make this call.";
      break;
    case Failure::kMismatch:
      text << "it has " << report.num_tokens << " tokens and top-" << report.top_k;
      if (report.operation != Operation::kPlan)
        text << " with rows of " << report.row_bytes << " bytes";
      text << ", but " << name_rank(report, report.peer, noun) << " ran "
           << name_of(report.peer_operation)
           << (report.peer_operation == report.operation
                   ? " with other shapes or settings, or as another call"
                   : "")
           << ". All ranks must run the same operations in the same order.";
      break;
    case Failure::kPeerGaveUp:
      text << (report.peer < 0 ? "a rank of another expert group"
                               : name_rank(report, report.peer, noun))
           << " gave up";
      if (report.blamed_process >= 0) {
        text << ". The cause is " << name_process(report, report.blamed_process, noun)
             << ", which failed first or did not answer within timeout_s=" << timeout_s;
      } else {
        text << ". Unless another rank's error names a cause, a rank came just after timeout_s="
             << timeout_s << " had run out";
      }
      text << ".";
      break;
    case Failure::kOverlap:
      text << "another operation was running on this rank at the same time. Operations share one "
              "workspace, so XLA's concurrent command-buffer scheduling must be off.";
      break;
    default:
      text << "it was compiled before jax_ep.shutdown(), and must be compiled again.";
  }
  text << " Its result, and that of every later exchange, is poisoned.";
  return text.str();
}

std::set<int> blamed_processes(const Report& report) {
  std::set<int> blamed;
  if (report.blamed_process >= 0) blamed.insert(report.blamed_process);
  for (int rank = 0; rank < report.num_ranks; ++rank) {
    if (report.missing[rank]) blamed.insert(report.processes[rank]);
  }
  return blamed;
}

std::vector<uint64_t> list_stats(RankState& state, int num_processes) {
  const Stats& stats = state.stats;
  std::vector<uint64_t> list{stats.traffic.num_messages, stats.traffic.num_row_bytes,
                             stats.traffic.num_table_bytes};
  for (Stopwatch PeerState::* stopwatch : {&PeerState::waiting, &PeerState::lateness}) {
    for (int process = 0; process < num_processes; ++process) {
      list.push_back((state.peer(process).*stopwatch).total_ns);
    }
  }
  list.insert(list.end(), stats.expert_tokens, stats.expert_tokens + stats.num_experts);
  return list;
}

}  // namespace jax_ep
