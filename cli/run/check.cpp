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

using bench::Fault, bench::floats_of;
using Vector = std::vector<double>;
using Vectors = std::vector<Vector>;

constexpr std::int64_t sampled_tokens = 4;

/// The rows of `more`, if any, follow those of `weights`.
Vectors linear(const Vectors& inputs, const Tensor& weights, const std::optional<Tensor>& bias,
               const std::optional<Tensor>& more = {}) {
  Vectors outputs(inputs.size());
  const auto append = [&](const Tensor& matrix) {
    for (std::int64_t n = 0; n < matrix.shape().rows; ++n) {
      const std::vector<float> row = floats_of(matrix.view().rows(n, 1));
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

/// What one expert adds to the sampled tokens' results, row by row, in float64.
Vector run_expert(const Experts& layer, const ExpertWeights& expert, const Vectors& x,
                  const std::vector<Visit>& visits) {
  const ExpertsOptions options = layer.options();
  Vectors values;
  for (const Visit& visit : visits) {
    for (double& value : values.emplace_back(x[visit.sample])) {
      value *= options.weigh_inputs ? visit.weight : 1;
    }
  }
  values = linear(values, expert.gate_up, expert.gate_up_bias, expert.up);
  for (Vector& sums : values) sums = activate(sums, options.activation, layer.gate_up().gated());
  values = linear(values, expert.down, expert.down_bias);
  Vector y(x.size() * x.front().size());
  for (std::size_t i = 0; i < visits.size(); ++i) {
    const double weight = options.weigh_inputs ? 1 : visits[i].weight;
    double* sum = &y[visits[i].sample * values[i].size()];
    for (const double value : values[i]) *sum++ += value * weight;
  }
  return y;
}

/// Brings the weights to the formats in which the layer holds them, and says if that changed any.
bool quantize_as(const Part& part, ExpertWeights& expert) {
  const Experts& layer = part.experts;
  const auto convert = [&](Tensor& weights, const PackedWeights& packed) {
    if (traits(weights.format()).packs_to == packed.format()) return false;
    weights = quantize(weights, packed.format(), packed.group(), {.scale_rule = part.weight_rule});
    return true;
  };
  const bool changed = convert(expert.gate_up, layer.gate_up());
  return convert(expert.down, layer.down()) || changed;
}

Fault differs_from_reference(const Part& part, Ranks& ranks, const View& token, std::int32_t id) {
  const Experts& layer = part.experts;
  ExpertWeights expert = part.original(id);
  quantize_as(part, expert);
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

Fault find_fault(const Pass& pass, const View& x, const std::vector<std::int64_t>& samples) {
  const Routing routing = pass.routes.routing();
  const std::int32_t id = routing.ids[samples.front() * routing.top_k];
  if (Fault fault = differs_from_reference(pass.part, pass.ranks, x.rows(samples.front(), 1), id)) {
    return fault;
  }
  Tensor alone(Format::float32, {1, x.shape.columns});
  for (const std::int64_t token : samples) {
    pass.ranks.run(x.rows(token, 1), bench::slots_of(routing, token), alone);
    if (const Fault why = reference::mismatch(alone.view(), pass.y.view().rows(token, 1))) {
      return "token " + std::to_string(token) + " differs between the batch and alone: " + *why;
    }
  }
  return {};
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
  std::vector<float> outputs;
  for (std::int64_t i = 0; i < result.tokens; ++i) {
    samples.push_back(finite[i == 0 ? 0 : i * (std::ssize(finite) - 1) / (result.tokens - 1)]);
    inputs.push_back(reference::elements_of_row(x, samples.back()));
    std::ranges::copy(floats_of(y.rows(samples.back(), 1)), std::back_inserter(outputs));
  }

  Vector original(outputs.size());
  Vector quantized(outputs.size());
  bool was_quantized = false;
  for (const Pass& pass : passes) {
    if (!result.fault) result.fault = find_fault(pass, x, samples);
    const Experts& layer = pass.part.experts;
    for (const auto& [id, visits] : visits_of(pass.routes.routing(), samples)) {
      ExpertWeights expert = pass.part.original(id);
      Vector share = run_expert(layer, expert, inputs, visits);
      std::ranges::transform(original, share, original.begin(), std::plus());
      if (quantize_as(pass.part, expert)) {
        share = run_expert(layer, expert, inputs, visits);
        was_quantized = true;
      }
      std::ranges::transform(quantized, share, quantized.begin(), std::plus());
    }
  }
  result.error = bench::relative_error(original, outputs);
  if (was_quantized) result.activation_error = bench::relative_error(quantized, outputs);
  return result;
}

}  // namespace tilefold::cli
