#include "reference/experts.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/activations.hpp"
#include "reference/elements.hpp"
#include "reference/matmul.hpp"
#include "reference/sums.hpp"

namespace tilefold::reference {
namespace {

Row converted(const Expected& hidden, const View& weights, const ExpertsOptions& options) {
  return read_activations(hidden.values(), 0, weights, options.input_format, options.scale_rule);
}

// The magnitudes at the upper (+1) or lower (-1) end of their tolerances.
Expected bound(Expected hidden, double side) {
  for (Estimate& e : hidden.estimates) {
    e.value = std::max(std::abs(e.value) + side * e.tolerance, 0.0);
  }
  return hidden;
}

// How far each converted value may be from the reference's, given the tolerances of `hidden`.
std::vector<double> uncertainty(const Expected& hidden, const View& weights,
                                const ExpertsOptions& options) {
  const Expected low = bound(hidden, -1);
  const Expected high = bound(hidden, +1);
  const Row low_row = converted(low, weights, options);
  const Row high_row = converted(high, weights, options);
  std::vector<double> result(hidden.shape.columns);
  for (std::int64_t k = 0; k < hidden.shape.columns; ++k) {
    if (low_row.format != Format::int8) {
      const bool same_scale = low_row.scale(k) == high_row.scale(k);
      result[k] = high_row.value(k) - (same_scale ? low_row.value(k) : -low_row.value(k));
    } else if (high_row.row_scale * high_row.scale(k) != 0) {
      // The scale is uncertain too, and its own rounding may go either way.
      const double small = low_row.row_scale * low_row.scale(k) * (1 - 0x1p-20);
      const double large = high_row.row_scale * high_row.scale(k) * (1 + 0x1p-20);
      const double most = std::min(high.at(0, k).value / std::max(small, 0x1p-149), 32767.0);
      result[k] = std::rint(most) * large - std::rint(low.at(0, k).value / large) * small;
    }
    if (low.at(0, k).value == 0) result[k] *= 2;  // the sign is open as well
  }
  return result;
}

// Inf times a value that is only nearly zero, or of either sign, may give NaN or either Inf.
bool meets_infinity(const Row& w, const std::vector<double>& spread) {
  for (std::int64_t k = 0; k < std::ssize(spread); ++k) {
    if (std::isinf(spread[k] * w.value(k))) return true;
  }
  return false;
}

void widen(Expected& result, const View& down, const std::vector<double>& spread) {
  for (std::int64_t n = 0; n < down.shape.rows; ++n) {
    Estimate& estimate = result.at(0, n);
    const Row w = read_row(down, n);
    double shift = 0;
    for (std::int64_t k = 0; k < down.shape.columns; ++k) shift += spread[k] * std::abs(w.value(k));
    if (!std::isnan(estimate.value)) {
      estimate.tolerance +=
          std::isnan(shift) ? HUGE_VAL : shift + 0x1p-21 * std::abs(estimate.value);
    } else if (meets_infinity(w, spread)) {
      estimate.tolerance = HUGE_VAL;
    }
  }
}

MatmulOptions options_for(const ExpertsOptions& options, const std::optional<View>& bias,
                          std::int64_t expert) {
  MatmulOptions result{.input_format = options.input_format, .scale_rule = options.scale_rule};
  if (bias) result.bias = bias->rows(expert, 1);
  return result;
}

Expected joined(const View& token, const View& gate, const View& up, const MatmulOptions& options) {
  const std::int64_t width = gate.shape.rows;
  const auto half = [&](const View& weights, std::int64_t first) {
    MatmulOptions own{.input_format = options.input_format, .scale_rule = options.scale_rule};
    if (options.bias) own.bias = options.bias->columns(first, width);
    return reference::matmul(token, weights, own);
  };
  Expected result = half(gate, 0);
  const Expected ups = half(up, width);
  for (std::int64_t n = 0; n < width; ++n) {
    result.at(0, n) = activate(options.activation, result.at(0, n), ups.at(0, n));
  }
  return result;
}

// From the largest to the smallest.
std::vector<std::int32_t> ranking(const std::vector<double>& values) {
  std::vector<std::int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](auto i, auto j) { return values[i] > values[j]; });
  return order;
}

