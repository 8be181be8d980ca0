#include "run_check.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "reference/activations.hpp"
#include "reference/elements.hpp"
#include "reference/experts.hpp"

namespace tilefold::cli {
namespace {

using Vector = std::vector<double>;
using Vectors = std::vector<Vector>;

constexpr std::int64_t sampled_tokens = 4;

/// Decodes the rows of a contiguous matrix. The reference is too slow to ask about every element,
/// so it is asked about every code.
class Decoder {
 public:
  explicit Decoder(const View& matrix) : matrix_(matrix), row_(matrix.shape.columns) {
    if (matrix.format == Format::float32) return;
    std::vector<std::uint16_t> codes(element_size(matrix.format) == 2 ? 1 << 16 : 1 << 8);
    std::iota(codes.begin(), codes.end(), 0);
    for (const std::uint16_t& code : codes) {
      values_.push_back(reference::elements_of_row(View(matrix.format, {1}, &code), 0).front());
    }
  }

  const Vector& row(std::int64_t index) {
    const View row = matrix_.rows(index, 1);
    const auto* bytes = static_cast<const std::uint8_t*>(row.data);
    if (row.format == Format::float32) {
      std::copy_n(static_cast<const float*>(row.data), row_.size(), row_.begin());
    } else if (row.format == Format::mxfp4) {
      decode(row, [&](std::int64_t k) { return bytes[k / 2] >> (k & 1) * 4 & 15; });
    } else if (is_float(row.format)) {
      decode(row, [&](std::int64_t k) { return bytes[2 * k] | bytes[2 * k + 1] << 8; });
    } else {
      decode(row, [&](std::int64_t k) { return bytes[k]; });
    }
    return row_;
  }

 private:
  template <typename Code>
  void decode(const View& row, const Code& code) {
    const std::int64_t size = row.shape.columns;
    const std::int64_t span = reference::scale_span(row) > 0 ? reference::scale_span(row) : size;
    for (std::int64_t start = 0; start < size; start += span) {
      const double scale = reference::scale_of_column(row, 0, start);
      const std::int64_t end = std::min(start + span, size);
      for (std::int64_t k = start; k < end; ++k) row_[k] = values_[code(k)] * scale;
    }
  }

  View matrix_;
  Vector values_;
  Vector row_;
};

Vectors linear(const Vectors& inputs, const Tensor& weights, const std::optional<Tensor>& bias) {
  Decoder decoder(weights);
  Vectors outputs(inputs.size());
  for (std::int64_t n = 0; n < weights.shape().rows; ++n) {
    const Vector& row = decoder.row(n);
    const double start = bias ? reference::value_at(*bias, 0, n) : 0;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      outputs[i].push_back(std::transform_reduce(row.begin(), row.end(), inputs[i].begin(), start));
    }
  }
  return outputs;
}

Vector activate(const Vector& sums, const Activation& activation, Gated gated) {
  Vector values(gated == Gated::none ? sums.size() : sums.size() / 2);
  for (std::size_t i = 0; i < values.size(); ++i) {
    const std::size_t gate = gated == Gated::interleaved ? 2 * i : i;
    const std::size_t up = gated == Gated::interleaved ? gate + 1 : sums.size() - values.size() + i;
    values[i] = reference::activate(activation, {sums[gate]}, {sums[up]}).value;
  }
  return values;
}

/// A sampled token's use of an expert.
struct Visit {
  std::size_t sample;
  double weight;
};

/// The layer in float64 on the sampled tokens, gathered an expert at a time.
class FloatLayer {
 public:
  FloatLayer(const Experts& layer, const Vectors& x)
      : layer_(layer), x_(x), y_(x.size(), Vector(layer.hidden_size())) {}

  void add(const ExpertWeights& expert, const std::vector<Visit>& visits) {
    Vectors values;
    values.reserve(visits.size());
    for (const Visit& visit : visits) values.push_back(x_[visit.sample]);
    values = linear(values, expert.gate_up, expert.gate_up_bias);
    for (Vector& sums : values) {
      sums = activate(sums, layer_.options().activation, layer_.gate_up().gated());
    }
    values = linear(values, expert.down, expert.down_bias);
    for (std::size_t i = 0; i < visits.size(); ++i) {
      Vector& sum = y_[visits[i].sample];
      for (std::size_t n = 0; n < sum.size(); ++n) sum[n] += visits[i].weight * values[i][n];
    }
  }

