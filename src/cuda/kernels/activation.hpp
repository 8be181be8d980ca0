// The activations on one value: the operations of cpu/vector/activation.hpp, in the same order.
#pragma once

#include "cuda/kernels/instructions.hpp"
#include "formats/activation_constants.hpp"
#include "formats/codec.hpp"
#include "tilefold/epilogue.hpp"

namespace tilefold::detail::gpu {

template <std::size_t Terms>
TILEFOLD_HD float polynomial(const std::array<float, Terms>& highest_first, float x) {
  float result = highest_first[0];
  TILEFOLD_UNROLLED
  for (std::size_t i = 1; i < Terms; ++i) result = result * x + highest_first[i];
  return result;
}

TILEFOLD_HD float exponential(float x) {
  constexpr auto terms = exp_terms;  // device code cannot refer to the host's copy
  constexpr float rounder = 0x1.8p23F;
  x = lesser(exp_highest, greater(exp_lowest, x));
  const float rounded = x * log2_e + rounder;
  const float n = rounded - rounder;
  const float r = x - n * ln2_high - n * ln2_low;
  const float power = float_of((bits_of(rounded) << 23) + bits_of(1.0F));
  return (polynomial(terms, r) * (r * r) + r + 1.0F) * power;
}

TILEFOLD_HD float times_sigmoid(float x, float t) { return x / (1.0F + exponential(-t)); }

TILEFOLD_HD float gelu(float x) {
  constexpr auto terms = log_normal_tail_terms;
  const float distance = float_of(bits_of(x) & ~sign_bit);
  const float tail = distance > normal_tail_end ? 0 : exponential(polynomial(terms, distance));
  return x * (x < 0 ? tail : 1.0F - tail);
}

/// `up` is ignored unless the activation is gated.
TILEFOLD_HD float activate(const Activation& activation, float x, float up) {
  const ActivationKind kind = activation.kind;
  if (kind == ActivationKind::none) return x;
  if (kind == ActivationKind::relu) return greater(0.0F, x);
  if (kind == ActivationKind::relu2) return greater(0.0F, x) * greater(0.0F, x);
  if (kind == ActivationKind::swiglu_capped) {
    const float limit = activation.limit;
    return lesser(limit, times_sigmoid(x, x)) * lesser(limit, greater(-limit, up));
  }
  if (!is_gated(kind)) up = 1;
  if (kind == ActivationKind::gelu || kind == ActivationKind::geglu) return gelu(x) * up;
  float t = x;
  if (kind == ActivationKind::gelu_tanh || kind == ActivationKind::geglu_tanh) {
    t = x * (x * x * gelu_tanh_cubic + gelu_tanh_linear);
  } else if (kind == ActivationKind::swiglu_clamped) {
    x = lesser(activation.limit, x);
    t = x * activation.alpha;
    up = lesser(activation.limit, greater(-activation.limit, up)) + activation.shift;
  }
  return times_sigmoid(x, t) * up;
}

}  // namespace tilefold::detail::gpu
