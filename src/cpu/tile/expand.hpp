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

template <Format To, Reader R>
TILEFOLD_INLINE void expand_integers(const R& read, Index column, F32 unit, Word* out) {
  TILEFOLD_NO_UNROLL
  for (Index row = 0; row < R::rows; ++row) {
    const U32 integers = read(row, column) ^ 0x80808080U;
    put_four<To>(out, [&](Index i) { return to_float(signed_byte(integers, i)) * unit; });
  }
}

/// One vector of columns of one block. A column with Inf or NaN is extreme, and whatever comes out
/// for it here is not used.
template <Format From, Format To, typename Expander>
TILEFOLD_INLINE void expand_block(const Piece& w, Index block, Index column, Word* out) {
  const Panel& panel = *w.panel;
  const Word* words = panel.words(w.blocks.begin + block) + column;
  const Word* const end = words + words_per_block(From) * panel_width;
  const auto scales = [&] {
    return decode_scales(panel.scale_bytes(w.blocks.begin + block) + column);
  };
  if constexpr (From == Format::int8) {
    expand_integers<To>(PlainReader<From>(w, block), column, splat(1.0F), out);
  } else if constexpr (From == Format::mxfp4) {
    const F32 unit = panel.notes->folded ? load<F32>(panel.scales + column) : scales() * 0.5F;
    expand_integers<To>(Mxfp4Reader<Expander>(w, block), column, unit, out);
  } else if constexpr (is_mx(From)) {
    for (const F32 scale = scales(); words != end; words += panel_width) {
      const U32 codes = load<U32>(words);
      put_four<To>(out, [&](Word i) { return decode_finite<From>(codes >> (8 * i)) * scale; });
    }
  } else if constexpr (From == Format::bfloat16) {
    for (; words != end; words += panel_width) {
      const U32 pairs = load<U32>(words);
      put_pair<To>(out, as<F32>(pairs << 16), as<F32>(pairs & 0xffff0000U));
    }
  } else {
    for (; words != end; words += panel_width) {
      const F32 low = load_float16(words);
      const F32 high = load_float16(words + lanes / 2);
      put_pair<To>(out, shuffle<even_lanes>(low, high), shuffle<odd_lanes>(low, high));
    }
  }
}

/// Writes the values that the fold left out in their places.
template <Format To>
TILEFOLD_INLINE void put_corrections(const Piece& w, Word* out) {
  const Index first = w.blocks.begin * mx_block;
  for (const Correction& correction : w.panel->corrections(w.blocks)) {
    const float value = float(correction.value) * w.panel->scales[correction.column];
    const Index k = correction.k - first;
    Word& word = out[k / values_per_word(To) * panel_width + correction.column];
    word |= To == Format::bfloat16 && k % 2 == 0 ? bits_of(value) >> 16 : bits_of(value);
  }
}

template <Format To, typename Expander>
void expand_floats(const Piece& w, Word* out) {
  using enum Format;
  with_format<mxfp8_e4m3, mxfp8_e5m2, mxfp4, int8, bfloat16, float16>(
      w.panel->layout->format, [piece = w, out](auto from) {
        for (Index block = 0; block < piece.blocks.size(); ++block) {
          TILEFOLD_NO_UNROLL
          for (Index column = 0; column < panel_width; column += lanes) {
            expand_block<from(), To, Expander>(
                piece, block, column, out + block * words_per_block(To) * panel_width + column);
          }
        }
      });
  put_corrections<To>(w, out);
}

}  // namespace tilefold::detail::TILEFOLD_ISA
