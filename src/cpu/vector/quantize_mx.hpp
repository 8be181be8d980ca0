// The MX quantizers of docs/numerics.md, on one row. The elements have so few bits that they are
// encoded from bfloat16, in lanes of 16 bits.
#pragma once

#include "cpu/vector/magnitudes.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

inline constexpr int bfloat16_mantissa = 7;

/// 2 x `lanes` values as bfloat16. The last bit is set if any was dropped, so that rounding these
/// to five bits or fewer gives the same as rounding the originals.
template <Format F>
TILEFOLD_INLINE U16 rounded_to_odd(Floats<F> x) {
  if constexpr (F == Format::bfloat16) return load<U16>(x.data);
  const auto high_bits = [&](Index i) {
    const U32 bits = as<U32>(x.values(i));
    return (bits | ((bits & 0xffff) + 0xffff)) >> 16;
  };
  return join_halves(high_bits(0), high_bits(lanes));
}

/// A block's scale byte less this is its vanishing field: the exponent field of the values just
/// below half of the smallest element. Under a lower scale, the subnormals of float32 matter.
template <Format F>
inline constexpr int lowest_scale = element_type(F).mantissa_bits + 2 -
                                    element_type(F).min_exponent;

/// The codes of values in one block. Above the vanishing field, the bits of a magnitude count each
/// binade as 128. Doubling that slope at each subnormal binade makes them count each code as 256.
template <Format F>
TILEFOLD_INLINE U16 encode(U16 x, U16 vanishing_bits) {
  constexpr Minifloat type = element_type(F);
  constexpr int doublings = type.mantissa_bits + 1;
  constexpr auto largest =
      std::int16_t((type.largest_code << (8 - doublings)) + (doublings << bfloat16_mantissa));
  U16 steps = as<U16>(min(as<I16>(subtract_or_zero(x & 0x7fff, vanishing_bits)), largest + I16{}));
  TILEFOLD_UNROLL
  for (int i = 0; i < doublings; ++i)
    steps += subtract_or_zero(steps, std::uint16_t(256 << i) + U16{});
  const U16 rounded = steps + 127 + (steps >> 8 & 1);
  return (rounded | (x & 0x8000) >> (8 - type.width)) >> 8;
}

/// For the rare block that `encode` cannot take, because it is not finite or nearly vanishes.
template <Format F, typename Row>
[[gnu::noinline]] void encode_one_by_one(Row x, std::uint8_t byte, std::uint8_t* codes) {
  constexpr Minifloat type = element_type(F);
  std::memset(codes, 0, elements_per_row(F, mx_block));
  for (Index i = 0; i < mx_block && byte != nan_scale; ++i) {
    const float value = x.values(i / lanes * lanes)[i % lanes] * power_of_two(scale_bias - byte);
    codes[i * type.width / 8] |= type.encode(value) << (i * type.width % 8);
  }
}

template <Format F, typename Row>
TILEFOLD_INLINE void encode_block(Row x, std::uint16_t byte, std::uint8_t* codes) {
  const U16 field = subtract_or_zero(byte + U16{}, lowest_scale<F> + U16{});
  TILEFOLD_UNROLL
  for (Index i = 0; i < mx_block; i += 2 * lanes) {
    const U16 encoded = encode<F>(rounded_to_odd(x.from(i)), field << bfloat16_mantissa);
    if constexpr (F == Format::mxfp4) {
      const I32 pairs = as<I32>(encoded);
      store_narrowed<std::uint8_t>(codes + i / 2, pairs | pairs >> 12);
    } else {
      store_low_bytes(codes + i, encoded);
    }
  }
}

/// Follows `choose_scale`. Returns whether any block must be encoded one by one.
template <Format F, typename Row>
TILEFOLD_INLINE bool choose_scales(ScaleRule rule, Row x, Index blocks, std::uint8_t* scales) {
  constexpr Minifloat type = element_type(F);
  const std::uint32_t rounding = scale_rounding(type, rule);
  I32 rare{};
  for (Index first = 0; first < blocks; first += lanes) {
    const I32 tops = block_tops(x.from(first * mx_block), blocks - first);
    const I32 not_finite = tops >= std::int32_t{infinity_bits};
    const I32 bytes = max(as<I32>((as<U32>(tops) + rounding) >> 23) - type.max_exponent(), I32{});
    store_narrowed<std::uint8_t>(scales + first, bytes | not_finite);
    rare |= not_finite | ((bytes < lowest_scale<F>)&(tops > 0));
  }
  return nonzero_lanes(as<U32>(rare)) != 0;
}

template <Format F, typename Row>
TILEFOLD_INTERLEAVED void quantize_blocks(ScaleRule rule, Row x, Index blocks, std::uint8_t* codes,
                                          std::uint8_t* scales, Fetch fetch) {
  constexpr Index block_bytes = elements_per_row(F, mx_block);
  const bool has_rare_blocks = choose_scales<F>(rule, x, blocks, scales);
  RowFetcher<Row> fetcher(fetch);
  for (Index block = 0; block < blocks; ++block) {
    fetcher.advance();
    encode_block<F>(x.from(block * mx_block), scales[block], codes + block * block_bytes);
  }
  for (Index block = 0; has_rare_blocks && block < blocks; ++block) {
    if (scales[block] >= lowest_scale<F> && scales[block] != nan_scale) continue;
    encode_one_by_one<F>(x.from(block * mx_block), scales[block], codes + block * block_bytes);
  }
}

inline void quantize_mx(Format format, ScaleRule rule, FloatRow row, Index blocks,
                        std::uint8_t* codes, std::uint8_t* scales, Fetch fetch) {
  with_mx_format(format, [=](auto f) {
    with_floats(row, [=](auto x) {
      quantize_blocks<decltype(f)::value>(rule, x, blocks, codes, scales, fetch);
    });
  });
}

}  // namespace tilefold::detail::TILEFOLD_ISA
