// A rank's counts of the entries for its own experts, in scratch memory. Each home's entries are
// cut into segments, and each segment has a row of counts.
#pragma once

#include "xla_ffi/protocol/schedule.h"

namespace jax_ep {

class PlanCounts {
 public:
  struct Sums {
    int64_t total, earlier;
  };

  PlanCounts() = default;

  // Losing ranks never makes it larger.
  PlanCounts(int num_entries, int num_columns, int num_homes, int num_lost, int32_t* table)
      : num_segments(greater(clamped(num_entries / 256, 1, num_homes + num_lost <= 32 ? 64 : 16),
                             ceil_div(num_entries, kLongestSegment))),
        // Adding up a few rows wherever they are needed is quicker than a further phase.
        is_scanned(num_segments > 1 && num_homes * num_segments * ceil_div(num_columns, 32) > 32),
        num_entries_(num_entries),
        num_columns_(num_columns),
        num_homes_(num_homes),
        table_(table) {}

  int64_t num_bytes() const {
    return int64_t{num_rows() + num_homes_} * num_columns_ * sizeof(int32_t);
  }

  JAX_EP_SHARED int num_rows() const { return num_homes_ * num_segments; }
  JAX_EP_SHARED int num_scans() const { return is_scanned ? num_homes_ * scans_per_home() : 0; }
  JAX_EP_SHARED Span segment(int index) const {
    return Span{0, num_entries_}.part(index, num_segments);
  }
  JAX_EP_SHARED int segment_of(int entry) const { return entry / segment(0).size(); }
  JAX_EP_SHARED int32_t* of(int home, int segment) const {
    return row(home * num_segments + segment);
  }

  // Turns some of a home's columns into the counts before each segment, and writes their totals.
  JAX_EP_WORKER void scan(int item) const {
    const int home = item / scans_per_home();
    const int column = item % scans_per_home() * kScanColumns;
    JAX_EP_ROLLED
    for (int i = column + Warp::lane(); i < lesser(column + kScanColumns, num_columns_);
         i += Warp::kLanes) {
      row(num_rows() + home)[i] = scan_column(of(home, 0) + i);
    }
  }

  // For the expert `first + lane`: all of its entries, and those that come before this segment.
  // Where there are fewer experts than lanes, the other lanes take a share of the rows.
  JAX_EP_WORKER Sums sum(int first, int home, int segment) const {
    int width = Warp::kLanes, num_shares = 1;
    JAX_EP_ROLLED
    for (; width / 2 >= num_columns_; width /= 2) num_shares *= 2;
    const int column = first + (Warp::lane() & (width - 1));
    const bool exists = column < num_columns_ && Warp::lane() < width;
    const int32_t in_home = is_scanned && exists ? of(home, segment)[column] : 0;
    const int32_t* terms = row(is_scanned ? num_rows() : 0) + column;
    const int num_terms = column >= num_columns_ ? 0 : is_scanned ? num_homes_ : num_rows();
    const int num_earlier = is_scanned ? home : home * num_segments + segment;
    Sums sums{};
    JAX_EP_ROLLED
    for (int base = Warp::lane() / width; base < num_terms; base += kInFlight * num_shares) {
      int32_t counts[kInFlight];
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int term = base + i * num_shares;
        counts[i] = term < num_terms ? terms[term * num_columns_] : 0;
      }
      JAX_EP_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        sums.total += counts[i];
        sums.earlier += base + i * num_shares < num_earlier ? counts[i] : 0;
      }
    }
    JAX_EP_ROLLED
    for (int step = width; step < Warp::kLanes; step *= 2) {
      sums.total += Warp::from_lane(sums.total, Warp::lane() ^ step);
      sums.earlier += Warp::from_lane(sums.earlier, Warp::lane() ^ step);
    }
    return exists ? Sums{sums.total, sums.earlier + in_home} : Sums{};
  }

  int num_segments;
  bool is_scanned;

 private:
  // An entry's position in its segment shares 31 bits with its expert.
  static constexpr int kLongestSegment = (int64_t{1} << 31) / kMaxExperts;
  static constexpr int kScanColumns = 32, kInFlight = 8;

  JAX_EP_SHARED int scans_per_home() const { return (num_columns_ - 1) / kScanColumns + 1; }
  JAX_EP_SHARED int32_t* row(int index) const { return table_ + index * num_columns_; }

  JAX_EP_WORKER int32_t scan_column(int32_t* cells) const {
    constexpr int kRows = 2 * kInFlight;
    int32_t total = 0;
    JAX_EP_ROLLED
    for (int base = 0; base < num_segments; base += kRows) {
      int32_t counts[kRows];
      JAX_EP_UNROLL
      for (int i = 0; i < kRows; ++i) {
        counts[i] = base + i < num_segments ? cells[(base + i) * num_columns_] : 0;
      }
      JAX_EP_UNROLL
      for (int i = 0; i < kRows; ++i) {
        if (base + i < num_segments) cells[(base + i) * num_columns_] = total;
        total += counts[i];
      }
    }
    return total;
  }

  int num_entries_, num_columns_, num_homes_;
  int32_t* table_;
};

}  // namespace jax_ep
