// The activations. They use only additions, multiplications and divisions, none fused, so their
// bits are the same on every processor. Each passes NaN on.
#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <std::size_t Terms>
TILEFOLD_INLINE F32 polynomial(const std::array<float, Terms>& highest_first, F32 x) {
  F32 result = splat(highest_first[0]);
  TILEFOLD_UNROLL
  for (std::size_t i = 1; i < Terms; ++i) result = result * x + highest_first[i];
  return result;
}

/// e^x as 2^n * e^r. Below -87 it stays at e^-87, and a little before float32 overflows it is Inf.
TILEFOLD_INLINE F32 exponential(F32 x) {
  x = min(splat(exp_highest), max(splat(exp_lowest), x));
  const F32 rounded = x * log2_e + integer_rounder;
  const F32 n = rounded - integer_rounder;
  const F32 r = x - n * ln2_high - n * ln2_low;
  const F32 power = as<F32>((as<U32>(rounded) << 23) + bits_of(1.0F));
  return (polynomial(exp_terms, r) * (r * r) + r + 1.0F) * power;
}

/// x * sigmoid(t)
TILEFOLD_INLINE F32 times_sigmoid(F32 x, F32 t) { return x / (1.0F + exponential(-t)); }

TILEFOLD_INLINE F32 relu(F32 x) { return max(F32{}, x); }
TILEFOLD_INLINE F32 relu2(F32 x) { return relu(x) * relu(x); }
TILEFOLD_INLINE F32 silu(F32 x) { return times_sigmoid(x, x); }

TILEFOLD_INLINE F32 gelu_tanh(F32 x) {
  return times_sigmoid(x, x * (x * x * gelu_tanh_cubic + gelu_tanh_linear));
}

TILEFOLD_INLINE F32 gelu(F32 x) {
  const F32 distance = magnitude(x);
  const F32 tail =
      distance > normal_tail_end ? F32{} : exponential(polynomial(log_normal_tail_terms, distance));
  return x * (x < 0.0F ? tail : 1.0F - tail);
}

template <F32 (*Function)(F32)>
inline void apply(float* values, Index rows) {
  for (float* end = values + rows * panel_width; values != end; values += lanes) {
    store(values, Function(load<F32>(values)));
  }
}

template <typename Combine>
TILEFOLD_INLINE void combine_halves(float* values, Index rows, const Combine& combine) {
  for (Index row = 0; row < rows; ++row, values += panel_width) {
    for (Index i = 0; i < half_panel; i += lanes) {
      store(values + i, combine(load<F32>(values + i), load<F32>(values + half_panel + i)));
    }
  }
}

template <F32 (*Function)(F32)>
inline void gate(float* values, Index rows) {
  combine_halves(values, rows, [](F32 x, F32 up) { return Function(x) * up; });
}

inline void swiglu_clamped(const Activation& activation, float* values, Index rows) {
  const float alpha = activation.alpha;
  const float limit = activation.limit;
  const float shift = activation.shift;
  combine_halves(values, rows, [=](F32 x, F32 up) {
    const F32 g = min(splat(limit), x);
    return times_sigmoid(g, g * alpha) * (min(splat(limit), max(splat(-limit), up)) + shift);
  });
}

inline void swiglu_capped(float limit, float* values, Index rows) {
  combine_halves(values, rows, [=](F32 x, F32 up) {
    return min(splat(limit), silu(x)) * min(splat(limit), max(splat(-limit), up));
  });
}

inline void activate(const Activation& activation, float* values, Index rows) {
  switch (activation.kind) {
    case ActivationKind::none:
      return;
    case ActivationKind::relu:
      return apply<relu>(values, rows);
    case ActivationKind::gelu:
      return apply<gelu>(values, rows);
    case ActivationKind::gelu_tanh:
      return apply<gelu_tanh>(values, rows);
    case ActivationKind::silu:
      return apply<silu>(values, rows);
    case ActivationKind::swiglu:
      return gate<silu>(values, rows);
    case ActivationKind::geglu:
      return gate<gelu>(values, rows);
    case ActivationKind::geglu_tanh:
      return gate<gelu_tanh>(values, rows);
    case ActivationKind::swiglu_clamped:
      return swiglu_clamped(activation, values, rows);
    case ActivationKind::swiglu_capped:
      return swiglu_capped(activation.limit, values, rows);
    case ActivationKind::relu2:
      return apply<relu2>(values, rows);
  }
}

inline void separate(float* values, Index rows) {
  for (Index row = 0; row < rows; ++row, values += panel_width) {
    F32 mixed[panel_vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_vectors; ++v) mixed[v] = load<F32>(values + v * lanes);
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_vectors / 2; ++v) {
      store(values + v * lanes, shuffle<even_lanes>(mixed[2 * v], mixed[2 * v + 1]));
      store(values + half_panel + v * lanes, shuffle<odd_lanes>(mixed[2 * v], mixed[2 * v + 1]));
    }
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
