// Gauss-Newton steps on the relative errors. Each constant is taken as a cost, so a rate by its
// inverse, in units of its guess: times are close to linear in those.
#include <algorithm>
#include <cmath>

#include "ascend/published.hpp"
#include "ascend/recording.hpp"

namespace tilefold::ascend::detail {
namespace {

using Vector = std::vector<double>;

/// A cost of twice its guess weighs as much as one figure that is 2% off.
constexpr double pull = 0.02 * 0.02;

/// Solves a positive definite system whose rows end with their right-hand sides.
Vector solve(std::vector<Vector> rows) {
  for (std::size_t pivot = 0; pivot < rows.size(); ++pivot) {
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const double factor = row == pivot ? 0 : rows[row][pivot] / rows[pivot][pivot];
      for (std::size_t i = 0; i <= rows.size(); ++i) rows[row][i] -= factor * rows[pivot][i];
    }
  }
  Vector solution(rows.size());
  for (std::size_t i = 0; i < rows.size(); ++i) solution[i] = rows[i].back() / rows[i][i];
  return solution;
}

class Fitter {
 public:
  explicit Fitter(const Chip& chip) : chip_(chip), constants_(fitted_constants(chip.name)) {
    if (constants_.empty()) fail("no times are published for ", chip.name);
    for (const PublishedRun& run : published_runs()) {
      if (run.chip != chip.name) continue;
      for (const Figure& figure : run.figures) {
        published_.push_back(figure.value);
        run_of_.push_back(std::ssize(runs_));
      }
      runs_.emplace_back(&run, program_of(run, chip));
    }
  }

  Refit run() {
    const Point guesses = evaluate(Vector(constants_.size(), 1));
    Point best = guesses;
    for (int round = 0; round < 3; ++round) {
      find_slopes(best);
      best = descend(best, {});
    }
    return {chip_at(best.costs), cross_validate(guesses, 1), cross_validate(guesses, 2)};
  }

 private:
  struct Point {
    Vector costs;
    Vector errors;
  };

  Chip chip_at(const Vector& costs) const {
    Chip chip = chip_;
    for (std::size_t i = 0; i < costs.size(); ++i) {
      const Constant& it = constants_[i];
      chip.*it.member = it.is_rate ? it.guess / costs[i] : it.guess * costs[i];
    }
    return chip;
  }

  Point evaluate(const Vector& costs) {
    Point point{costs, {}};
    for (auto& [run, program] : runs_) {
      program.internals().chip = chip_at(costs);
      for (const double value : measure(*run, program)) {
        point.errors.push_back(value / published_[point.errors.size()] - 1);
      }
    }
    return point;
  }

  /// The step is wide, to see past the small jumps that come from the order of events.
  void find_slopes(const Point& at) {
    slopes_.clear();
    for (std::size_t i = 0; i < at.costs.size(); ++i) {
      const double step = 0.15 * at.costs[i];
      Vector moved = at.costs;
      moved[i] += step;
      Vector& slope = slopes_.emplace_back(evaluate(moved).errors);
      for (std::size_t f = 0; f < slope.size(); ++f) slope[f] = (slope[f] - at.errors[f]) / step;
    }
  }

  bool is_in(Range runs, std::size_t figure) const {
    return run_of_[figure] >= runs.begin && run_of_[figure] < runs.end;
  }

  double loss(const Point& at, Range left_out) const {
    double total = 0;
    for (const double cost : at.costs) total += pull * (cost - 1) * (cost - 1);
    for (std::size_t f = 0; f < at.errors.size(); ++f) {
      if (!is_in(left_out, f)) total += at.errors[f] * at.errors[f];
    }
    return total;
  }

  /// One step, blind to the figures of the runs `left_out`. It is shortened until it gains.
  Point descend(const Point& from, Range left_out) {
    const std::size_t count = constants_.size();
    std::vector<Vector> system(count, Vector(count + 1));
    for (std::size_t i = 0; i < count; ++i) {
      system[i][i] = pull;
      system[i][count] = pull * (1 - from.costs[i]);
      for (std::size_t f = 0; f < from.errors.size(); ++f) {
        if (is_in(left_out, f)) continue;
        for (std::size_t j = 0; j < count; ++j) system[i][j] += slopes_[i][f] * slopes_[j][f];
        system[i][count] -= slopes_[i][f] * from.errors[f];
      }
    }
    const Vector steps = solve(system);
    for (const double length : {1.0, 0.4}) {
      Vector costs = from.costs;
      for (std::size_t i = 0; i < count; ++i) {
        costs[i] = std::max(costs[i] + length * steps[i], constants_[i].least_cost);
      }
      Point to = evaluate(costs);
      if (loss(to, left_out) < loss(from, left_out)) return to;
    }
    return from;
  }

  /// Each fold starts from the guesses, so that the figures left out leave no trace in it.
  Vector cross_validate(const Point& start, Index runs_per_fold) {
    Vector errors;
    for (Index first = 0; first < std::ssize(runs_); first += runs_per_fold) {
      const Range left_out{first, first + runs_per_fold};
      Point best = start;
      for (int round = 0; round < 3; ++round) best = descend(best, left_out);
      for (std::size_t f = 0; f < best.errors.size(); ++f) {
        if (is_in(left_out, f)) errors.push_back(best.errors[f]);
      }
    }
    return errors;
  }

  Chip chip_;
  std::vector<Constant> constants_;
  std::vector<std::pair<const PublishedRun*, Program>> runs_;
  Vector published_;
  std::vector<Index> run_of_;
  std::vector<Vector> slopes_;  // of each figure's error, for each cost
};

}  // namespace

Refit refit(const Chip& chip) { return Fitter(chip).run(); }

}  // namespace tilefold::ascend::detail
