#include "cli/run/check.hpp"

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
    if (matrix.format == Format::float32 || is_blocks(matrix.format)) return;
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
    } else if (is_blocks(row.format)) {
      decode_blocks(reference::ggml_type(row.format), bytes);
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
  void decode_blocks(const reference::GgmlType& type, const std::uint8_t* block) {
    for (auto value = row_.begin(); value != row_.end(); block += type.block_bytes) {
      for (int i = 0; i < type.block_values; ++i) {
        const reference::GgmlWeight weight = type.weight(block, i);
        *value++ = weight.element * weight.scale + weight.minimum.value_or(0);
      }
    }
  }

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

/// The rows of `more`, if any, follow those of `weights`.
Vectors linear(const Vectors& inputs, const Tensor& weights, const std::optional<Tensor>& bias,
               const std::optional<Tensor>& more = {}) {
  Vectors outputs(inputs.size());
  const auto append = [&](const Tensor& matrix) {
    Decoder decoder(matrix);
    for (std::int64_t n = 0; n < matrix.shape().rows; ++n) {
      const Vector& row = decoder.row(n);
      const double start = bias ? reference::value_at(*bias, 0, std::ssize(outputs.front())) : 0;
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        outputs[i].push_back(
            std::transform_reduce(row.begin(), row.end(), inputs[i].begin(), start));
      }
    }
  };
  append(weights);
  if (more) append(*more);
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

/// What one expert adds to each visiting token's result, in float64.
Vectors run_expert(const Experts& layer, const ExpertWeights& expert, const Vectors& x,
                   const std::vector<Visit>& visits) {
  const ExpertsOptions options = layer.options();
  const auto weigh = [&](Vectors& values) {
    for (std::size_t i = 0; i < visits.size(); ++i) {
      for (double& value : values[i]) value *= visits[i].weight;
    }
  };
  Vectors values;
  values.reserve(visits.size());
  for (const Visit& visit : visits) values.push_back(x[visit.sample]);
  if (options.weigh_inputs) weigh(values);
  values = linear(values, expert.gate_up, expert.gate_up_bias, expert.up);
  for (Vector& sums : values) sums = activate(sums, options.activation, layer.gate_up().gated());
  values = linear(values, expert.down, expert.down_bias);
  if (!options.weigh_inputs) weigh(values);
  return values;
}

/// The layer's result on the sampled tokens, gathered an expert at a time.
class FloatSum {
 public:
  explicit FloatSum(const Vectors& x) : y_(x.size(), Vector(x.front().size())) {}

  void add(const Vectors& results, const std::vector<Visit>& visits) {
    for (std::size_t i = 0; i < visits.size(); ++i) {
      Vector& sum = y_[visits[i].sample];
      std::ranges::transform(sum, results[i], sum.begin(), std::plus());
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

std::optional<std::string> differs_from_reference(const Part& part, Ranks& ranks, const View& token,
                                                  std::int32_t id) {
  const Experts& layer = part.experts;
  ExpertWeights expert = part.original(id);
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
                         layer.gate_up().gated(),
                         expert.up ? std::optional(expert.up->view()) : std::nullopt),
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

bool is_finite(const View& floats, std::int64_t row) {
  const std::span values(static_cast<const float*>(floats.rows(row, 1).data), floats.shape.columns);
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

/// Returns the tokens that are finite and stay so.
std::vector<std::int64_t> check_finite(const View& x, const View& y, Check& result) {
  std::vector<std::int64_t> tokens;
  for (std::int64_t token = 0; token < x.shape.rows; ++token) {
    if (!is_finite(x, token)) {
      ++result.spoilt_tokens;
    } else if (is_finite(y, token)) {
      tokens.push_back(token);
    } else if (!result.fault) {
      result.fault =
          "token " + std::to_string(token) +
          " is finite and its result is not: float32 overflows, or a weight is Inf or NaN";
    }
  }
  if (result.spoilt_tokens == x.shape.rows)
    result.fault = "every token of the input holds Inf or NaN";
  return tokens;
}

std::optional<std::string> find_fault(const Pass& pass, const View& x,
                                      const std::vector<std::int64_t>& samples) {
  const Routing routing = pass.routes.routing();
  std::optional<std::string> fault =
      differs_from_reference(pass.part, pass.ranks, x.rows(samples.front(), 1),
                             routing.ids[samples.front() * routing.top_k]);
  for (const std::int64_t token : samples) {
    if (!fault) fault = differs_alone(pass.ranks, x, routing, pass.y, token);
  }
  return fault;
}

std::map<std::int32_t, std::vector<Visit>> visits_of(const Routing& routing,
                                                     const std::vector<std::int64_t>& samples) {
  std::map<std::int32_t, std::vector<Visit>> visits;
  for (std::size_t i = 0; i < samples.size(); ++i) {
    const std::int64_t first = samples[i] * routing.top_k;
    for (std::int64_t slot = first; slot < first + routing.top_k; ++slot) {
      visits[routing.ids[slot]].push_back({i, routing.weights[slot]});
    }
  }
  return visits;
}

}  // namespace

Check check(std::span<const Pass> passes, const View& x, const View& y) {
  Check result;
  const std::vector<std::int64_t> finite = check_finite(x, y, result);
  result.tokens = std::min(sampled_tokens, std::ssize(finite));
  if (result.tokens == 0) {
    result.error = NAN;
    return result;
  }
  std::vector<std::int64_t> samples;
  Vectors inputs;
  Vectors outputs;
  for (std::int64_t i = 0; i < result.tokens; ++i) {
    samples.push_back(finite[i == 0 ? 0 : i * (std::ssize(finite) - 1) / (result.tokens - 1)]);
    inputs.push_back(reference::elements_of_row(x, samples.back()));
    outputs.push_back(reference::elements_of_row(y, samples.back()));
  }

  FloatSum original(inputs);
  FloatSum quantized(inputs);
  bool was_quantized = false;
  for (const Pass& pass : passes) {
    if (!result.fault) result.fault = find_fault(pass, x, samples);
    const Experts& layer = pass.part.experts;
    for (const auto& [id, visits] : visits_of(pass.routes.routing(), samples)) {
      ExpertWeights expert = pass.part.original(id);
      Vectors results = run_expert(layer, expert, inputs, visits);
      original.add(results, visits);
      if (quantize_as(layer, expert)) {
        results = run_expert(layer, expert, inputs, visits);
        was_quantized = true;
      }
      quantized.add(results, visits);
    }
  }
  result.error = original.error_of(outputs);
  if (was_quantized) result.activation_error = quantized.error_of(outputs);
  return result;
}

}  // namespace tilefold::cli
