#include "reference/activations.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace tilefold::reference {
namespace {

constexpr double steepest_slope = 1.13;  // of x * s(x), for each s below

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

double normal_cdf(double x) { return std::erfc(-x / std::numbers::sqrt2) / 2; }

double normal_cdf_by_tanh(double x) {
  return (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

// x * s(x), given s(x).
Estimate damp(const Estimate& x, double s) {
  const auto value = static_cast<float>(x.value * s);
  if (std::isnan(x.value) || (x.value == HUGE_VAL && s == 1)) return {value, x.tolerance};
  return {value, steepest_slope * x.tolerance + 0x1p-21 * (std::abs(x.value) + x.tolerance) +
                     0x1p-24 * std::abs(std::isnan(value) ? 0 : value) + 0x1p-149};
}

Estimate clamp(const Estimate& x, double low, double high) {
  return {std::isnan(x.value) ? x.value : std::clamp(x.value, low, high), x.tolerance};
}

Estimate relu(const Estimate& x) {
  // The maximum of -0 and 0 may have either sign.
  if (x.value == 0 && std::signbit(x.value)) return {0, x.tolerance + 0x1p-200};
  return clamp(x, 0, HUGE_VAL);
}

Estimate swiglu_clamped(const Activation& activation, const Estimate& gate, const Estimate& up) {
  const Estimate g = clamp(gate, -HUGE_VAL, activation.limit);
  const Estimate u = clamp(up, -activation.limit, activation.limit);
  return damp(g, sigmoid(activation.alpha * g.value)) * (u + Estimate{activation.shift});
}

}  // namespace

Estimate activate(const Activation& activation, const Estimate& x, const Estimate& up) {
  switch (activation.kind) {
    case ActivationKind::none:
      break;
    case ActivationKind::relu:
      return relu(x);
    case ActivationKind::gelu:
      return damp(x, normal_cdf(x.value));
    case ActivationKind::gelu_tanh:
      return damp(x, normal_cdf_by_tanh(x.value));
    case ActivationKind::silu:
      return damp(x, sigmoid(x.value));
    case ActivationKind::swiglu:
      return damp(x, sigmoid(x.value)) * up;
    case ActivationKind::geglu:
      return damp(x, normal_cdf(x.value)) * up;
    case ActivationKind::geglu_tanh:
      return damp(x, normal_cdf_by_tanh(x.value)) * up;
    case ActivationKind::swiglu_clamped:
      return swiglu_clamped(activation, x, up);
    case ActivationKind::swiglu_capped:
      return clamp(damp(x, sigmoid(x.value)), -HUGE_VAL, activation.limit) *
             clamp(up, -activation.limit, activation.limit);
    case ActivationKind::relu2:
      return relu(x) * relu(x);
  }
  return x;
}

}  // namespace tilefold::reference
