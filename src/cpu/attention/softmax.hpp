// From dot products to weights.
#pragma once

#include "cpu/vector/activation.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

using U64 [[gnu::vector_size(vector_bytes)]] = std::uint64_t;

/// Adding this to a weight rounds it to units of 2^-32, held in the low bits of the sum.
inline constexpr double unit_rounder = 0x1p20;

inline void adjust(float* scores, Range visible, const float* bias, const Scoring& scoring,
                   Softmax& softmax) {
  const auto [scale, cap, hiding_bias, slope] = scoring;
  F32 largest = load<F32>(softmax.maxima);
  if (bias == nullptr && cap == 0 && visible.begin <= 0 && visible.end >= chunk_keys) {
    TILEFOLD_UNROLL
    for (Index i = 0; i < chunk_keys; i += lanes) {
      const F32 score = load<F32>(scores + i) * scale;
      store(scores + i, score);
      largest = max(score, largest);
    }
  } else {
    const F32 hidden = splat(-__builtin_inff());
    const float steepness = cap == 0 ? 0 : 2 / cap;
    I32 key = lane_numbers(std::make_index_sequence<lanes>{});
    for (Index i = 0; i < chunk_keys; i += lanes, key += std::int32_t{lanes}) {
      F32 score = load<F32>(scores + i) * scale;
      if (cap != 0) score = cap * (1.0F - 2.0F / (exponential(score * steepness) + 1.0F));
      if (bias != nullptr) {
        const F32 added = load<F32>(bias + i);
        score = added <= hiding_bias ? hidden : score + added * slope;
      }
      score = key < std::int32_t(visible.begin) ? hidden : score;
      score = key < std::int32_t(visible.end) ? score : hidden;
      store(scores + i, score);
      largest = max(score, largest);
    }
  }
  store(softmax.maxima, largest);
}

inline float top_score(const Softmax& softmax) {
  F32 top = load<F32>(softmax.maxima);
  TILEFOLD_UNROLL
  for (Index width = lanes; width > 1; width /= 2) {
    top = max(shuffle<even_lanes>(top, top), shuffle<odd_lanes>(top, top));
  }
  return top[0];
}

/// e^x for an x of at most zero, or zero below `lowest_exponent`. NaN stays NaN.
TILEFOLD_INLINE F32 weight_of(F32 x) {
  const F32 rounded = fused_multiply_add(x, splat(log2_e), splat(integer_rounder));
  const F32 n = rounded - integer_rounder;
  const F32 r = fused_multiply_add(n, splat(-(ln2_high + ln2_low)), x);
  F32 series = splat(exp_terms[0]);
  TILEFOLD_UNROLL
  for (std::size_t i = 1; i < exp_terms.size() + 2; ++i) {
    series = fused_multiply_add(series, r, splat(i < exp_terms.size() ? exp_terms[i] : 1.0F));
  }
#if TILEFOLD_LANES == 16
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, splat(lowest_exponent), _CMP_NLT_UQ), series,
                                n);
#else
  // Without the inner zero, the product could be subnormal and slow.
  const F32 power = as<F32>((as<U32>(rounded) << 23) + bits_of(1.0F));
  return x < lowest_exponent ? F32{} : series * (x < lowest_exponent ? F32{} : power);
#endif
}

inline double units_of_exponent(float exponent) {
  return (double{weight_of(splat(exponent))[0]} + unit_rounder - unit_rounder) / weight_unit;
}

constexpr Word even_pairs(std::size_t i) { return i / 2 * 4 + i % 2; }
constexpr Word odd_pairs(std::size_t i) { return even_pairs(i) + 2; }

TILEFOLD_INLINE std::uint64_t total_of_lanes(U64 x) {
  TILEFOLD_UNROLL
  for (Index width = lanes / 2; width > 1; width /= 2) {
    x = shuffle<even_pairs>(x, x) + shuffle<odd_pairs>(x, x);
  }
  return x[0];
}

TILEFOLD_INLINE void note_extreme(U32 candidates, Index chunk, ExtremeWeight& extreme) {
  const I32 ranks = magnitude_bits(as<F32>(candidates));
  if (nonzero_lanes(as<U32>(ranks >= extreme.rank)) == 0) return;
  const std::int32_t rank = largest_lane(ranks);
  extreme = {rank, {rank > extreme.rank ? chunk : extreme.chunks.begin, chunk + 1}};
}

TILEFOLD_INTERLEAVED inline void weigh(float* scores, Index rows, Index chunk, Softmax* softmax,
                                       float* masses) {
  for (Index row = 0; row < rows; ++row, scores += chunk_keys, ++softmax) {
    const F32 top = splat(softmax->top);
    I32 counts = load<I32>(softmax->counts);
    U32 heaviest = {};
    U32 lightest = {};
    float weights[chunk_keys];
    TILEFOLD_UNROLL
    for (Index i = 0; i < chunk_keys; i += lanes) {
      prefetch(reinterpret_cast<std::uintptr_t>(scores + i) + 8 * chunk_keys * sizeof(float));
      const F32 weight = weight_of(load<F32>(scores + i) - top);
      store(weights + i, weight);
      // A last bit of 1 rules out ties when a term is rounded to the grid.
      const U32 counted = min(as<U32>(weight), splat(1U));
      const U32 odd = as<U32>(weight) | counted;
      store(scores + i, odd);
      counts += as<I32>(counted);
      heaviest = max(heaviest, odd);
      lightest = max(lightest, -odd);
    }
    store(softmax->counts, counts);
    U64 total = {};
    TILEFOLD_UNROLL
    for (Index i = 0; i < chunk_keys; i += lanes / 2) {
      total += as<U64>(load_doubles(weights + i) + unit_rounder);
    }
    const std::uint64_t units =
        total_of_lanes(total) - chunk_keys * as<std::uint64_t>(unit_rounder);
    softmax->units += units;
    masses[row] = float(std::int64_t(units + chunk_keys)) * float{weight_unit};
    note_extreme(heaviest, chunk, softmax->heaviest);
    note_extreme(lightest, chunk, softmax->lightest);
  }
}

inline std::uint64_t find_weight(const float* weights, std::uint32_t bits) {
  std::uint64_t found = 0;
  TILEFOLD_UNROLL
  for (Index i = 0; i < chunk_keys; i += lanes) {
    found |= std::uint64_t{nonzero_lanes(as<U32>(load<U32>(weights + i) == bits))} << i;
  }
  return found;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
