// Ranks that are missing, late or mismatched, in one domain and across several.
#pragma once

#include <map>

#include "tests/native/random_layers.h"

namespace jax_ep::testing {

using Labels = std::vector<int32_t>;

// Four ranks that have made a plan, and are about to go wrong.
struct Incident {
  Incident(const Labels& labels, uint64_t timeout_ns) {
    std::mt19937 random(1);
    const LayerShape shape{
        /*num_tokens=*/9,     /*top_k=*/2,     /*num_local_experts=*/2,
        /*capacity=*/72,      /*alignment=*/1, /*hidden=*/8,
        ElementType::kFloat32};
    const Reference reference(shape, 4, random);
    for (int rank = 0; rank < 4; ++rank) {
      layers.emplace_back(*rig, rig->endpoint(rank), std::vector<int32_t>{0, 1, 2, 3}, labels,
                          shape, reference.rank(rank).ids, 30 * kSecondNs);
      reference.upload(*rig, layers.back());
    }
    rig->run([&](int rank) { layers[rank].run(Operation::kPlan); });
    for (RankLayer& layer : layers) layer.group.timeout_ns = timeout_ns;
  }

  void expect_report(int rank, const std::string& words) const {
    const std::string report = read_report(*rig->endpoint(rank).report);
    expect(report.find(words) != std::string::npos, "'" + words + "' is not in '" + report + "'");
  }

  std::vector<char> result(int rank, Operation operation) const {
    const RankLayer& layer = layers[rank];
    const int64_t row_bytes = layer.shape.row_bytes();
    const std::pair<const char*, int64_t> results[] = {
        {reinterpret_cast<char*>(layer.counters), 2 * sizeof(int32_t)},
        {layer.dispatched[0].base, layer.shape.capacity * row_bytes},
        {layer.combined.base, layer.shape.num_tokens * row_bytes},
        {layer.row_gradients.base, layer.shape.capacity * row_bytes},
        {layer.dispatched[0].base, layer.shape.capacity * row_bytes}};
    const auto [start, num_bytes] = results[static_cast<int>(operation)];
    return rig->download(start, num_bytes);
  }

  void expect_poisoned(int rank, Operation operation) const {
    const std::vector<char> bytes = result(rank, operation);
    expect_equal(bytes, std::vector<char>(bytes.size(), kPoisonByte), "poison");
  }

