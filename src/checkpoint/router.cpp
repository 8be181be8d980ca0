#include "support/fail.hpp"
#include "tilefold/checkpoint.hpp"

namespace tilefold {
namespace {

Tensor to_float32(const View& values) {
  return is_quantized(values.format) ? dequantize(values) : quantize(values, Format::float32);
}

}  // namespace

// In float32, because a rounded logit could choose another expert.
Router::Router(const View& weights, const std::optional<View>& bias, const RouteOptions& options)
    : weights_(pack(to_float32(weights))), options_(options) {
  if (weights.shape.rank != 2) detail::fail("Router: weights must be [E, H], not ", weights.shape);
  if (top_k() < 1 || top_k() > expert_count()) {
    detail::fail("Router: top_k is ", top_k(), ", and there are ", expert_count(), " experts");
  }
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
  matmul(x, weights_, logits, options, context);
  return route(logits, ids, weights, options_);
}

}  // namespace tilefold
