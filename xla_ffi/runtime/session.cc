#include "xla_ffi/runtime/session.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "xla_ffi/runtime/workspace.h"

namespace jax_ep::session {
namespace {

// Held while opening or closing. Handlers take only `mutex`, which is never held across a call to
// CUDA.
std::recursive_mutex changing;
std::mutex mutex;
// Closed transports stay, since a CUDA graph that outlived one reports its failure there. Never
// destroyed, because XLA's threads may still be running at exit.
auto& transports = *new std::vector<std::unique_ptr<Transport>>;
bool is_open = false;

}  // namespace

void open(const std::function<std::unique_ptr<Transport>()>& connect) {
  const std::lock_guard change(changing);
  // The caller may have given up on an earlier call, which then succeeded.
  close(/*all_are_well=*/false);
  std::unique_ptr<Transport> connected = connect();
  const std::lock_guard lock(mutex);
  transports.push_back(std::move(connected));
  is_open = true;
}

void close(bool all_are_well) {
  const std::lock_guard change(changing);
  if (const std::lock_guard lock(mutex); !std::exchange(is_open, false)) return;
  std::vector<Member> all;
  for (const auto& each : transports) {
    all.insert(all.end(), each->members.begin(), each->members.end());
  }
  transports.back()->close(all, all_are_well);
}

Transport& transport() {
  const std::lock_guard lock(mutex);
  if (!is_open) throw stale_program();
  return *transports.back();
}

std::string failure() {
  const std::lock_guard lock(mutex);
  for (const auto& each : transports) {
    if (std::string found = each->failure(); !found.empty()) return found;
  }
  return "";
}

std::vector<uint64_t> read_stats() {
  std::vector<uint64_t> totals;
  for (const Member& member : transport().members) {
    std::vector<uint64_t> own;
    on_gpu(member.ordinal, [&] { own = copy_stats(member.endpoint); });
    totals.resize(std::max(totals.size(), own.size()));
    std::transform(own.begin(), own.end(), totals.begin(), totals.begin(), std::plus<>());
  }
  return totals;
}

}  // namespace jax_ep::session
