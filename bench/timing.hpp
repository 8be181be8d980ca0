// Timing on a machine that others share. Its speed drifts within seconds, so whatever is compared
// runs in one race: the contenders take short turns, and each is judged by its best tenth.
#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

namespace tilefold::bench {

struct Timing {
  double seconds = 0;  ///< The mean of the fastest tenth of the samples.
  double spread = 0;   ///< How much slower the median is: 0.05 means 5%.
  std::size_t samples = 0;
};

Timing summarize(std::vector<double> seconds);

/// NaN if there are no values.
double geometric_mean(std::span<const double> values);

/// How far each `y[i]` lies above the straight line through its neighbours, `reach` on each side:
/// 0.15 means 15%. The line is made of medians, so one slow point does not hide the next.
/// `x` must rise. With fewer than three points there is no trend, and the answer is zero.
std::vector<double> excess_over_trend(std::span<const double> x, std::span<const double> y,
                                      std::size_t reach = 4);

struct Contender {
  std::function<void()> call;
  /// The samples to take even when they overrun the budget.
  std::size_t least_samples = 2;
  /// A probe has no share of the budget. It runs briefly between the turns of the others.
  bool probe = false;
  /// Runs once, untimed, to look at a result before the next contender overwrites it.
  std::function<void()> after_first_turn = {};
};

/// Times each contender, in about `seconds` altogether. They share that time equally, and one that
/// has spent its share drops out, so a slow one costs only its `least_samples`.
std::vector<Timing> race(std::span<const Contender> contenders, double seconds);

}  // namespace tilefold::bench