std::vector<double> scores_of(const std::vector<double>& logits, Scores kind) {
  std::vector<double> scores;
  for (const double x : logits) {
    double total = 0;
    for (const double other : logits) total += std::exp(other - x);
    scores.push_back(kind == Scores::softmax   ? (x == -HUGE_VAL ? 0 : 1 / total)
                     : kind == Scores::sigmoid ? (1 + std::tanh(x / 2)) / 2
                                               : std::sqrt(std::log(1 + std::exp(x))));
  }
  return scores;
}

// The experts of the best groups, best first.
std::vector<std::int32_t> candidates(const std::vector<double>& keys, const RouteOptions& options) {
  const std::int64_t size = std::ssize(keys) / options.groups;
  std::vector<std::int32_t> order = ranking(keys);
  std::vector<double> sums(options.groups);
  std::vector<std::int64_t> counted(options.groups);
  for (const std::int32_t id : order) {
    if (counted[id / size]++ < options.group_top_k) sums[id / size] += keys[id];
  }
  std::vector<std::int32_t> best = ranking(sums);
  best.resize(options.top_groups);
  std::erase_if(order, [&](auto id) { return std::ranges::count(best, id / size) == 0; });
  return order;
}

}  // namespace

Expected experts(const View& x, const View& gate_up, const View& down, const Routing& routing,
                 const ExpertsOptions& options, Gated gated, const std::optional<View>& up) {
  Expected out({x.shape.rows, down.shape.rows});
  for (std::int64_t slot = 0; slot < std::ssize(routing.ids); ++slot) {
    const std::int64_t token = slot / routing.top_k;
    const std::int64_t e = routing.ids[slot];
    if (e == -1 || e == down.shape.matrices) continue;

    MatmulOptions first = options_for(options, options.gate_up_bias, e);
    first.activation = options.activation;
    View input = x.rows(token, 1);
    float weight = routing.weights[slot];
    std::vector<float> weighted;
    if (options.weigh_inputs) {
      for (const double value : elements_of_row(x, token)) {
        weighted.push_back(static_cast<float>(value) * weight);
      }
      input = View(weighted.data(), input.shape);
      weight = 1;
    }
    const Expected hidden = up ? joined(input, gate_up.matrix(e), up->matrix(e), first)
                               : reference::matmul(input, gate_up.matrix(e), first, gated);
    Expected result = reference::matmul(hidden.values(), down.matrix(e),
                                        options_for(options, options.down_bias, e));
    if (!hidden.exact()) widen(result, down.matrix(e), uncertainty(hidden, down, options));

    for (std::int64_t n = 0; n < down.shape.rows; ++n) {
      out.at(token, n) = out.at(token, n) + Estimate{weight} * result.at(0, n);
    }
  }
  return out;
}

Routes route(const View& logits, const RouteOptions& options) {
  Routes routes;
  for (std::int64_t token = 0; token < logits.shape.rows; ++token) {
    const std::vector<double> row = elements_of_row(logits, token);
    const std::vector<double> scores = scores_of(row, options.scores);
    const bool plain = options.selection_bias.empty() && options.groups == 1;
    std::vector<double> keys = plain || options.select_by_logits ? row : scores;
    for (std::size_t i = 0; i < options.selection_bias.size(); ++i) {
      keys[i] += options.selection_bias[i];
    }
    std::vector<std::int32_t> chosen = candidates(keys, options);
    chosen.resize(options.top_k);

    double total = 0;
    for (const std::int32_t id : chosen) total += scores[id];
    for (const std::int32_t id : chosen) {
      routes.ids.push_back(id);
      routes.weights.push_back(scores[id] / (options.normalize ? total : 1) * options.scale *
                               (options.expert_scales.empty() ? 1 : options.expert_scales[id]));
    }
  }
  return routes;
}

}  // namespace tilefold::reference
