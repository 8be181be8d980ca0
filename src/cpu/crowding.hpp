// OpenMP's threads spin while they wait for each other. When they share cores, with each other or
// with other processes, each wait can last for a time slice, and a phase of microseconds takes
// milliseconds. This notices that, and takes fewer threads for a while.
#pragma once

#include <chrono>

#include "support/arithmetic.hpp"

namespace tilefold::detail {

class Crowding {
 public:
  using Clock = std::chrono::steady_clock;
  using Duration = Clock::duration;

  /// The threads for the next phase.
  Index threads(Index wanted) const { return std::min(wanted, limit_); }

  /// Whether to time the next phase. Timing them all would slow the smallest calls.
  bool times_next() { return stalls_ > 0 || ++phases_ % sampling == 0; }

  /// A timed phase, which had `tasks` tasks. Its busiest thread worked for `busy`.
  void record(Index wanted, Index tasks, Clock::time_point begin, Clock::time_point end,
              Duration busy) {
    const Index used = threads(wanted);
    const Index fewer = divide_up(used, 2);
    // Waking a thread that sleeps takes less than this, and a time slice more.
    if (const Duration lost = end - begin - busy; used > 1 && lost > shortest_stall) {
      debt_ += lost;
      ++stalls_;
    }
    const Index working = std::min(used, tasks);
    const Duration saved = busy * (divide_up(working, fewer) - 1) + (end - begin) / 16;
    debt_ = std::clamp<Duration>(debt_ - saved, {}, largest_debt);
    if (debt_ == Duration{}) stalls_ = 0;

    if (stalls_ >= fewest_stalls) {
      limit_ = fewer;
      hold_ = patience * debt_;
      until_ = end + hold_;
      debt_ = {};
      stalls_ = 0;
    } else if (used < wanted && end >= until_) {
      limit_ = 2 * limit_ >= wanted ? unlimited : 2 * limit_;
      hold_ /= 2;
      until_ = end + hold_;
      phases_ = sampling - 1;
    }
  }

 private:
  static constexpr Index unlimited = INT32_MAX;
  /// A prime, so that it meets every phase of a repeated call.
  static constexpr unsigned sampling = 7;
  static constexpr Duration shortest_stall = std::chrono::microseconds(500);
  static constexpr Duration largest_debt = std::chrono::milliseconds(30);
  /// Fewer may be one pause of the whole process.
  static constexpr int fewest_stalls = 3;
  /// More threads are tried again after this many times what the last try lost.
  static constexpr int patience = 20;

  Index limit_ = unlimited;
  Duration hold_{};
  Clock::time_point until_;
  /// What stalls have cost of late, less what the threads beyond `fewer` have saved.
  Duration debt_{};
  int stalls_ = 0;
  unsigned phases_ = 0;
};

}  // namespace tilefold::detail
