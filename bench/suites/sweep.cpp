// Looks for cliffs: sizes that are slower than their neighbours. All the points of a sweep run in
// one race, so that a slow spell of the machine does not look like a slow size.
#include <algorithm>
#include <deque>
#include <numeric>

#include "bench/suites/operands.hpp"
#include "bench/suites/parts.hpp"

namespace tilefold::bench {
namespace {

/// A point that lies this far above its trend is timed again.
constexpr double suspect_excess = 0.1;
constexpr std::size_t listed_points = 5;
constexpr std::size_t trend_reach = 4;

/// Consecutive sizes, with a Result and a call for each.
struct Sweep {
  std::vector<Result> results;
  std::vector<std::function<void()>> calls;

  void add(const MatmulCase& spec, std::function<void()> call) {
    results.push_back({label(spec), matmul_work(spec.shape, spec.weights, spec.input)});
    calls.push_back(std::move(call));
  }

  std::vector<double> excess() const {
    std::vector<double> sizes;
    std::vector<double> times;
    for (const Result& result : results) {
      sizes.push_back(result.work.operations);
      times.push_back(result.timing.seconds);
    }
    return excess_over_trend(sizes, times, trend_reach);
  }
};

/// Races the chosen points. Each keeps the better of its timings.
void time_points(Runner& runner, Sweep& sweep, const std::vector<std::size_t>& points) {
  std::vector<Contender> contenders;
  contenders.reserve(points.size());
  for (const std::size_t point : points) contenders.push_back({sweep.calls[point], 3});
  const Measurement measurement = runner.race(contenders, 2);
  for (std::size_t i = 0; i < points.size(); ++i) {
    Result& result = sweep.results[points[i]];
    if (result.timing.samples > 0 && result.timing.seconds < measurement.timings[i].seconds)
      continue;
    result.timing = measurement.timings[i];
    result.ceilings = measurement.ceilings;
  }
}

/// The indices of `excess` from the largest down.
std::vector<std::size_t> worst_first(const std::vector<double>& excess) {
  std::vector<std::size_t> order(excess.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(), [&](auto i, auto j) { return excess[i] > excess[j]; });
  return order;
}

/// The points that look slow, and their neighbours, which must get as many tries as they do.
std::vector<std::size_t> suspects(const std::vector<double>& excess) {
  std::vector<std::size_t> points;
  for (std::size_t i = 0; i < excess.size(); ++i) {
    const double* first = excess.data() + i - std::min(i, trend_reach);
    const double* last = excess.data() + std::min(i + trend_reach + 1, excess.size());
    if (*std::max_element(first, last) > suspect_excess) points.push_back(i);
  }
  return points;
}

void measure(Runner& runner, const std::string& name, Sweep& sweep,
             const std::function<Fault(std::size_t)>& check) {
  std::vector<std::size_t> all(sweep.calls.size());
  std::iota(all.begin(), all.end(), 0);
  time_points(runner, sweep, all);
  if (const auto again = suspects(sweep.excess()); !again.empty())
    time_points(runner, sweep, again);

  const std::vector<double> excess = sweep.excess();
  const std::vector<std::size_t> order = worst_first(excess);
  for (std::size_t rank = 0; rank < order.size(); ++rank) {
    Result& result = sweep.results[order[rank]];
    result.figures = {{"time/trend", 1 + excess[order[rank]]}};
    result.listed = rank < listed_points;
    result.fault = check(order[rank]);
  }
  runner.add(Table{"Sweep " + name + ": the worst of " + std::to_string(order.size()) + " points",
                   Shown::with_floor, sweep.results});
}

/// Every point must give the first rows of the largest, which is held to the reference.
void sweep_rows(Runner& runner, Format weights) {
  const std::string name = "M/" + std::string(to_string(weights));
  if (!runner.wants(name)) return;
  const Context& context = runner.context();
  MatmulCase spec{{600, 2048, 2048}, weights, InputFormat::precise};
  Matmul problem(spec, context, true);
  problem.run(context);
  const Fault fault = problem.check();
  const Tensor whole = quantize(problem.out().view(), Format::bfloat16, 0, {}, context);

  Sweep sweep;
  for (spec.shape.m = 1; spec.shape.m <= whole.shape().rows; ++spec.shape.m) {
    sweep.add(spec, [&, a = problem.a().rows(0, spec.shape.m)] {
      problem.multiply(a, problem.next_packed(), context);
    });
  }
  measure(runner, name, sweep, [&](std::size_t point) {
    const auto rows = static_cast<std::int64_t>(point + 1);
    problem.out().poison();
    sweep.calls[point]();
    if (fault && rows == whole.shape().rows) return Fault(fault);
    return bits_differ(whole.view().rows(0, rows), problem.out().view().rows(0, rows));
  });
}

void sweep_weights(Runner& runner, Format weights, const char* letter,
                   std::int64_t MatmulShape::*size) {
  const std::string name = letter + ("/" + std::string(to_string(weights)));
  if (!runner.wants(name)) return;
  MatmulCase spec{{128, 1024, 1024}, weights, InputFormat::precise};
  std::deque<Matmul> problems;
  Sweep sweep;
  for (spec.shape.*size = 960; spec.shape.*size <= 1088; ++(spec.shape.*size)) {
    Matmul& problem = problems.emplace_back(spec, runner.context());
    sweep.add(spec, [&] { problem.run(runner.context()); });
  }
  measure(runner, name, sweep, [&](std::size_t point) { return problems[point].check(); });
}

}  // namespace

void run_sweep(Runner& runner) {
  for (const Format weights : {Format::int8, Format::mxfp4}) {
    sweep_rows(runner, weights);
    sweep_weights(runner, weights, "N", &MatmulShape::n);
    sweep_weights(runner, weights, "K", &MatmulShape::k);
  }
}

}  // namespace tilefold::bench
