// The transport of a process with one GPU, which may go on after its group has lost ranks.
//
// The workspace is cut into regions, each with its own flags and endpoint. After a loss the
// survivors move to the next one, so a rank that was only late can write nothing that they still
// read. They move between two programs, because after a failure a program may take other branches
// on each rank. Programs are numbered in the order of their first exchanges.
//
// jax_ep/runtime/recovery.py agrees with the others on who is lost, and on the program.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>

#include "xla_ffi/runtime/session.h"

namespace jax_ep {

class Recovery : public Transport {
 public:
  struct Status {
    std::vector<int> group;  // Its processes. Empty before the first exchange.
    std::string failure;     // In the newest region, or "".
    bool is_loss;            // Whether that can come of a silent rank.
    std::set<int> blamed, overdue;
  };

  // A member for each region. With one, every failure is final.
  explicit Recovery(std::vector<Member> regions);

  const Endpoint& endpoint(int) const override { return members[0].endpoint; }
  Group find_group(int device, int64_t run_id, const GroupFinder& find) override;
  std::string launch(const Group& group, const std::function<void()>& kernels) override;
  std::string failure() const override;

  Status status() const;

  // Holds back further programs until `resume` or `give_up`. Returns the first of them.
  int64_t pause();
  void resume(const std::set<int>& lost, int64_t first_program);
  void give_up(const std::string& failure);

  // Those that the next program will go without, as it will on all survivors.
  std::set<int> lost_processes();

 protected:
  void forget_failure();

 private:
  struct Era {
    Endpoint endpoint;
    int64_t first_program;
  };

  const Era& settle(int64_t program, std::unique_lock<std::mutex>& lock);
  void check_group(const Group& group);

  mutable std::mutex mutex_;
  std::condition_variable has_decided_;
  std::vector<Era> eras_;  // One for each region that has come into use.
  std::set<int> group_;
  uint64_t timeout_ns_ = 0;
  std::optional<int64_t> run_id_;
  int64_t num_begun_ = 0;
  int64_t num_settled_ = 0;  // Programs whose era can no longer change.
  bool is_paused_ = false;
  std::string final_failure_;
};

namespace session {

// Throws unless the open transport is one.
Recovery& recovery();

}  // namespace session
}  // namespace jax_ep
