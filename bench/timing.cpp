#include "bench/timing.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

namespace tilefold::bench {
namespace {

constexpr double rounds = 8;
/// A probe's turn is a share of what the others took in that round, so that it sees about as many
/// of the machine's moods beside a long call as beside a short one.
constexpr double probe_share = 0.015;
constexpr double shortest_probe_turn = 2e-3;
/// Calls shorter than this are timed in batches, so that reading the clock does not count.
constexpr double shortest_sample = 20e-6;

double median(std::vector<double> values) {
  std::sort(values.begin(), values.end());
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

/// The Theil-Sen line through the chosen points, evaluated at `at`.
double trend(std::span<const double> x, std::span<const double> y,
             const std::vector<std::size_t>& points, double at) {
  std::vector<double> slopes;
  for (const std::size_t i : points) {
    for (const std::size_t j : points) {
      if (i < j) slopes.push_back((y[j] - y[i]) / (x[j] - x[i]));
    }
  }
  const double slope = median(slopes);
  std::vector<double> estimates;
  estimates.reserve(points.size());
  for (const std::size_t i : points) estimates.push_back(y[i] + slope * (at - x[i]));
  return median(estimates);
}

/// One contender's progress in a race.
class Lane {
 public:
  explicit Lane(const Contender& contender) : contender_(&contender) {}

  bool probe() const { return contender_->probe; }
  bool finished(double share) const {
    return spent_ >= share && samples_.size() >= contender_->least_samples;
  }
  Timing timing() const { return summarize(samples_); }

  /// Returns the time that it took.
  double take_turn(double seconds) {
    const double before = spent_;
    do {
      take_sample();
    } while (spent_ < before + seconds);
    if (turns_++ == 0 && contender_->after_first_turn) contender_->after_first_turn();
    return spent_ - before;
  }

 private:
  void take_sample() {
    using Clock = std::chrono::steady_clock;
    const auto begin = Clock::now();
    for (int i = 0; i < batch_; ++i) contender_->call();
    const double seconds = std::chrono::duration<double>(Clock::now() - begin).count();
    spent_ += seconds;
    if (seconds < shortest_sample && batch_ < (1 << 20)) {
      batch_ *= 2;
    } else {
      samples_.push_back(seconds / batch_);
    }
  }

  const Contender* contender_;
  std::vector<double> samples_;
  double spent_ = 0;
  int batch_ = 1;
  int turns_ = 0;
};

}  // namespace

Timing summarize(std::vector<double> seconds) {
  if (seconds.empty()) return {};
  std::sort(seconds.begin(), seconds.end());
  const auto tenth = static_cast<std::ptrdiff_t>((seconds.size() + 9) / 10);
  const double best = std::accumulate(seconds.begin(), seconds.begin() + tenth, 0.0) / tenth;
  return {best, median(seconds) / best - 1, seconds.size()};
}

double geometric_mean(std::span<const double> values) {
  double sum = 0;
  for (const double value : values) sum += std::log(value);
  return values.empty() ? std::nan("") : std::exp(sum / static_cast<double>(values.size()));
}

std::vector<double> excess_over_trend(std::span<const double> x, std::span<const double> y,
                                      std::size_t reach) {
  std::vector<double> excess(x.size());
  if (x.size() < 3) return excess;
  reach = std::max<std::size_t>(reach, 2);
  for (std::size_t i = 0; i < x.size(); ++i) {
    std::vector<std::size_t> neighbours;
    for (std::size_t j = i - std::min(i, reach); j <= i + reach && j < x.size(); ++j) {
      if (j != i) neighbours.push_back(j);
    }
    excess[i] = y[i] / trend(x, y, neighbours, x[i]) - 1;
  }
  return excess;
}

std::vector<Timing> race(std::span<const Contender> contenders, double seconds) {
  std::vector<Lane> lanes(contenders.begin(), contenders.end());
  const auto racers = std::ranges::count(contenders, false, &Contender::probe);
  const double share = seconds / static_cast<double>(std::max<std::ptrdiff_t>(racers, 1));
  const auto finished = [share](const Lane& lane) {
    return lane.finished(lane.probe() ? 0 : share);
  };
  while (!std::all_of(lanes.begin(), lanes.end(), finished)) {
    double round = 0;
    for (Lane& lane : lanes) {
      if (!lane.probe() && !finished(lane)) round += lane.take_turn(share / rounds);
    }
    for (Lane& lane : lanes) {
      if (lane.probe()) lane.take_turn(std::max(shortest_probe_turn, round * probe_share));
    }
  }
  std::vector<Timing> timings;
  timings.reserve(lanes.size());
  for (const Lane& lane : lanes) timings.push_back(lane.timing());
  return timings;
}

}  // namespace tilefold::bench