  double error_of(const Vectors& got) const {
    double difference = 0;
    double size = 0;
    for (std::size_t i = 0; i < y_.size(); ++i) {
      for (std::size_t n = 0; n < y_[i].size(); ++n) {
        difference += std::pow(got[i][n] - y_[i][n], 2);
        size += std::pow(y_[i][n], 2);
      }
    }
    return difference == 0 ? 0 : std::sqrt(difference / size);
  }

 private:
  const Experts& layer_;
  const Vectors& x_;
  Vectors y_;
};

/// Brings the weights to the formats in which the layer holds them, and says if that changed any.
bool quantize_as(const Experts& layer, ExpertWeights& expert) {
  const auto convert = [&](Tensor& weights, const PackedWeights& packed) {
    if (weights.format() == packed.format()) return false;
    weights = quantize(weights, packed.format(), packed.group(),
                       {.scale_rule = layer.options().scale_rule});
    return true;
  };
  const bool changed = convert(expert.gate_up, layer.gate_up());
  return convert(expert.down, layer.down()) || changed;
}

std::optional<std::string> differs_from_reference(const Subject& subject, Ranks& ranks,
                                                  const View& token, std::int32_t id) {
  const Experts& layer = subject.experts;
  ExpertWeights expert = subject.original(id);
  quantize_as(layer, expert);
  ExpertsOptions options = layer.options();
  if (expert.gate_up_bias) options.gate_up_bias = expert.gate_up_bias->view();
  if (expert.down_bias) options.down_bias = expert.down_bias->view();

  const float weight = 1;
  const std::int32_t only = 0;
  Tensor got(Format::float32, token.shape);
  ranks.run(token, {{&id, 1}, {&weight, 1}, 1}, got);
  const auto why = reference::mismatch(
      reference::experts(token, expert.gate_up, expert.down, {{&only, 1}, {&weight, 1}, 1}, options,
                         layer.gate_up().gated()),
      got);
  if (!why) return std::nullopt;
  return "expert " + std::to_string(id) + " differs from the scalar reference: " + *why;
}

std::optional<std::string> differs_alone(Ranks& ranks, const View& x, const Routing& routing,
                                         const View& y, std::int64_t token) {
  const std::int64_t top_k = routing.top_k;
  Tensor alone(Format::float32, {1, x.shape.columns});
  ranks.run(x.rows(token, 1),
            {routing.ids.subspan(token * top_k, top_k),
             routing.weights.subspan(token * top_k, top_k), top_k},
            alone);
  const auto why = reference::mismatch(alone.view(), y.rows(token, 1));
  if (!why) return std::nullopt;
  return "token " + std::to_string(token) + " differs between the batch and alone: " + *why;
}

}  // namespace

Check check(const Subject& subject, Ranks& ranks, const View& x, const Routing& routing,
            const View& y) {
  const Experts& layer = subject.experts;
  Check result;
  result.tokens = std::min(sampled_tokens, x.shape.rows);
  result.fault = differs_from_reference(subject, ranks, x.rows(0, 1), routing.ids[0]);

  Vectors inputs;
  Vectors outputs;
  std::map<std::int32_t, std::vector<Visit>> visits;
  for (std::int64_t i = 0; i < result.tokens; ++i) {
    const std::int64_t token = i == 0 ? 0 : i * (x.shape.rows - 1) / (result.tokens - 1);
    for (std::int64_t slot = token * routing.top_k; slot < (token + 1) * routing.top_k; ++slot) {
      visits[routing.ids[slot]].push_back({inputs.size(), routing.weights[slot]});
    }
    inputs.push_back(reference::elements_of_row(x, token));
    outputs.push_back(reference::elements_of_row(y, token));
    if (!result.fault) result.fault = differs_alone(ranks, x, routing, y, token);
  }

  FloatLayer original(layer, inputs);
  FloatLayer quantized(layer, inputs);
  bool was_quantized = false;
  for (const auto& [id, its_visits] : visits) {
    ExpertWeights expert = subject.original(id);
    original.add(expert, its_visits);
    was_quantized = quantize_as(layer, expert);
    if (was_quantized) quantized.add(expert, its_visits);
  }
  result.error = original.error_of(outputs);
  if (was_quantized) result.activation_error = quantized.error_of(outputs);
  return result;
}

}  // namespace tilefold::cli
