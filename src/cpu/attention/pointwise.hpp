// Activations and norms on one row of floats, in place.
#pragma once

#include "cpu/vector/activation.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

TILEFOLD_INLINE F32 sigmoid(F32 x) { return times_sigmoid(splat(1.0F), x); }

/// log(1 + e^x) is max(x, 0) + 2 atanh(z), where z = e^-|x| / (2 + e^-|x|) is at most a third.
TILEFOLD_INLINE F32 softplus(F32 x) {
  constexpr std::array<float, 7> series = {2.F / 13, 2.F / 11, 2.F / 9, 2.F / 7,
                                           2.F / 5,  2.F / 3,  2.F};
  const F32 small =
      x < lowest_exponent ? F32{} : exponential(max(splat(lowest_exponent), -magnitude(x)));
  const F32 z = small / (small + 2.0F);
  // The square of a tiny z adds nothing, and could be subnormal and slow.
  const F32 base = max(splat(0x1p-20F), z);
  return relu(x) + polynomial(series, base * base) * z;
}

template <F32 (*Function)(F32)>
void apply_to_row(float* values, Index width) {
  for (Index i = 0; i < width; i += lanes) store(values + i, Function(load<F32>(values + i)));
}

inline void apply_pointwise(Pointwise function, float* values, Index width) {
  switch (function) {
    case Pointwise::sigmoid:
      return apply_to_row<sigmoid>(values, width);
    case Pointwise::silu:
      return apply_to_row<silu>(values, width);
    case Pointwise::gelu:
      return apply_to_row<gelu>(values, width);
    case Pointwise::gelu_tanh:
      return apply_to_row<gelu_tanh>(values, width);
    case Pointwise::softplus:
      return apply_to_row<softplus>(values, width);
  }
}

/// Calls `body(first, count)` for runs of vectors whose long chains of operations can overlap.
template <typename Body>
TILEFOLD_INLINE void in_runs(Index width, const Body& body) {
  constexpr Index run = 4;
  Index i = 0;
  for (; i + run * lanes <= width; i += run * lanes) body(i, std::integral_constant<Index, run>{});
  for (; i < width; i += lanes) body(i, std::integral_constant<Index, 1>{});
}

TILEFOLD_INTERLEAVED inline void multiply_by_silu(float* values, const float* gates, Index width) {
  in_runs(width, [=](Index i, auto count) TILEFOLD_LAMBDA {
    F32 x[count()];
    TILEFOLD_UNROLL
    for (Index v = 0; v < count.value; ++v) x[v] = silu(load<F32>(gates + i + v * lanes));
    TILEFOLD_UNROLL
    for (Index v = 0; v < count.value; ++v)
      store(values + i + v * lanes, load<F32>(values + i + v * lanes) * x[v]);
  });
}

inline void divide_by_rms(float* values, const float* gains, Index width, float count,
                          float epsilon) {
  F32 sums[width_step / lanes] = {};
  for (Index i = 0; i < width; i += width_step) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < width_step / lanes; ++v) {
      const F32 x = load<F32>(values + i + v * lanes);
      sums[v] += x * x;
    }
  }
  float parts[width_step];
  std::memcpy(parts, sums, sizeof parts);
  float total = 0;
  for (const float part : parts) total += part;
  const float factor = 1 / std::sqrt(total / count + epsilon);
  for (Index i = 0; i < width; i += lanes) {
    store(values + i, load<F32>(values + i) * factor * load<F32>(gains + i));
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
