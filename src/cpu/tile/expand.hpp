// Expands packed weights for the float tiles, to words of `To`: float32, or bfloat16, which holds
// every int8 value and every MX value with an ordinary scale exactly.
#pragma once

#include "cpu/tile/readers.hpp"
#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Writes two values that are neighbours along K, and moves on.
template <Format To>
TILEFOLD_INLINE void put_pair(Word*& out, F32 first, F32 second) {
  if constexpr (To == Format::bfloat16) {
    store(out, as<U32>(first) >> 16 | as<U32>(second));
  } else {
    store(out, first);
    store(out + panel_width, second);
  }
  out += 2 / values_per_word(To) * panel_width;
}

/// Writes `value(0)` to `value(3)`.
template <Format To, typename Value>
TILEFOLD_INLINE void put_four(Word*& out, const Value& value) {
  put_pair<To>(out, value(0), value(1));
  put_pair<To>(out, value(2), value(3));
}

/// One vector of columns of the block that `read` stands at. A column with Inf or NaN is extreme,
/// and whatever comes out for it here is not used.
template <Format From, Format To, Reader R>
TILEFOLD_INLINE void expand_block(R read, const Panel& panel, Index column, Word* out) {
  F32 scale = splat(1.0F);
  if constexpr (is_mx(From)) scale = decode_scales(read.scale_bytes(column));
  if constexpr (From == Format::mxfp4) {
    scale = panel.notes->folded ? load<F32>(panel.scales() + column) : scale * 0.5F;
  }
  TILEFOLD_NO_UNROLL
  for (Index first = 0; first < R::rows; first += 4, read.skip_four_rows()) {
    TILEFOLD_UNROLL
    for (Index row = 0; row < 4; ++row) {
      const U32 words = read(row, column);
      if constexpr (From == Format::int8 || From == Format::mxfp4) {
        put_four<To>(
            out, [&](Index i) { return to_float(signed_byte(words ^ 0x80808080U, i)) * scale; });
      } else if constexpr (is_mx(From)) {
        put_four<To>(out, [&](Word i) { return decode_finite<From>(words >> (8 * i)) * scale; });
      } else if constexpr (From == Format::bfloat16) {
        put_pair<To>(out, as<F32>(words << 16), as<F32>(words & 0xffff0000U));
      } else {
        const F32 low = load_float16(read.address(row, column));
        const F32 high = load_float16(read.address(row, column + lanes / 2));
        put_pair<To>(out, shuffle<even_lanes>(low, high), shuffle<odd_lanes>(low, high));
      }
    }
  }
}

template <Format From, Format To, typename Expander>
void expand_blocks(const Piece& w, Word* out) {
  std::conditional_t<From == Format::mxfp4, Mxfp4Reader<Expander>, PlainReader<From>> read(w);
  for (Index block = 0; block < w.blocks.size();
       ++block, out += words_per_block(To) * panel_width) {
    read.seek(block);
    TILEFOLD_NO_UNROLL
    for (Index column = 0; column < panel_width; column += lanes) {
      expand_block<From, To>(read, *w.panel, column, out + column);
    }
  }
}

/// Writes the values that the fold left out in their places.
template <Format To>
TILEFOLD_INLINE void put_corrections(const Piece& w, Word* out) {
  const Index first = w.blocks.begin * mx_block;
  for (const Correction& correction : w.panel->corrections(w.blocks)) {
    const float value = float(correction.value) * w.panel->scales()[correction.column];
    const Index k = correction.k - first;
    Word& word = out[k / values_per_word(To) * panel_width + correction.column];
    word |= To == Format::bfloat16 && k % 2 == 0 ? bits_of(value) >> 16 : bits_of(value);
  }
}

template <Format To, typename Expander>
void expand_floats(const Piece& w, Word* out) {
  using enum Format;
  with_format<mxfp8_e4m3, mxfp8_e5m2, mxfp4, int8, bfloat16, float16>(
      w.panel->layout->format, [&](auto from) { expand_blocks<from(), To, Expander>(w, out); });
  put_corrections<To>(w, out);
}

}  // namespace tilefold::detail::TILEFOLD_ISA
