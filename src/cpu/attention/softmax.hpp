// From dot products to weights, and from weighted sums to results.
#pragma once

#include "cpu/vector/activation.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

using U64 [[gnu::vector_size(vector_bytes)]] = std::uint64_t;

/// Adding this to a weight rounds it to units of 2^-32, held in the low bits of the sum.
inline constexpr double unit_rounder = 0x1p20;

inline void adjust(float* scores, Range visible, const float* bias, const Scoring& scoring,
                   Softmax& softmax) {
  const auto [scale, cap, hiding_bias] = scoring;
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
    const float slope = cap == 0 ? 0 : 2 / cap;
    I32 key = lane_numbers(std::make_index_sequence<lanes>{});
    for (Index i = 0; i < chunk_keys; i += lanes, key += std::int32_t{lanes}) {
      F32 score = load<F32>(scores + i) * scale;
      if (cap != 0) score = cap * (1.0F - 2.0F / (exponential(score * slope) + 1.0F));
      if (bias != nullptr) {
        const F32 added = load<F32>(bias + i);
        score = added <= hiding_bias ? hidden : score + added;
      }
      score = key < std::int32_t(visible.begin) ? hidden : score;
      score = key < std::int32_t(visible.end) ? score : hidden;
      store(scores + i, score);
      largest = max(score, largest);
    }
  }
  store(softmax.maxima, largest);
}

TILEFOLD_INLINE F32 weight_of(F32 exponent) {
  return exponent < lowest_exponent ? F32{} : exponential(exponent);
}

/// Of half a vector of weights.
TILEFOLD_INLINE U64 units_of(const float* weights) {
  return as<U64>(load_doubles(weights) + unit_rounder) - as<std::uint64_t>(unit_rounder);
}

TILEFOLD_INTERLEAVED inline void weigh(float* scores, Index rows, Softmax* softmax) {
  for (Index row = 0; row < rows; ++row, scores += chunk_keys) {
    const F32 largest = splat(softmax[row].maxima[0]);
    TILEFOLD_UNROLL
    for (Index i = 0; i < chunk_keys; i += lanes) {
      store(scores + i, weight_of(load<F32>(scores + i) - largest));
    }
    U64 total = load<U64>(softmax[row].totals);
    TILEFOLD_UNROLL
    for (Index i = 0; i < chunk_keys; i += lanes / 2) total += units_of(scores + i);
    store(softmax[row].totals, total);
  }
}

inline bool normalize(float* sums, Index width, float sink, const Softmax& softmax) {
  float sink_weights[lanes];
  store(sink_weights, weight_of(splat(sink - softmax.maxima[0])));
  std::uint64_t units = units_of(sink_weights)[0];
  for (const std::uint64_t part : softmax.totals) units += part;
  // The largest weight is 1, so only a query that sees no key has a total of zero. A NaN among the
  // keys' weights is in the sums already, but the sink's is not.
  const float total = (units == 0 ? 1.0F : float(units) * 0x1p-32F) + sink_weights[0] * 0.0F;
  I32 largest{};
  for (Index i = 0; i < width; i += lanes) {
    // A hidden key can change the sign of a sum of zero, so zeros lose theirs.
    const F32 result = load<F32>(sums + i) / total + 0.0F;
    store(sums + i, result);
    largest = max(largest, magnitude_bits(result));
  }
  return largest_lane(largest) < std::int32_t{infinity_bits};
}

}  // namespace tilefold::detail::TILEFOLD_ISA