  std::unique_ptr<Rig> rig = make_rig(4, 1 << 20);
  std::vector<RankLayer> layers;
};

inline void test_a_missing_rank_is_named(const Labels& labels, Operation operation) {
  Incident incident(labels, kSecondNs / 2);
  const Operation next =
      operation == Operation::kCombine ? Operation::kDispatch : Operation::kCombine;
  incident.rig->run([&](int rank) {
    if (rank == 2) return;
    incident.layers[rank].run(operation);
    incident.layers[rank].run(next);
  });
  for (int rank : {0, 1, 3}) {
    incident.expect_report(rank, "rank 2 (process 2)");
    incident.expect_poisoned(rank, operation);
    incident.expect_poisoned(rank, next);
  }
  // When it does turn up, it must not take what the others left behind for a result.
  incident.rig->run([&](int rank) {
    if (rank == 2) incident.layers[rank].run(operation);
  });
  incident.expect_report(2, "gave up");
  incident.expect_poisoned(2, operation);
}

// Rank 2 turns up while the others look for who is missing, so that they can blame nobody.
inline void test_a_rank_just_too_late_shows_as_a_timeout(const Labels& labels) {
  Incident incident(labels, kSecondNs / 2);
  const uint64_t yes = 1;
  const int64_t offset = Mailbox::offset(2) + offsetof(Mailbox, has_given_up);
  for (int rank : {0, 1, 3}) {
    incident.rig->copy(incident.rig->endpoint(rank).workspaces[rank] + offset, &yes, sizeof yes);
  }
  incident.rig->run([&](int rank) {
    if (rank != 2) incident.layers[rank].run(Operation::kDispatch);
  });
  for (int rank : {0, 1, 3}) {
    incident.expect_report(rank, "timeout_s=0.5");
    incident.expect_poisoned(rank, Operation::kDispatch);
  }
}

inline void test_other_shapes_are_refused(const Labels& labels, Operation operation) {
  Incident incident(labels, 30 * kSecondNs);
  incident.layers[1].routing.num_tokens -= 1;
  incident.rig->run([&](int rank) { incident.layers[rank].run(operation); });
  for (int rank : {0, 2, 3}) {
    incident.expect_report(rank, "rank 1 (process 1)");
    incident.expect_poisoned(rank, operation);
  }
  incident.expect_report(1, "it has 8 tokens");
}

inline void test_another_order_is_refused(const Labels& labels) {
  Incident incident(labels, 30 * kSecondNs);
  incident.rig->run([&](int rank) {
    incident.layers[rank].run(rank == 3 ? Operation::kCombine : Operation::kDispatch);
  });
  incident.expect_report(0, "rank 3 (process 3)");
  incident.expect_report(3, "ran dispatch");
  incident.expect_poisoned(0, Operation::kDispatch);
  incident.expect_poisoned(3, Operation::kCombine);
}

inline void test_a_closed_workspace_is_refused(const Labels& labels) {
  Incident incident(labels, 30 * kSecondNs);
  for (int rank = 0; rank < 4; ++rank) {
    incident.rig->close(rank);
    incident.layers[rank].tuning.num_sms = 1;  // Refused blocks all write the same poison at once.
  }
  incident.rig->run([&](int rank) { incident.layers[rank].run(Operation::kDispatch); });
  incident.expect_report(0, "compiled before jax_ep.shutdown()");
  incident.expect_poisoned(0, Operation::kDispatch);
}

inline void test_overlapping_operations_are_refused(const Labels& labels) {
  Incident incident(labels, 30 * kSecondNs);
  const uint64_t another_launch = 1;
  incident.layers[0].tuning.num_sms = 1;  // As above.
  incident.rig->copy(&incident.rig->endpoint(0).state->running, &another_launch, sizeof(uint64_t));
  incident.rig->run([&](int rank) { incident.layers[rank].run(Operation::kDispatch); });
  incident.expect_report(0, "another operation was running");
  incident.expect_report(1, "rank 0 (process 0)");
  incident.expect_poisoned(0, Operation::kDispatch);
  incident.expect_poisoned(1, Operation::kDispatch);
}

// As if one block of rank 0 had taken the lock, and another launch had then been refused.
inline void test_a_launch_that_holds_the_lock_keeps_all_of_its_blocks(const Labels& labels) {
  Incident incident(labels, 30 * kSecondNs);
  const uint64_t running =
      reinterpret_cast<uint64_t>(incident.layers[0].scratch) | RankState::kContested;
  incident.rig->copy(&incident.rig->endpoint(0).state->running, &running, sizeof running);
  incident.rig->run([&](int rank) { incident.layers[rank].run(Operation::kDispatch); });
  const std::string report = read_report(*incident.rig->endpoint(0).report);
  expect(report.empty(), report);
  incident.layers[0].tuning.num_sms = 1;  // As above.
  incident.rig->run([&](int rank) { incident.layers[rank].run(Operation::kCombine); });
  incident.expect_report(0, "another operation was running");
  incident.expect_poisoned(0, Operation::kCombine);
}

// It has greeted everyone, so that only those who wait for its rows know who is missing.
inline void test_a_rank_that_dies_after_its_hello_is_named(const Labels& labels,
                                                           Operation operation) {
  Incident incident(labels, kSecondNs / 2);
  // A dry run, on a rig of its own, shows what its hello will be.
  Incident rehearsal(labels, 30 * kSecondNs);
  rehearsal.rig->run([&](int rank) { rehearsal.layers[rank].run(operation); });
  const int64_t offset = Mailbox::flag_offset(2, Stamp::make(2, 0), kHelloFlag);
  for (int rank : {0, 1, 3}) {
    incident.rig->copy(incident.rig->endpoint(rank).workspaces[rank] + offset,
                       rehearsal.rig->endpoint(rank).workspaces[rank] + offset, sizeof(uint64_t));
  }
  incident.rig->run([&](int rank) {
    if (rank != 2) incident.layers[rank].run(operation);
  });
  for (int rank : {0, 1, 3}) {
    incident.expect_report(rank, "rank 2 (process 2)");
    incident.expect_poisoned(rank, operation);
  }
}

// The survivors go on in a fresh region of the workspace, as `Recovery` has them do.
inline void expect_to_go_on(const Labels& labels, LayerShape shape, const std::set<int>& lost,
                            std::mt19937& random) {
  shape.combines_directly = true;
  const auto rig = make_rig(4, 1 << 20);
  const Reference reference(shape, 4, random, lost);
  std::map<int, RankLayer> layers;
  for (int rank = 0; rank < 4; ++rank) {
    if (lost.count(rank)) continue;
    Endpoint endpoint = rig->endpoint(rank);
    endpoint.lost = lost;
    layers.try_emplace(rank, *rig, endpoint, std::vector{0, 1, 2, 3}, labels, shape,
                       reference.rank(rank).ids, 30 * kSecondNs);
    reference.upload(*rig, layers.at(rank));
  }
  rig->run([&](int rank) {
    for (Operation operation :
         {Operation::kLowLatencyDispatch, Operation::kCombine, Operation::kCombineGrad}) {
      if (!lost.count(rank)) layers.at(rank).run(operation);
    }
  });
  for (const auto& [rank, layer] : layers) reference.verify(*rig, layer);
}

// Whenever it dies, each result of a survivor is right or poisoned, the last is poisoned, and all
// blame it alone. Any 404 consecutive seeds kill it after each of 101 steps in each operation.
inline void test_a_rank_killed_at_any_point(unsigned seed) {
  std::mt19937 random(seed);
  Labels labels(4);
  for (int32_t& label : labels) label = random() % 3;
  const auto operation = static_cast<Operation>(1 + seed % 4);
  const int victim = random() % 4;
  Incident incident(labels, kSecondNs / 2), rehearsal(labels, 30 * kSecondNs);
  for (int rank = 0; rank < 4; ++rank) incident.layers[rank].tuning.chunk_tokens = 4;
  rehearsal.rig->run([&](int rank) { rehearsal.layers[rank].run(operation); });
  incident.rig->kill_after(victim, seed * 7 % 101);
  incident.rig->run([&](int rank) {
    incident.layers[rank].run(operation);
    for (int step = 0; step < 20; ++step) incident.layers[rank].run(Operation::kPlan);
  });
  std::set<int> blamed;
  for (int rank = 0; rank < 4; ++rank) {
    if (rank == victim) continue;
    incident.expect_report(rank, "rank " + std::to_string(victim) + " (process");
    incident.expect_poisoned(rank, Operation::kPlan);
    if (incident.result(rank, operation) != rehearsal.result(rank, operation)) {
      incident.expect_poisoned(rank, operation);
    }
    blamed.merge(blamed_processes(*incident.rig->endpoint(rank).report));
  }
  expect(blamed == std::set{victim}, "a survivor was blamed");
  expect_to_go_on(labels, incident.layers[0].shape, blamed, random);
}

inline void test_other_domains_are_refused() {
  Incident incident({0, 0, 1, 1}, 30 * kSecondNs);
  const int32_t members[] = {0, 1, 2, 3}, labels[] = {0, 1, 2, 2};
  incident.layers[3].group = incident.rig->endpoint(3).group(members, labels, 4, 30 * kSecondNs);
  incident.rig->run([&](int rank) { incident.layers[rank].run(Operation::kDispatch); });
  for (int rank : {0, 1, 2}) incident.expect_report(rank, "rank 3 (process 3)");
}

inline void test_a_slow_rank_shows_in_the_stats(const Labels& labels) {
  Incident incident(labels, 30 * kSecondNs);
  const auto stats_of = [&](int rank) {
    const auto* words = reinterpret_cast<uint64_t*>(incident.rig->endpoint(rank).state);
    std::vector<uint64_t> copy = incident.rig->download(words, RankState::num_bytes(4) / 8);
    return list_stats(*reinterpret_cast<RankState*>(copy.data()), 4);
  };
  const int kWaiting = 3, kLateness = kWaiting + 4;
  const uint64_t least_ns = kSecondNs / 10;
  incident.rig->run([&](int rank) {
    if (rank == 2) std::this_thread::sleep_for(std::chrono::nanoseconds(5 * least_ns));
    incident.layers[rank].run(Operation::kCombine);
  });
  for (int rank : {0, 1, 3}) {
    const std::vector<uint64_t> stats = stats_of(rank);
    const auto lateness = stats.begin() + kLateness;
    expect(std::max_element(lateness, lateness + 4) == lateness + 2, "another rank seems later");
    expect(lateness[2] > least_ns && stats[kWaiting + 2] > least_ns, "the wait was not counted");
  }
}

// Rank 1's first ids are not overwritten by the short operations that follow. When their tag comes
// round again, rank 0 must still wait for the new ones.
inline void test_a_tag_is_never_met_twice() {
  const auto rig = make_rig(2, 1 << 20);
  const auto run = [&](int num_tokens, int32_t id, int count, int delay_ms) {
    const LayerShape shape{num_tokens, 1, 1, /*capacity=*/100, 1, 1, ElementType::kFloat32};
    std::vector<RankLayer> layers;
    for (int rank : {0, 1}) {
      layers.emplace_back(*rig, rig->endpoint(rank), std::vector{0, 1}, Labels(2), shape,
                          std::vector(num_tokens, id), 30 * kSecondNs);
      layers[rank].tuning.num_sms = 1;
    }
    rig->run([&](int rank) {
      std::this_thread::sleep_for(std::chrono::milliseconds(rank * delay_ms));
      for (int i = 0; i < count; ++i) layers[rank].run(Operation::kPlan);
    });
    return rig->download(layers[0].routing.expert_counts, 1)[0];
  };
  expect(run(4, /*id=*/1, 1, 0) == 0, "the first plan is wrong");
  run(0, 0, 2 * kMaxChunkWords, 0);
  const uint64_t epoch = uint64_t{1} << 31;
  for (int i = 0; i < 4; ++i) {
    rig->copy(&rig->endpoint(i / 2).state->peer(i % 2).epoch, &epoch, sizeof epoch);
  }
  expect(run(4, /*id=*/0, 1, 100) == 8, "old ids were taken for new ones");
}

// Process 0 has mapped memory in place of process 2's workspace, as on a broken fabric.
inline void test_the_handshake_hears_only_what_arrives() {
  const int64_t num_bytes = staging_offset(3);
  const auto rig = make_rig(3, num_bytes);
  char* elsewhere = rig->allocate(num_bytes);
  const auto shake_hands = [&](Contact::Way way, uint64_t word) {
    std::vector<Contact*> contacts;
    for (int process = 0; process < 3; ++process) {
      std::vector<Contact> own;
      for (char* workspace : rig->endpoint(process).workspaces)
        own.push_back({workspace, way, false});
      if (process == 0) own[2].workspace = elsewhere;
      if (way == Contact::kNetwork && process == 1) own[2].way = Contact::kNone;
      contacts.push_back(rig->upload(own));
    }
    for (bool listens : {false, true}) {
      rig->run([&](int process) {
        rig->launcher(process, way == Contact::kNetwork)
            .handshake({rig->endpoint(process).port(), process, 3, contacts[process], word, listens,
                        kSecondNs / 2});
      });
    }
    std::string heard;
    for (Contact* own : contacts) {
      for (const Contact& contact : rig->download(own, 3)) heard += contact.is_heard ? 'y' : 'n';
      heard += ' ';
    }
    return heard;
  };
  const std::string by_mapping = shake_hands(Contact::kMapping, 1);
  expect(by_mapping == "yyn yyy nyy ", "by mapping: " + by_mapping);
  const std::string by_network = shake_hands(Contact::kNetwork, 2);
  expect(by_network == "yyy yyn yny ", "by network: " + by_network);
}

inline void test_faults(const Labels& labels) {
  for (Operation operation : {Operation::kPlan, Operation::kDispatch, Operation::kCombine,
                              Operation::kCombineGrad, Operation::kLowLatencyDispatch}) {
    test_a_missing_rank_is_named(labels, operation);
    test_other_shapes_are_refused(labels, operation);
  }
  test_a_rank_that_dies_after_its_hello_is_named(labels, Operation::kDispatch);
  test_a_rank_just_too_late_shows_as_a_timeout(labels);
  test_another_order_is_refused(labels);
  test_a_closed_workspace_is_refused(labels);
  test_overlapping_operations_are_refused(labels);
  test_a_launch_that_holds_the_lock_keeps_all_of_its_blocks(labels);
  test_a_slow_rank_shows_in_the_stats(labels);
}

}  // namespace jax_ep::testing
