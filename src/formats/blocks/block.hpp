// What describes a format whose blocks hold their own scales.
//
// Every such weight is `scale * (code - offset) + minimum`, where 32 or 16 neighbours, a *step*,
// share the scale and the minimum. A format's file specializes `Blocks` with two members: a
// BlockLayout, and `read(block, index)`, which returns run `index` of 32 values in a block. The
// packer, `dequantize` and the tiles of every instruction set are all made from those two.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "formats/access.hpp"

namespace tilefold::detail {

template <Format F>
struct Blocks;

/// The most runs of 32 values in a block. The kernels move along K by so many, a *span*.
inline constexpr Index span_blocks = 8;

/// For each code, its value plus 128.
using CodeTable = std::array<std::uint8_t, 16>;

struct BlockLayout {
  /// Of a code as it is stored: 4, 5, 6 or 8.
  int bits;
  int offset = 0;
  Index step = mx_block;
  bool has_minimums = false;
  /// Whether a step's factors are those of its span, times small integers of its own.
  bool has_sub_scales = false;
  /// If not null, codes are looked up here first, and `offset` is 128.
  const CodeTable* table = nullptr;

  // Packed, the low nibbles of the codes, or whole bytes, go to the strands. All else goes to a
  // panel's side data. There a span has the float16 factors of its 32 columns, if it has any, and
  // then a record for each run: word rows with the codes' high bits, the scales, and the minimums.

  constexpr Index strand_words() const { return bits == 8 ? 8 : 4; }
  constexpr Index high_words() const { return bits == 8 ? 0 : bits - 4; }
  constexpr Index steps() const { return mx_block / step; }
  constexpr Index factors() const { return has_minimums ? 2 : 1; }

  /// These count bytes for each column.
  constexpr Index factor_bytes() const { return has_sub_scales ? 1 : 2; }
  constexpr Index header_bytes() const { return has_sub_scales ? 2 * factors() : 0; }
  constexpr Index record_bytes() const {
    return 4 * high_words() + steps() * factors() * factor_bytes();
  }
  constexpr Index header_offset(Index block) const {
    return (block >> 3) * (header_bytes() + span_blocks * record_bytes());
  }
  constexpr Index record_offset(Index block) const {
    return ((block >> 3) + 1) * header_bytes() + block * record_bytes();
  }
  /// Within a record. Factor 0 is the scale, and 1 the minimum.
  constexpr Index factor_offset(Index step_in_block, Index factor) const {
    return 4 * high_words() + (step_in_block * factors() + factor) * factor_bytes();
  }
};

/// Unsigned codes of 32 values, a byte each and four to a word.
using Codes = std::array<std::uint32_t, 8>;

struct CodeRun {
  Codes codes;
  /// The bits of the float16 scale and minimum.
  std::array<std::uint16_t, 2> factors;
  /// For each step, what multiplies those, if the layout has sub-scales.
  std::array<std::array<std::int8_t, 2>, 2> sub_scales = {};
};

/// A byte with the value 1 in every place of a word.
inline constexpr std::uint32_t each_byte = 0x01010101U;

/// From 16 bytes, of which byte j holds the values j and j + 16.
inline Codes codes_of_nibbles(const std::byte* bytes) {
  Codes codes;
  for (Index i = 0; i < 4; ++i) {
    const auto word = read<std::uint32_t>(bytes + 4 * i);
    codes[i] = word & 15 * each_byte;
    codes[i + 4] = word >> 4 & 15 * each_byte;
  }
  return codes;
}

/// Adds `width` bits from bit `from` on of each of 32 bytes to its code, from bit `to` on.
inline void add_fields(Codes& codes, const std::byte* bytes, Index from, Index width, Index to) {
  const std::uint32_t mask = ((1U << width) - 1) * each_byte;
  for (Index i = 0; i < std::ssize(codes); ++i) {
    codes[i] |= (read<std::uint32_t>(bytes + 4 * i) >> from & mask) << to;
  }
}

}  // namespace tilefold::detail
