// Moves rows on the host. xla_ffi/protocol/batch.h describes the interface.
#pragma once

#include <numeric>

#include "tests/native/elements.h"
#include "tests/native/fp8.h"
#include "tests/native/host_lanes.h"
#include "xla_ffi/protocol/batch.h"

namespace jax_ep::testing {

inline thread_local int num_moves;  // For round_trips.cc.

class HostMover {
 public:
  explicit HostMover(ElementType type) : type_(type) {}

  void after_acquire() {}
  void before_release() {}

  template <class ViewOf>
  void copy(const Batch& batch, int num_arrays, ViewOf view_of) const {
    for_each_ref(batch, [&](int token_row, RowRef ref, int) {
      for (int index = 0; index < num_arrays; ++index) {
        const View view = view_of(index);
        memcpy(view[ref], view.tokens[token_row], view.num_bytes);
      }
    });
  }

  void reduce(const Batch& batch, const View& view) const {
    for_each_run(batch, [&](int run) {
      if (type_ == ElementType::kFloat64) {
        const auto load = [&](const char* row) {
          const auto* values = reinterpret_cast<const double*>(row);
          return std::vector<double>(values, values + view.num_bytes / sizeof(double));
        };
        const auto store = [&](char* row, const std::vector<double>& values) {
          memcpy(row, values.data(), view.num_bytes);
        };
        sum(batch, run, view, load, store);
      } else {
        sum(
            batch, run, view, [&](const char* row) { return load_row(row, width(view), type_); },
            [&](char* row, const std::vector<float>& values) { store_row(row, values, type_); });
      }
    });
  }

  void scale(const Batch& batch, const View& view, const Dots& dots) const {
    for_each_ref(batch, [&](int token_row, RowRef ref, int entry) {
      std::vector<float> token = load_row(view.tokens[token_row], width(view), type_);
      if (dots.is_wanted(ref)) {
        const std::vector<float> saved = load_row(dots[ref], width(view), type_);
        dots.out[entry] = std::inner_product(saved.begin(), saved.end(), token.begin(), 0.0f);
      }
      for (float& value : token) value *= ref.weight();
      store_row(view[ref], token, type_);
    });
  }

  void convert(const Batch& batch, const View& view, const View& scales, Wire wire) const {
    view.tokens_are_staged ? restore(batch, view, scales) : quantize(batch, view, scales, wire);
  }

 private:
  int width(const View& view) const { return view.num_bytes / size_of(type_); }

  void quantize(const Batch& batch, const View& view, const View& scales, Wire wire) const {
    const int hidden = view.num_bytes;
    std::vector<uint8_t> values(hidden);
    std::vector<float> factors(scales.num_bytes / sizeof(float));
    for_each_ref(batch, [&](int token_row, RowRef ref, int) {
      quantize_row(load_row(view.tokens[token_row], hidden, type_).data(), hidden, wire.encoding,
                   values.data(), factors.data());
      if (wire.encoding == Encoding::kThroughFp8 && ref.is_row()) {
        store_restored(view[ref], values.data(), factors.data(), hidden);
      } else {
        memcpy(view[ref], values.data(), hidden);
        memcpy(scales[ref], factors.data(), scales.num_bytes);
      }
    });
  }

  void restore(const Batch& batch, const View& view, const View& scales) const {
    for_each_ref(batch, [&](int token_row, RowRef ref, int) {
      store_restored(view[ref], reinterpret_cast<uint8_t*>(view.tokens[token_row]),
                     reinterpret_cast<float*>(scales.tokens[token_row]), view.num_bytes);
    });
  }

  template <class Load, class Store>
  static void sum(const Batch& batch, int run, const View& view, Load load, Store store) {
    auto sums = load(std::vector<char>(view.num_bytes).data());
    for (int i = batch.run(run).begin; i < batch.run(run).end; ++i) {
      const RowRef ref = batch.refs[i];
      if (!ref.has_address()) continue;
      const auto values = load(view[ref]);
      for (size_t j = 0; j < sums.size(); ++j) sums[j] += ref.weight() * values[j];
    }
    store(view.tokens[batch.token_rows[run]], sums);
  }

  void store_restored(char* row, const uint8_t* values, const float* scales, int hidden) const {
    std::vector<float> restored(hidden);
    restore_row(values, scales, hidden, restored.data());
    store_row(row, restored, type_);
  }

  template <class Visit>
  static void for_each_run(const Batch& batch, Visit visit) {
    ++num_moves;
    once_per_worker([&] {
      for (int run = 0; run < batch.num_runs; ++run) {
        scheduling_point();
        visit(run);
      }
    });
  }

  template <class Visit>
  static void for_each_ref(const Batch& batch, Visit visit) {
    for_each_run(batch, [&](int run) {
      for (int i = batch.run(run).begin; i < batch.run(run).end; ++i) {
        visit(batch.token_rows[run], batch.refs[i], batch.entries[i]);
      }
    });
  }

  ElementType type_;
};

}  // namespace jax_ep::testing
