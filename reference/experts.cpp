#include "reference/experts.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "reference/elements.hpp"
#include "reference/matmul.hpp"
#include "reference/sums.hpp"

namespace tilefold::reference {
namespace {

Row converted(const Expected& hidden, Format weights, const ExpertsOptions& options) {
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
std::vector<double> uncertainty(const Expected& hidden, Format weights,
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
    } else if (high_row.row_scale != 0) {
      // The scale is uncertain too, and its own rounding may go either way.
      const double small = low_row.row_scale * (1 - 0x1p-20);
      const double large = high_row.row_scale * (1 + 0x1p-20);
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

}  // namespace

Expected experts(const View& x, const View& gate_up, const View& down, const Routing& routing,
                 const ExpertsOptions& options, Gated gated) {
  Expected out({x.shape.rows, down.shape.rows});
  for (std::int64_t slot = 0; slot < std::ssize(routing.ids); ++slot) {
    const std::int64_t token = slot / routing.top_k;
    const std::int64_t e = routing.ids[slot];
    if (e == -1 || e == down.shape.matrices) continue;

    MatmulOptions first = options_for(options, options.gate_up_bias, e);
    first.activation = options.activation;
    const Expected hidden = reference::matmul(x.rows(token, 1), gate_up.matrix(e), first, gated);
    Expected result = reference::matmul(hidden.values(), down.matrix(e),
                                        options_for(options, options.down_bias, e));
    if (!hidden.exact()) widen(result, down.matrix(e), uncertainty(hidden, down.format, options));

    for (std::int64_t n = 0; n < down.shape.rows; ++n) {
      out.at(token, n) = out.at(token, n) + Estimate{routing.weights[slot]} * result.at(0, n);
    }
  }
  return out;
}

Routes route(const View& logits, const RouteOptions& options) {
  Routes routes;
  for (std::int64_t token = 0; token < logits.shape.rows; ++token) {
    const std::vector<double> row = elements_of_row(logits, token);
    std::vector<std::int32_t> order(row.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](auto i, auto j) { return row[i] > row[j]; });

    const auto share = [&](std::int64_t rank) {
      return std::exp(row[order[rank]] - row[order[0]]);
    };
    double total = 0;
    for (std::int64_t rank = 0; rank < (options.normalize ? options.top_k : std::ssize(row));
         ++rank) {
      total += share(rank);
    }
    for (std::int64_t rank = 0; rank < options.top_k; ++rank) {
      routes.ids.push_back(order[rank]);
      routes.weights.push_back(share(rank) / total);
    }
  }
  return routes;
}

}  // namespace tilefold::reference
