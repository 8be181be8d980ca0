// Expands packed weights for the float tiles, to words of `To`: float32, or bfloat16, which holds
// every int8 value and every MX value with an ordinary scale exactly.
#pragma once

#include "cpu/tile/readers.hpp"
#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Reads FP8 as float32, with any MX scale. Either element type is the upper byte of a
/// float16, once E4M3 has a fifth exponent bit. Inf and NaN make a column extreme, so whatever
/// comes out for those is not used.
template <Format From>
class Fp8Reader : PlainReader<From> {
 public:
  static constexpr Index rows = mx_block;

  TILEFOLD_INLINE explicit Fp8Reader(const Piece& w) : PlainReader<From>(w) {}

  TILEFOLD_INLINE void seek(Index block) {
    PlainReader<From>::seek(block);
    first_ = this->words_;
    stored_row_ = 0;
  }

  TILEFOLD_INLINE void skip_four_rows() {
    this->words_ = first_ + this->layout_.row_offset(++stored_row_);
  }

  TILEFOLD_INLINE U32 operator()(Index k, Index column) const {
    constexpr bool is_e5m2 = From == Format::mxfp8_e5m2;
    auto bits = load<HalfU16>(this->address(k / 4, 0) + (k & 2) * panel_width + 2 * column);
    if (k % 2 == 0) bits <<= 8;
    if (!is_e5m2) bits = as<HalfU16>(as<HalfI16>(bits) >> 1) & 0xbf80;
    if (is_e5m2 && k % 2 == 1) bits &= 0xff00;
    const F32 element = load_float16(&bits);
    if constexpr (!is_mx(From)) return as<U32>(element);
    // A scale that is not ordinary belongs to zeros or to an extreme column.
    const I32 bytes = load_widened<std::uint8_t>(this->scale_bytes(column)) + (is_e5m2 ? 0 : 8);
    return as<U32>(element * as<F32>(min(bytes, splat(nan_scale - 1)) << 23));
  }

 private:
  const std::byte* first_ = nullptr;
  Index stored_row_ = 0;
};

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
  if constexpr (From == Format::mxfp4) {
    scale = panel.notes->folded ? load<F32>(panel.scales() + column)
                                : decode_scales(read.scale_bytes(column)) * 0.5F;
  }
  TILEFOLD_NO_UNROLL
  for (Index first = 0; first < R::rows; first += 4, read.skip_four_rows()) {
    TILEFOLD_UNROLL
    for (Index row = 0; row < 4; ++row) {
      const U32 words = read(row, column);
      if constexpr (From == Format::int8 || From == Format::mxfp4) {
        put_four<To>(
            out, [&](Index i) { return to_float(signed_byte(words ^ 0x80808080U, i)) * scale; });
      } else if constexpr (is_fp8(From)) {
        store(out, words);
        out += panel_width;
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

template <Format From, Format To, typename Expander, template <Format> typename Fp8>
void expand_blocks(const Piece& w, Word* out) {
  using Others = std::conditional_t<is_fp8(From), Fp8<From>, PlainReader<From>>;
  std::conditional_t<From == Format::mxfp4, Mxfp4Reader<Expander>, Others> read(w);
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

template <Format To, typename Expander, template <Format> typename Fp8>
void expand_floats(const Piece& w, Word* out) {
  using enum Format;
  with_format<fp8_e4m3, mxfp8_e4m3, mxfp8_e5m2, mxfp4, int8, bfloat16, float16>(
      w.panel->layout->format,
      [&](auto from) { expand_blocks<from(), To, Expander, Fp8>(w, out); });
  put_corrections<To>(w, out);
}

}  // namespace tilefold::detail::TILEFOLD_ISA
