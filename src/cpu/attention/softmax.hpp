// From dot products to weights.
#pragma once

#include "cpu/attention/tiles.hpp"
#include "cpu/vector/activation.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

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

inline float top_score(const Softmax& softmax) { return largest_lane(load<F32>(softmax.maxima)); }

/// Makes e^x of each x, which is at most zero, or zero below `lowest_exponent`. NaN stays NaN.
template <Index Count>
TILEFOLD_INLINE void to_weights(F32 (&x)[Count]) {
  F32 r[Count];
  F32 powers[Count];
#if TILEFOLD_LANES == 16
  __mmask16 kept[Count];
#endif
  TILEFOLD_UNROLL
  for (Index v = 0; v < Count; ++v) {
    // Without the mask of AVX-512, the series must stay finite for a power of zero to cancel it.
    const F32 exponent = lanes == 16 ? x[v] : max(splat(lowest_exponent), x[v]);
    const F32 rounded = fused_multiply_add(exponent, splat(log2_e), splat(integer_rounder));
    const F32 n = rounded - integer_rounder;
    r[v] = in_its_turn(fused_multiply_add(n, splat(-(ln2_high + ln2_low)), exponent));
#if TILEFOLD_LANES == 16
    powers[v] = n;
    kept[v] = _mm512_cmp_ps_mask(x[v], splat(lowest_exponent), _CMP_NLT_UQ);
#else
    const U32 power = (as<U32>(rounded) << 23) + bits_of(1.0F);
    powers[v] = in_its_turn(as<F32>(power & as<U32>(x[v] == exponent)));
#endif
    x[v] = splat(exp_terms[0]);
  }
  TILEFOLD_UNROLL
  for (std::size_t i = 1; i < exp_terms.size() + 2; ++i) {
    const F32 term = splat(i < exp_terms.size() ? exp_terms[i] : 1.0F);
    TILEFOLD_UNROLL
    for (Index v = 0; v < Count; ++v) x[v] = in_its_turn(fused_multiply_add(x[v], r[v], term));
  }
  TILEFOLD_UNROLL
  for (Index v = 0; v < Count; ++v) {
#if TILEFOLD_LANES == 16
    x[v] = _mm512_maskz_scalef_ps(kept[v], x[v], powers[v]);
#else
    x[v] *= powers[v];
#endif
  }
}

inline double units_of_exponent(float exponent) {
  constexpr double rounder = 0x1p52;
  F32 weight[] = {splat(exponent)};
  to_weights(weight);
  return weight[0][0] / weight_unit + rounder - rounder;
}

/// The total of a chunk's weights, each rounded to units. `coarse` takes a weight to the nearest
/// 2^16 units, and `fine` counts the units of the exact remainder.
class UnitTotal {
 public:
  TILEFOLD_INLINE void add(F32 weight) {
    const F32 before = coarse_;
    coarse_ += weight;
    fine_ = in_its_turn(fine_ + as<U32>(weight - (coarse_ - before) + fine_rounder));
  }

  TILEFOLD_INLINE std::uint64_t units() const {
    const U32 coarse = as<U32>(coarse_);
    const U32 both = totals_of<2>(shuffle<zip_within_fours<0>>(coarse, fine_) +
                                  shuffle<zip_within_fours<1>>(coarse, fine_));
    return (std::uint64_t{both[0] - Word{lanes} * bits_of(coarse_rounder)} << 16) +
           std::int32_t(both[1] - Word{chunk_keys} * bits_of(fine_rounder));
  }

 private:
  static constexpr float coarse_rounder = 0x1.8p7F;
  static constexpr float fine_rounder = 0x1.8p-9F;

  F32 coarse_ = coarse_rounder + F32{};
  U32 fine_ = {};
};

TILEFOLD_INLINE void note_extreme(U32 candidates, Index chunk, ExtremeWeight& extreme) {
  const I32 ranks = magnitude_bits(as<F32>(candidates));
  if (nonzero_lanes(as<U32>(ranks >= extreme.rank)) == 0) return;
  const std::int32_t rank = largest_lane(ranks);
  extreme = {rank, {rank > extreme.rank ? chunk : extreme.chunks.begin, chunk + 1}};
}

TILEFOLD_INTERLEAVED inline void exponentiate(float* scores, Index rows, const Softmax* softmax) {
  for (Index row = 0; row < rows; ++row, scores += chunk_keys) {
    const F32 top = splat(softmax[row].top);
    TILEFOLD_NO_UNROLL
    for (Index i = 0; i < chunk_keys; i += 4 * lanes) {
      F32 weights[4];
      TILEFOLD_UNROLL
      for (Index v = 0; v < 4; ++v) {
        const float* from = scores + i + v * lanes;
        if (v * vector_bytes % cache_line == 0)
          prefetch(reinterpret_cast<std::uintptr_t>(from) + 8 * chunk_keys * sizeof(float));
        weights[v] = load<F32>(from) - top;
      }
      to_weights(weights);
      TILEFOLD_UNROLL
      for (Index v = 0; v < 4; ++v) store(scores + i + v * lanes, weights[v]);
    }
  }
}

inline void weigh(float* scores, Index rows, Index chunk, Softmax* softmax, float* masses) {
  exponentiate(scores, rows, softmax);
  for (Index row = 0; row < rows; ++row, scores += chunk_keys, ++softmax) {
    I32 counts = load<I32>(softmax->counts);
    U32 heaviest = {};
    U32 lightest = {};
    UnitTotal total;
    TILEFOLD_UNROLL
    for (Index i = 0; i < chunk_keys; i += lanes) {
      const F32 weight = load<F32>(scores + i);
      total.add(weight);
      // A last bit of 1 rules out ties when a term is rounded to the grid.
      const U32 counted = min(as<U32>(weight), splat(1U));
      const U32 odd = as<U32>(weight) | counted;
      store(scores + i, odd);
      counts = in_its_turn(counts + as<I32>(counted));
      heaviest = in_its_turn(max(heaviest, odd));
      lightest = in_its_turn(max(lightest, -odd));
    }
    store(softmax->counts, counts);
    const std::uint64_t units = total.units();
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
