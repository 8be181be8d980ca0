#include <cmath>

#include "ops/check_experts.hpp"
#include "tilefold/checkpoint.hpp"

namespace tilefold {
namespace {

Tensor to_float32(const View& values) {
  return is_quantized(values.format) ? dequantize(values) : quantize(values, Format::float32);
}

std::span<float> values_of(Tensor& floats) {
  return {static_cast<float*>(floats.view().data), floats.size_bytes() / sizeof(float)};
}

Tensor divided_by_rms(const View& x, float epsilon) {
  Tensor result = to_float32(x);
  const std::int64_t columns = x.shape.columns;
  for (std::int64_t token = 0; token < x.shape.rows; ++token) {
    const std::span<float> row = values_of(result).subspan(token * columns, columns);
    double squares = 0;
    for (const double value : row) squares += value * value;
    const double rms = std::sqrt(squares / static_cast<double>(columns) + epsilon);
    for (float& value : row) value = static_cast<float>(value / rms);
  }
  return result;
}

}  // namespace

// In float32, because a rounded logit could choose another expert.
Router::Router(const View& weights, const std::optional<View>& bias, const RouteOptions& options,
               const LogitOptions& logits)
    : weights_(pack(to_float32(weights))), options_(options), logits_(logits) {
  if (weights.shape.rank != 2) detail::fail("Router: weights must be [E, H], not ", weights.shape);
  if (top_k() < 1 || top_k() > expert_count()) {
    detail::fail("Router: top_k is ", top_k(), ", and there are ", expert_count(), " experts");
  }
  detail::check_route_options("Router", options, expert_count());
  const float epsilon = logits.rms_epsilon.value_or(0);
  if (!(logits.softcap >= 0 && epsilon >= 0 && std::isfinite(logits.softcap + epsilon))) {
    detail::fail("Router: softcap and rms_epsilon must be finite and at least 0, not ",
                 logits.softcap, " and ", epsilon);
  }
  std::vector<float> both(options.selection_bias.begin(), options.selection_bias.end());
  both.insert(both.end(), options.expert_scales.begin(), options.expert_scales.end());
  per_expert_ = std::make_shared<const std::vector<float>>(std::move(both));
  options_.selection_bias = std::span(*per_expert_).first(options.selection_bias.size());
  options_.expert_scales = std::span(*per_expert_).last(options.expert_scales.size());
  if (!bias) return;
  if (bias->shape != Shape{expert_count()}) {
    detail::fail("Router: bias must be [", expert_count(), "], not ", bias->shape);
  }
  bias_ = to_float32(*bias);
}

Routing Router::operator()(const View& x, std::span<std::int32_t> ids, std::span<float> weights,
                           const Context& context) const {
  if (x.shape.rank != 2 || x.shape.columns != hidden_size() || !is_float(x.format)) {
    detail::fail("Router: x must be floats of [T, ", hidden_size(), "], not ", x.format, ' ',
                 x.shape);
  }
  Tensor logits(Format::float32, {x.shape.rows, expert_count()});
  MatmulOptions options;
  if (bias_) options.bias = bias_->view();
  const Tensor normalized =
      logits_.rms_epsilon ? divided_by_rms(x, *logits_.rms_epsilon) : Tensor();
  matmul(logits_.rms_epsilon ? normalized.view() : x, weights_, logits, options, context);
  if (const double cap = logits_.softcap; cap > 0) {
    for (float& logit : values_of(logits)) logit = static_cast<float>(cap * std::tanh(logit / cap));
  }
  return route(logits, ids, weights, options_);
}

}  // namespace tilefold
