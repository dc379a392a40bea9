// Runs the protocol on a rig and checks its results.
#include <cstdio>
#include <map>

#include "tests/native/faults.h"

namespace jax_ep::testing {
namespace {

constexpr char kUsage[] =
    "usage: protocol_test random|schedules|rings FIRST_SEED NUM_SEEDS [TIMEOUT_S]\n"
    "       protocol_test faults [DOMAINS]    a label for each of four ranks, such as 0011\n"
    "       protocol_test kills FIRST_SEED NUM_SEEDS    on the host only\n"
    "       protocol_test setup\n";

bool run(const std::vector<std::string>& words, std::string& doing) {
  doing = words.empty() ? "" : words[0];
  const auto for_each_seed = [&](auto test) {
    for (int seed = std::stoi(words[1]), left = std::stoi(words[2]); left > 0; ++seed, --left) {
      doing = "seed " + std::to_string(seed);
      test(seed);
    }
  };
  const std::map<std::string, Mode> modes{
      {"random", Mode::kAnyShape}, {"schedules", Mode::kAnySchedule}, {"rings", Mode::kRings}};
  if (modes.count(doing) && (words.size() == 3 || words.size() == 4)) {
    const Mode mode = modes.at(doing);
    const int timeout_s = words.size() == 4 ? std::stoi(words[3]) : is_gpu_rig() ? 5 : 60;
    for_each_seed([&](int seed) { test_random_layers(mode, seed, timeout_s * kSecondNs); });
  } else if (doing == "kills" && words.size() == 3) {
    for_each_seed(test_a_rank_killed_at_any_point);
  } else if (doing == "faults" &&
             (words.size() == 1 || (words.size() == 2 && words[1].size() == 4))) {
    test_faults(words.size() == 1 ? Labels(4) : Labels(words[1].begin(), words[1].end()));
  } else if (doing == "setup" && words.size() == 1) {
    test_the_handshake_hears_only_what_arrives();
    test_other_domains_are_refused();
    test_a_tag_is_never_met_twice();
  } else {
    return false;
  }
  return true;
}

}  // namespace
}  // namespace jax_ep::testing

int main(int argc, char** argv) {
  std::string doing;
  try {
    if (!jax_ep::testing::run({argv + 1, argv + argc}, doing)) {
      fputs(jax_ep::testing::kUsage, stderr);
      return 2;
    }
  } catch (const std::exception& error) {
    fprintf(stderr, "FAILED (%s): %s\n", doing.c_str(), error.what());
    return 1;
  }
  puts("passed");
}
