// The quantizers of docs/numerics.md, on one row in cache.
#pragma once

#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

inline constexpr Index block_vectors = mx_block / lanes;

/// The bits of the largest magnitude in each of the first `lanes` blocks, or 0 past `blocks`.
TILEFOLD_INLINE I32 block_tops(const float* x, Index blocks) {
  I32 tops[lanes];
  TILEFOLD_UNROLL
  for (Index block = 0; block < lanes; ++block) {
    tops[block] = I32{};
    if (block >= blocks) continue;
    TILEFOLD_UNROLL
    for (Index i = 0; i < mx_block; i += lanes) {
      tops[block] = max(tops[block], magnitude_bits(load<F32>(x + block * mx_block + i)));
    }
  }
  TILEFOLD_UNROLL
  for (Index i = 0; i < lanes - 1; ++i) {  // a tournament, whose winners reuse the slots in a ring
    const I32 a = tops[2 * i % lanes];
    const I32 b = tops[(2 * i + 1) % lanes];
    tops[i] = max(shuffle<even_lanes>(a, b), shuffle<odd_lanes>(a, b));
  }
  return tops[lanes - 2];
}

/// Writes `round(x / scale)`, clamped, and returns the scale. `top` is the largest magnitude.
template <typename Code>
TILEFOLD_INLINE float round_row(const float* x, Index count, float top, float scale, int limit,
                                Code* codes, Fetch fetch) {
  const bool finite = bits_of(top) < infinity_bits;
  if (!finite || scale == 0) {
    std::fill_n(codes, count, 0);
    return finite ? 0 : float_of(nan_bits);
  }
  Fetcher<block_vectors, 1> fetcher(fetch);
  for (Index i = 0; i < count; i += lanes) {
    const I32 rounded = round_to_integer(load<F32>(x + i) / scale);
    store_narrowed<Code>(codes + i, max(min(rounded, splat(limit)), splat(-limit)));
    fetcher.advance();
  }
  return scale;
}

/// `x` may be a group in the middle of a row, so what follows it need not be zero.
inline float quantize_int8(const float* x, Index count, std::int8_t* codes, Fetch fetch) {
  I32 tops[2] = {};
  Index i = 0;
  for (; i + 2 * lanes <= count; i += 2 * lanes) {
    tops[0] = max(tops[0], magnitude_bits(load<F32>(x + i)));
    tops[1] = max(tops[1], magnitude_bits(load<F32>(x + i + lanes)));
  }
  for (; i < count; i += lanes) {
    tops[0] = max(tops[0], magnitude_bits(first_lanes(load<F32>(x + i), count - i)));
  }
  const float top = float_of(largest_lane(max(tops[0], tops[1])));
  return round_row(x, count, top, top / 127, 127, codes, fetch);
}

/// The scale of a `precise` row, relative to its largest magnitude `top`.
TILEFOLD_INLINE float precise_step(const float* x, Index count, const float* tops, float top) {
  const float reciprocal = 1 / top;
  F32 partial_noise[block_vectors] = {};
  float mass = 0;
  for (Index block = 0; block < divide_up(count, mx_block); ++block) {
    const F32 typical_error = splat(tops[block] * (1.0F / 440));  // (top / 127) / sqrt(12)
    TILEFOLD_UNROLL
    for (Index v = 0; v < block_vectors; ++v) {
      const F32 values = load<F32>(x + block * mx_block + v * lanes);
      const F32 error = min(magnitude(values), typical_error) * reciprocal;
      partial_noise[v] += error * error;
    }
    mass += tops[block] * reciprocal;
  }
  float noise = 0;
  for (Index i = 0; i < mx_block; ++i) noise += partial_noise[i / lanes][i % lanes];
  constexpr Index max_block_mass = (max_row_mass - (1 << 17)) / mx_block;  // with room for rounding
  const float step = std::max({std::sqrt(noise * 15 / static_cast<float>(count)),
                               mass / max_block_mass, 1.0F / max_wide_value});
  return std::min(step, 1.0F / 127);
}

/// `tops` is scratch, with room for a float per block.
inline float quantize_precise(const float* x, Index count, std::int16_t* codes, float* tops,
                              Fetch fetch) {
  const Index blocks = divide_up(count, mx_block);
  I32 largest{};
  for (Index first = 0; first < blocks; first += lanes) {
    const I32 bits = block_tops(x + first * mx_block, blocks - first);
    store(tops + first, bits);
    largest = max(largest, bits);
  }
  const float top = float_of(largest_lane(largest));
  if (!std::isfinite(top) || top < 0x1p-100F) {
    return round_row(x, count, top, top / 127, 127, codes, fetch);
  }
  const float scale = top * precise_step(x, count, tops, top);
  return round_row(x, count, top, scale, max_wide_value, codes, fetch);
}

template <Format F>
TILEFOLD_INLINE void encode_block(const float* x, float inverse_scale, std::uint8_t* codes) {
  TILEFOLD_UNROLL
  for (Index i = 0; i < mx_block; i += 2 * lanes) {
    const I32 first = encode<F>(load<F32>(x + i) * inverse_scale);
    const I32 second = encode<F>(load<F32>(x + i + lanes) * inverse_scale);
    if constexpr (F == Format::mxfp4) {
      const I32 pairs = shuffle<even_lanes>(first, second) | shuffle<odd_lanes>(first, second) << 4;
      store_narrowed<std::uint8_t>(codes + i / 2, pairs);
    } else {
      store_narrowed<std::uint8_t>(codes + i, first);
      store_narrowed<std::uint8_t>(codes + i + lanes, second);
    }
  }
}

/// See `choose_scale`.
template <Format F>
TILEFOLD_INLINE void quantize_blocks(ScaleRule rule, const float* x, Index blocks,
                                     std::uint8_t* codes, std::uint8_t* scales, Fetch fetch) {
  constexpr Minifloat type = element_type(F);
  constexpr Index block_bytes = elements_per_row(F, mx_block);
  const std::uint32_t rounding = scale_rounding(type, rule);
  for (Index first = 0; first < blocks; first += lanes) {
    const I32 tops = block_tops(x + first * mx_block, blocks - first);
    const I32 bytes = max(as<I32>((as<U32>(tops) + rounding) >> 23) - type.max_exponent(), I32{});
    store_narrowed<std::uint8_t>(scales + first,
                                 tops >= std::int32_t{infinity_bits} ? splat(nan_scale) : bytes);
  }
  Fetcher<1, 2> fetcher(fetch);
  for (Index block = 0; block < blocks; ++block, x += mx_block, codes += block_bytes) {
    fetcher.advance();
    if (scales[block] == nan_scale) {
      std::fill_n(codes, block_bytes, 0);
    } else {
      encode_block<F>(x, float_of(Word(2 * scale_bias - scales[block]) << 23), codes);
    }
  }
}

inline void quantize_mx(Format format, ScaleRule rule, const float* x, Index blocks,
                        std::uint8_t* codes, std::uint8_t* scales, Fetch fetch) {
  with_mx_format(format,
                 [=](auto f) { quantize_blocks<f()>(rule, x, blocks, codes, scales, fetch); });
}

}  // namespace tilefold::detail::TILEFOLD_ISA
