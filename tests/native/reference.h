// Random inputs for one expert group, and what each rank must get. Values are small integers, so
// that every sum is exact in every type and results compare bit for bit.
#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <random>
#include <set>
#include <stdexcept>
#include <string>

#include "tests/native/elements.h"
#include "tests/native/fp8.h"
#include "tests/native/layer.h"

namespace jax_ep::testing {

inline void expect(bool holds, const std::string& what) {
  if (!holds) throw std::logic_error(what);
}

template <class T>
void expect_equal(const std::vector<T>& actual, const std::vector<T>& wanted, const char* what) {
  const auto [differing, _] = std::mismatch(actual.begin(), actual.end(), wanted.begin());
  expect(differing == actual.end(),
         std::string(what) + " differs at " + std::to_string(differing - actual.begin()));
}

class Reference {
 public:
  struct Rank {
    std::vector<int32_t> ids;
    std::vector<float> tokens, rows, weights;
    std::vector<int32_t> group_sizes, expert_counts, counters{0, 0};
    std::vector<char> extras;
    std::vector<std::vector<char>> sent,
        dispatched;  // Each result of dispatch, by token and by row.
    std::vector<float> combined, row_gradients, dots;
    int64_t num_used_rows = 0;
  };

  Reference(const LayerShape& shape, int num_ranks, std::mt19937& random,
            const std::set<int>& lost_ranks = {})
      : shape_(shape), result_bytes_(shape.result_bytes()), ranks_(num_ranks) {
    const int num_experts = num_ranks * shape.num_local_experts;
    const int num_popular = random() % 3 == 0 ? 1 + random() % num_experts : num_experts;
    for (Rank& rank : ranks_) draw_inputs(rank, num_experts, num_popular, random);
    for (int lost : lost_ranks) ranks_[lost].ids.assign(shape.num_entries(), -1);
    for (int expert = 0; expert < num_experts; ++expert) {
      if (!lost_ranks.count(expert / shape.num_local_experts)) {
        serve(expert);
        continue;
      }
      for (Rank& home : ranks_) {
        home.counters[1] += std::count(home.ids.begin(), home.ids.end(), expert);
      }
    }
  }

  const Rank& rank(int index) const { return ranks_[index]; }

  void upload(Rig& rig, const RankLayer& layer) const {
    const Rank& rank = ranks_[layer.group.original(layer.group.rank)];
    const std::vector<char> tokens = encode(rank.tokens, shape_.type);
    const std::vector<char> rows = encode(rank.rows, shape_.type);
    rig.copy(layer.tokens.base, tokens.data(), tokens.size());
    rig.copy(layer.extras.base, rank.extras.data(), rank.extras.size());
    rig.copy(layer.rows.base, rows.data(), rows.size());
    rig.copy(layer.weights, rank.weights.data(), rank.weights.size() * sizeof(float));
  }

  void verify(Rig& rig, const RankLayer& layer) const {
    const Rank& rank = ranks_[layer.group.original(layer.group.rank)];
    const auto compare = [&](const auto* actual, const auto& wanted, const char* what) {
      expect_equal(rig.download(actual, wanted.size()), wanted, what);
    };
    const auto compare_rows = [&](Rows actual, std::vector<char> wanted, const char* what) {
      const auto tail = wanted.begin() + rank.num_used_rows * actual.stride;
      if (!shape_.zero_tail) std::fill(tail, wanted.end(), kGarbageByte);
      compare(actual.base, wanted, what);
    };
    compare(layer.routing.group_sizes, rank.group_sizes, "group_sizes");
    compare(layer.routing.expert_counts, rank.expert_counts, "expert_counts");
    compare(layer.counters, rank.counters, "num_dropped or num_invalid");
    for (size_t i = 0; i < layer.dispatched.size(); ++i)
      compare_rows(layer.dispatched[i], rank.dispatched[i], "dispatch");
    compare(layer.combined.base, encode(rank.combined, shape_.type), "combine");
    compare_rows(layer.row_gradients, encode(rank.row_gradients, shape_.type),
                 "the rows' gradient");
    if (shape_.with_dots) compare(layer.dots, rank.dots, "the weights' gradient");
  }

