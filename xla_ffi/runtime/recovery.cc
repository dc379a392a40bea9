#include "xla_ffi/runtime/recovery.h"

#include <algorithm>
#include <chrono>

#include "xla_ffi/protocol/report.h"

namespace jax_ep {
namespace {

Failure failure_of(const Endpoint& endpoint) {
  return static_cast<Failure>(SystemAtomic::acquire(endpoint.report->failure));
}

bool is_loss(Failure failure) {
  return failure == Failure::kMissing || failure == Failure::kPeerGaveUp;
}

}  // namespace

Recovery::Recovery(std::vector<Member> regions)
    : Transport(std::move(regions)), eras_{{members[0].endpoint, 0}} {}

Group Recovery::find_group(int, int64_t run_id, const GroupFinder& find) {
  if (members.size() == 1) return find(members[0].endpoint);
  std::unique_lock lock(mutex_);
  if (run_id_ != run_id) ++num_begun_;
  run_id_ = run_id;
  const Group group = find(settle(num_begun_ - 1, lock).endpoint);
  check_group(group);
  timeout_ns_ = group.timeout_ns;
  return group;
}

std::string Recovery::launch(const Group&, const std::function<void()>& kernels) {
  if (const std::lock_guard lock(mutex_); !final_failure_.empty()) return final_failure_;
  kernels();
  return "";
}

std::string Recovery::failure() const {
  const std::lock_guard lock(mutex_);
  if (!final_failure_.empty()) return final_failure_;
  for (const Member& member : members) {
    const Failure failure = failure_of(member.endpoint);
    if (failure == Failure::kNone || (members.size() > 1 && is_loss(failure))) continue;
    return read_report(*member.endpoint.report);
  }
  return "";
}

Recovery::Status Recovery::status() const {
  const std::lock_guard lock(mutex_);
  Status status{{group_.begin(), group_.end()}, "", false, {}, {}};
  const Endpoint& newest = eras_.back().endpoint;
  const Failure failure = failure_of(newest);
  if (failure == Failure::kNone) return status;
  Report& report = *newest.report;
  status.failure = read_report(report);
  status.is_loss = is_loss(failure);
  status.blamed = blamed_processes(report);
  for (int rank = 0; rank < report.num_ranks; ++rank) {
    if (report.overdue[rank]) status.overdue.insert(report.processes[rank]);
  }
  return status;
}

int64_t Recovery::pause() {
  const std::lock_guard lock(mutex_);
  is_paused_ = true;
  return std::max(num_settled_, eras_.back().first_program);
}

void Recovery::resume(const std::set<int>& lost, int64_t first_program) {
  const std::lock_guard lock(mutex_);
  Endpoint next = members.at(eras_.size()).endpoint;
  next.lost = eras_.back().endpoint.lost;
  next.lost.insert(lost.begin(), lost.end());
  eras_.push_back({next, first_program});
  is_paused_ = false;
  has_decided_.notify_all();
}

void Recovery::give_up(const std::string& failure) {
  const std::lock_guard lock(mutex_);
  final_failure_ = failure;
  has_decided_.notify_all();
}

void Recovery::forget_failure() { give_up(""); }

std::set<int> Recovery::lost_processes() {
  if (members.size() == 1) return {};
  std::unique_lock lock(mutex_);
  return settle(num_begun_, lock).endpoint.lost;
}

// A program that comes before the newest era runs in an earlier one, whose alarm makes it fail.
const Recovery::Era& Recovery::settle(int64_t program, std::unique_lock<std::mutex>& lock) {
  const auto is_decided = [&] {
    return program < num_settled_ || !final_failure_.empty() ||
           (!is_paused_ && failure_of(eras_.back().endpoint) == Failure::kNone);
  };
  // The agreement has its own, shorter bound. This one is for a thread that cannot run.
  const auto longest = 2 * std::chrono::nanoseconds(timeout_ns_) + std::chrono::minutes(1);
  if (!has_decided_.wait_for(lock, longest, is_decided)) {
    final_failure_ =
        "a rank was lost, and this process did not get to agree on it with the others.";
  }
  num_settled_ = std::max(num_settled_, program + 1);
  return *std::find_if(eras_.rbegin(), eras_.rend(),
                       [&](const Era& era) { return era.first_program <= program; });
}

void Recovery::check_group(const Group& group) {
  const uint16_t *first = group.processes, *last = first + group.size;
  if (group_.empty()) group_.insert(first, last);
  if (static_cast<int>(group_.size()) != group.original_size() ||
      !std::all_of(first, last, [&](int process) { return group_.count(process); })) {
    throw std::invalid_argument(
        "with on_failure=\"continue\", a process must have the same peers in every exchange, and "
        "this one's expert group has other processes than its first had");
  }
}

Recovery& session::recovery() { return dynamic_cast<Recovery&>(transport()); }

}  // namespace jax_ep
