#pragma once

#include <algorithm>
#include <cstdint>

namespace tilefold::detail {

/// Sizes, counts and offsets.
using Index = std::int64_t;

inline constexpr Index cache_line = 64;

constexpr Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index step) { return divide_up(value, step) * step; }
constexpr Index round_down(Index value, Index step) { return value / step * step; }

/// The half-open interval from `begin` to `end`.
struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return end - begin; }
  constexpr bool empty() const { return end <= begin; }

  /// Piece `index` of `count` consecutive pieces whose sizes differ by at most one.
  constexpr Range share(Index index, Index count) const {
    const Index least = size() / count;
    const Index larger = size() % count;
    const Index first = begin + index * least + std::min(index, larger);
    return {first, first + least + (index < larger ? 1 : 0)};
  }

  /// Piece `index` when every piece but the last has size `step`.
  constexpr Range chunk(Index index, Index step) const {
    return {begin + index * step, std::min(end, begin + (index + 1) * step)};
  }

  constexpr Range after(Index distance) const { return {begin + distance, end + distance}; }

  constexpr Range intersect(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }

  friend constexpr bool operator==(Range, Range) = default;
};

}  // namespace tilefold::detail