 private:
  void draw_inputs(Rank& rank, int num_experts, int num_popular, std::mt19937& random) const {
    const auto draw = [&](int64_t count, int largest) {
      std::vector<float> values(count);
      for (float& value : values) value = static_cast<int>(random() % (2 * largest + 1)) - largest;
      return values;
    };
    const bool is_idle = random() % 8 == 0;
    for (int entry = 0; entry < shape_.num_entries(); ++entry) {
      const int32_t odd_ids[] = {-1, -1, -7, num_experts, INT32_MAX};
      const int32_t id = random() % 8 == 0 ? odd_ids[random() % 5] : random() % num_popular;
      rank.ids.push_back(is_idle ? -1 : id);
      rank.counters[1] += rank.ids.back() < -1 || rank.ids.back() >= num_experts;
    }
    rank.tokens = draw(int64_t{shape_.num_tokens} * shape_.hidden, 100);
    rank.rows = draw(int64_t{shape_.capacity} * shape_.hidden, lesser(8, 128 / shape_.top_k));
    rank.weights = draw(shape_.num_entries(), 2);
    rank.combined.resize(rank.tokens.size());
    rank.extras.resize(shape_.num_tokens * shape_.extra_bytes);
    std::generate(rank.extras.begin(), rank.extras.end(), std::ref(random));
    rank.sent = as_sent(rank);
    for (int64_t row_bytes : result_bytes_)
      rank.dispatched.emplace_back(shape_.capacity * row_bytes);
    rank.row_gradients.resize(rank.rows.size());
    rank.dots.resize(rank.weights.size());
  }

  std::vector<std::vector<char>> as_sent(const Rank& rank) const {
    if (shape_.encoding == Encoding::kExact) return {encode(rank.tokens, shape_.type), rank.extras};
    const int hidden = shape_.hidden, num_groups = ceil_div(hidden, kFp8GroupChannels);
    std::vector<uint8_t> values(rank.tokens.size());
    std::vector<float> scales(shape_.num_tokens * num_groups), restored(values.size());
    for (int token = 0; token < shape_.num_tokens; ++token) {
      const int first = token * hidden;
      quantize_row(&rank.tokens[first], hidden, shape_.encoding, &values[first],
                   &scales[token * num_groups]);
      restore_row(&values[first], &scales[token * num_groups], hidden, &restored[first]);
    }
    if (shape_.encoding == Encoding::kThroughFp8) return {encode(restored, shape_.type)};
    return {{values.begin(), values.end()}, encode(scales, ElementType::kFloat32)};
  }

  // Rows are in the order of (expert, source rank, token, k).
  void serve(int expert) {
    Rank& owner = ranks_[expert / shape_.num_local_experts];
    const int64_t start = owner.num_used_rows;
    int64_t row = start;
    for (Rank& home : ranks_) {
      for (int entry = 0; entry < shape_.num_entries(); ++entry) {
        if (home.ids[entry] != expert) continue;
        if (row < shape_.capacity) {
          connect(home, entry, owner, row++);
        } else {
          ++owner.counters[0];
        }
      }
    }
    owner.num_used_rows =
        lesser<int64_t>(round_up<int64_t>(row, shape_.alignment), shape_.capacity);
    owner.expert_counts.push_back(row - start);
    owner.group_sizes.push_back(owner.num_used_rows - start);
  }

  void connect(Rank& home, int entry, Rank& owner, int64_t row) const {
    for (size_t i = 0; i < result_bytes_.size(); ++i) {
      const int64_t size = result_bytes_[i];
      memcpy(&owner.dispatched[i][row * size], &home.sent[i][entry / shape_.top_k * size], size);
    }
    const float weight = home.weights[entry];
    for (int i = 0; i < shape_.hidden; ++i) {
      const int64_t here = int64_t{entry / shape_.top_k} * shape_.hidden + i;
      const int64_t there = row * shape_.hidden + i;
      owner.row_gradients[there] = weight * home.tokens[here];
      home.combined[here] += (shape_.weighted ? weight : 1) * owner.rows[there];
      home.dots[entry] += home.tokens[here] * owner.rows[there];
    }
  }

  LayerShape shape_;
  std::vector<int64_t> result_bytes_;
  std::vector<Rank> ranks_;
};

}  // namespace jax_ep::testing
