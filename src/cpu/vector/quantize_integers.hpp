// The int8 and `precise` quantizers of docs/numerics.md, on one row.
#pragma once

#include "cpu/vector/magnitudes.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

inline constexpr Index block_vectors = mx_block / lanes;

/// The scales of rows or groups, from the bits of their largest magnitudes.
TILEFOLD_INLINE F32 int8_scales(I32 tops) {
  return tops < std::int32_t{infinity_bits} ? as<F32>(tops) / 127 : as<F32>(splat(nan_bits));
}

/// Writes `round(x / scale)`, clamped, up to a whole block. A zero or NaN scale gives zeros.
template <typename Code, typename Row>
TILEFOLD_INLINE void round_row(Row x, Index count, float scale, std::int16_t limit, Code* codes,
                               RowFetcher<Row>& fetcher) {
  if (!(scale > 0)) {
    std::fill_n(codes, count, 0);
    return;
  }
  const auto rounded = [&](Index i) {
    return as<U32>(x.values(i) / scale + integer_rounder) & 0xffff;
  };
  for (Index first = 0; first < count; first += mx_block) {
    fetcher.advance();
    TILEFOLD_UNROLL
    for (Index i = 0; i < mx_block; i += 2 * lanes) {
      const I16 all = as<I16>(join_halves(rounded(first + i), rounded(first + i + lanes)));
      const I16 clamped = max(min(all, limit + I16{}), I16{} - limit);
      if constexpr (sizeof(Code) == 1) {
        store_low_bytes(codes + first + i, as<U16>(clamped));
      } else {
        store(codes + first + i, clamped);
      }
    }
  }
}

/// The scales come first, a vector at a time, so that no group waits for its own.
template <typename Row>
TILEFOLD_INTERLEAVED void quantize_groups(Row x, Index count, Index group, std::int8_t* codes,
                                          float* scales, Fetch fetch) {
  const Index groups = count == 0 ? 1 : divide_up(count, group);
  for (Index index = 0; index < groups; index += lanes) {
    I32 tops{};
    if (group == mx_block && count % mx_block == 0) {
      tops = block_tops(x.from(index * group), groups - index);
    } else {
      for (Index i = 0; i < std::min(lanes, groups - index); ++i) {
        const Range values = Range{0, count}.chunk(index + i, group);
        tops[i] = row_top(x.from(values.begin), values.size());
      }
    }
    store(scales + index, int8_scales(tops));
  }
  RowFetcher<Row> fetcher(fetch);
  for (Index first = 0, index = 0; first < count; first += group, ++index) {
    round_row(x.from(first), std::min(group, count - first), scales[index], 127, codes + first,
              fetcher);
  }
}

inline void quantize_int8(FloatRow row, Index count, Index group, std::int8_t* codes, float* scales,
                          Fetch fetch) {
  with_floats(row, [=](auto x) { quantize_groups(x, count, group, codes, scales, fetch); });
}

/// The `precise_scale` of a row whose largest magnitude is `top`.
template <typename Row>
TILEFOLD_INLINE float scale_of_row(Row x, Index count, const float* tops, float top) {
  const float reciprocal = 1 / top;
  F32 partial_noise[block_vectors] = {};
  BlockTotals totals{};
  for (Index block = 0; block < divide_up(count, mx_block); ++block) {
    const F32 typical = splat(typical_error(tops[block]));
    TILEFOLD_UNROLL
    for (Index v = 0; v < block_vectors; ++v) {
      const F32 values = x.values(block * mx_block + v * lanes);
      const F32 error = min(magnitude(values), typical) * reciprocal;
      partial_noise[v] += error * error;
    }
    totals.add(tops[block], reciprocal);
  }
  float noise = 0;
  for (Index i = 0; i < mx_block; ++i) noise += partial_noise[i / lanes][i % lanes];
  return precise_scale(top, noise, std::sqrt(squared_step(noise, count)), totals, count);
}

template <typename Row>
TILEFOLD_INLINE std::optional<float> quantize_wide(Row x, Index count, std::int16_t* codes,
                                                   float* tops, Fetch fetch) {
  const Index blocks = divide_up(count, mx_block);
  I32 largest{};
  for (Index first = 0; first < blocks; first += lanes) {
    const I32 bits = block_tops(x.from(first * mx_block), blocks - first);
    store(tops + first, bits);
    largest = max(largest, bits);
  }
  const std::int32_t top_bits = largest_lane(largest);
  const float top = float_of(top_bits);
  const bool wide = can_be_precise(top);
  const float scale = wide ? scale_of_row(x, count, tops, top) : int8_scales(splat(top_bits))[0];
  if (wide && scale == 0) return {};
  RowFetcher<Row> fetcher(fetch);
  round_row(x, count, scale, wide ? max_wide_value : 127, codes, fetcher);
  return scale;
}

/// `tops` is scratch, with room for a float per block.
inline std::optional<float> quantize_precise(FloatRow row, Index count, std::int16_t* codes,
                                             float* tops, Fetch fetch) {
  std::optional<float> scale;
  with_floats(row, [&](auto x) { scale = quantize_wide(x, count, codes, tops, fetch); });
  return scale;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
