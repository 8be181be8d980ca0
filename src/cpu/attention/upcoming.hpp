// Fetches the rows that a later step reads, evenly throughout the arithmetic of the present one.
// Memory is fastest when it is never idle and its lines are asked for in order, whatever the order
// in which the kernels then read them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "support/arithmetic.hpp"

namespace tilefold::detail {

inline constexpr Index small_page = 4096;

/// Into L2, since it would only crowd L1 until it is read.
[[gnu::always_inline]] inline void fetch_line(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
  // Otherwise GCC takes a function that only fetches for one that does nothing.
  asm volatile("");
}

/// Rows in memory, which need not exist. Distances are in bytes.
struct MemoryRows {
  std::uintptr_t first = 0;
  Index stride = 0;
  Index bytes = 0;
  Index count = 0;

  MemoryRows share(Index part, Index parts) const {
    const Range its = Range{0, count}.share(part, parts);
    return {first + its.begin * stride, stride, bytes, its.size()};
  }

  /// Fetches a line of each page in which a row begins, if there are gaps between the rows. A fetch
  /// waits for its page to be looked up, and the processor looks up several at once only if they
  /// are asked for together.
  void fetch_pages() const {
    if (stride <= bytes) return;
    const Index step = std::max<Index>(1, small_page / stride);
    for (Index row = 0; row < count; row += step) fetch_line(first + row * stride);
  }
};

/// Work is counted in multiply-adds.
class Upcoming {
 public:
  /// It fetches nothing but itself.
  Upcoming() : Upcoming(MemoryRows{}) {}

  explicit Upcoming(MemoryRows rows) {
    if (rows.count == 0) rows = {reinterpret_cast<std::uintptr_t>(this), 0, 1, 0};
    if (rows.stride == rows.bytes) {
      rows.stride = rows.bytes *= std::exchange(rows.count, 1);
    } else if ((rows.first | std::uintptr_t(rows.stride)) % cache_line != 0) {
      // The row may end in one more line.
      rows.bytes += cache_line;
    }
    at_ = rows.first;
    end_ = at_ + rows.bytes;
    stride_ = rows.stride;
    bytes_ = rows.bytes;
    total_ = rows.count * rows.bytes;
  }

  /// All will have been fetched after so much work.
  void spread_over(Index work) { rate_ = (total_ << rate_bits) / std::max<Index>(work, 1); }

  /// The bytes that are due for some of the work.
  Index due(Index work) const { return (work * rate_ + (1 << rate_bits) - 1) >> rate_bits; }

  /// Fetches one line, and moves on by up to a line.
  [[gnu::always_inline]] void fetch(Index bytes) {
    fetch_line(at_);
    at_ += bytes;
    if (at_ >= end_) [[unlikely]] {
      end_ += stride_;
      at_ = end_ - bytes_;
    }
  }

  /// Fetches at once what is due for some of the work.
  [[gnu::always_inline]] void advance(Index work) {
    for (Index bytes = due(work); bytes > 0; bytes -= cache_line)
      fetch(std::min(bytes, cache_line));
  }

  void fetch_all() {
    spread_over(1);
    advance(1);
  }

 private:
  template <Index Bytes>
  friend class PacedFetch;

  static constexpr int rate_bits = 16;

  /// In the present row.
  std::uintptr_t at_;
  std::uintptr_t end_;
  Index stride_;
  Index bytes_;
  Index total_;
  /// Bytes for each multiply-add.
  Index rate_ = 0;
};

/// For an inner loop, whose turns all do the same work and read up to `Bytes` bytes of rows. It
/// keeps the Upcoming in registers.
template <Index Bytes>
class PacedFetch {
 public:
  [[gnu::always_inline]] PacedFetch(Upcoming& upcoming, Index work)
      : home_(upcoming),
        own_(upcoming),
        step_(std::min(divide_up(upcoming.due(work), std::max<Index>(lines, 1)), cache_line)) {}
  [[gnu::always_inline]] ~PacedFetch() {
    if (lines == 0) return;
    home_.at_ = own_.at_;
    home_.end_ = own_.end_;
  }
  PacedFetch(const PacedFetch&) = delete;
  PacedFetch& operator=(const PacedFetch&) = delete;

  [[gnu::always_inline]] void operator()() {
#pragma GCC unroll 8
    for (Index i = 0; i < lines; ++i) own_.fetch(step_);
  }

 private:
  static constexpr Index lines = divide_up(Bytes, cache_line);

  Upcoming& home_;
  Upcoming own_;
  Index step_;
};

}  // namespace tilefold::detail
