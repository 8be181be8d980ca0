#include "reference/recurrent.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <sstream>

#include "reference/codecs.hpp"
#include "reference/elements.hpp"

namespace tilefold::reference {
namespace {

constexpr double float_unit = 0x1p-24;

/// Remembers the first element that is outside its bound.
struct FirstMiss {
  void compare(const char* name, const View& view, std::int64_t row, std::int64_t column,
               double exact, double bound) {
    const double got = value_at(view, row, column);
    bound += 0x1p-120;
    if (!text.empty() || (got >= round_to(view.format, exact - bound) &&
                          got <= round_to(view.format, exact + bound)))
      return;
    std::ostringstream stream;
    stream << name << " in row " << row << ", column " << column << " is " << got << ", not "
           << exact << " within " << bound;
    text = stream.str();
  }

  std::string text;
};

double logistic(double x) { return 1 / (1 + std::exp(-x)); }
double soft_plus(double x) { return std::max(x, 0.0) + std::log1p(std::exp(-std::abs(x))); }
double entry_or_zero(const std::optional<View>& list, std::int64_t index) {
  return list ? value_at(*list, 0, index) : 0;
}

/// One head's part of a token.
struct HeadToken {
  std::vector<double> query;
  std::vector<double> key;
  std::vector<double> value;
  /// One for each column of the state.
  std::vector<double> log_decays;
  double strength;
  /// The argument of the softplus, if there is one.
  double raw_gate;
  bool subtracts;
  double scale;
  double skip;
};

void check_head(const HeadToken& token, std::int64_t head, const RecurrentState& state,
                const View& out, FirstMiss& miss) {
  const auto width = std::ssize(token.key);
  double steepest = 0;
  for (const double each : token.log_decays)
    steepest = std::max(steepest, std::min(std::abs(each), 64.0));
  const double relative =
      (double(width) / 4 + 48 + (1 + steepest) * (16 + std::abs(token.raw_gate))) * float_unit;
  for (std::int64_t row = 0; row < std::ssize(token.value); ++row) {
    std::vector<double> values = elements_of_row(state.before->matrix(head), row);
    std::vector<double> sizes(width);
    double change = token.value[row];
    double change_size = std::abs(change);
    for (std::int64_t i = 0; i < width; ++i) {
      const double decay = std::exp(token.log_decays[i]);
      sizes[i] = std::abs(values[i]) * (decay + 0x1p-72);
      values[i] *= decay;
      if (!token.subtracts) continue;
      change -= values[i] * token.key[i];
      change_size += sizes[i] * std::abs(token.key[i]);
    }
    double result = token.skip * token.value[row];
    double result_size = std::abs(result);
    for (std::int64_t i = 0; i < width; ++i) {
      values[i] += token.strength * change * token.key[i];
      sizes[i] += (std::abs(token.strength) + 0x1p-72) * change_size * std::abs(token.key[i]);
      miss.compare("the state", state.after->matrix(head), row, i, values[i], relative * sizes[i]);
      result += token.scale * values[i] * token.query[i];
      result_size += std::abs(token.scale * token.query[i]) * sizes[i];
    }
    miss.compare("out", out, head, row, result, 2 * relative * result_size);
  }
}

}  // namespace

std::string check_token(const DeltaSequence& sequence, const DeltaOptions& options) {
  const std::int64_t heads = sequence.value.shape.rows;
  const std::int64_t key_heads = sequence.key.shape.rows;
  const std::int64_t width = sequence.key.shape.columns;
  FirstMiss miss;
  for (std::int64_t head = 0; head < heads; ++head) {
    const auto row_of = [&](const View& view) {
      std::vector<double> row =
          elements_of_row(view, options.cyclic_heads ? head % key_heads : head * key_heads / heads);
      if (!options.norm_epsilon) return row;
      const double length = std::sqrt(
          std::inner_product(row.begin(), row.end(), row.begin(), double{*options.norm_epsilon}));
      for (double& each : row) each /= length;
      return row;
    };
    const double beta = value_at(sequence.beta, 0, head);
    HeadToken token = {row_of(sequence.query),
                       row_of(sequence.key),
                       elements_of_row(sequence.value, head),
                       {},
                       options.sigmoid_beta ? logistic(beta) : beta,
                       0,
                       true,
                       options.scale ? *options.scale : 1 / std::sqrt(double(width)),
                       0};
    if (sequence.gate.shape.rank == 3) {
      token.log_decays = elements_of_row(sequence.gate, head);
    } else if (options.rates) {
      token.raw_gate = value_at(sequence.gate, 0, head) + entry_or_zero(options.gate_bias, head);
      token.log_decays.assign(width, value_at(*options.rates, 0, head) * soft_plus(token.raw_gate));
    } else {
      token.log_decays.assign(width, value_at(sequence.gate, 0, head));
    }
    check_head(token, head, sequence.state, sequence.out, miss);
  }
  return miss.text;
}

std::string check_token(const ScanSequence& sequence, const ScanOptions& options) {
  const std::int64_t heads = sequence.x.shape.rows;
  FirstMiss miss;
  for (std::int64_t head = 0; head < heads; ++head) {
    const std::int64_t group = head * sequence.b.shape.rows / heads;
    const double raw = value_at(sequence.step, 0, head) + entry_or_zero(options.step_bias, head);
    const double step = std::clamp<double>(options.softplus ? soft_plus(raw) : raw,
                                           options.least_step, options.most_step);
    check_head({elements_of_row(sequence.c, group), elements_of_row(sequence.b, group),
                elements_of_row(sequence.x, head),
                std::vector(sequence.b.shape.columns, step * value_at(options.rates, 0, head)),
                step, raw, false, 1, entry_or_zero(options.skip, head)},
               head, sequence.state, sequence.out, miss);
  }
  return miss.text;
}

std::string check_token(const ConvolutionSequence& sequence, const ConvolutionOptions& options) {
  const std::int64_t taps = options.weights.shape.columns;
  FirstMiss miss;
  for (std::int64_t channel = 0; channel < options.weights.shape.rows; ++channel) {
    std::vector<double> inputs = elements_of_row(*sequence.state.before, channel);
    inputs.push_back(value_at(sequence.x, 0, channel));
    double sum = entry_or_zero(options.bias, channel);
    double size = std::abs(sum);
    for (std::int64_t tap = 0; tap < taps; ++tap) {
      sum += inputs[tap] * value_at(options.weights, channel, tap);
      size += std::abs(inputs[tap] * value_at(options.weights, channel, tap));
      if (tap > 0)
        miss.compare("the state", *sequence.state.after, channel, tap - 1, inputs[tap], 0);
    }
    miss.compare("out", sequence.out, 0, channel, options.silu ? sum * logistic(sum) : sum,
                 double(2 * taps + 8) * float_unit * size);
  }
  return miss.text;
}

std::string check_gated_rms_norm(const View& x, const View& gains, const View& gate, double epsilon,
                                 const View& out) {
  const auto width = double(x.shape.columns);
  FirstMiss miss;
  for (std::int64_t row = 0; row < x.shape.rows; ++row) {
    const std::vector<double> values = elements_of_row(x, row);
    const double rms = std::sqrt(
        std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / width + epsilon);
    for (std::int64_t i = 0; i < x.shape.columns; ++i) {
      const double z = value_at(gate, row, i);
      const double exact = values[i] / rms * value_at(gains, 0, i) * z * logistic(z);
      miss.compare("out", out, row, i, exact,
                   (width / 32 + 24) * float_unit * std::abs(exact) + 0x1p-100);
    }
  }
  return miss.text;
}

}  // namespace tilefold::reference
