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

  // Packed, a run's codes fill `bits` words for each column. Whole fours of those go to the
  // strands, and all else to the panel's side data. There a span has its float16 factors, if it has
  // any, and then a record for each run: the other word rows, the scales, and the minimums.

  constexpr Index strand_words() const { return bits - side_words(); }
  constexpr Index side_words() const { return bits % 4; }
  constexpr Index steps() const { return mx_block / step; }
  constexpr Index factors() const { return has_minimums ? 2 : 1; }

  /// These count bytes for each column.
  constexpr Index factor_bytes() const { return has_sub_scales ? 1 : 2; }
  constexpr Index header_bytes() const { return has_sub_scales ? 2 * factors() : 0; }
  constexpr Index record_bytes() const {
    return 4 * side_words() + steps() * factors() * factor_bytes();
  }
  constexpr Index header_offset(Index block) const {
    return (block >> 3) * (header_bytes() + span_blocks * record_bytes());
  }
  constexpr Index record_offset(Index block) const {
    return ((block >> 3) + 1) * header_bytes() + block * record_bytes();
  }
  /// Within a record. Factor 0 is the scale, and 1 the minimum.
  constexpr Index factor_offset(Index step_in_block, Index factor) const {
    return 4 * side_words() + (step_in_block * factors() + factor) * factor_bytes();
  }
};

/// Unsigned codes of 32 values, a byte each and four to a word.
using Codes = std::array<std::uint32_t, 8>;

/// Where a word of four codes comes from: it is the exclusive or of some stored words, each shifted
/// right, with all but the codes' bits masked off. A stored word holds one word of codes in its low
/// bits, and its spare bits serve the others. Packing sets the `spare` bits of each term so that
/// the result comes out right, whatever else the shifts bring along. That saves a mask for each
/// term.
struct CodeTerms {
  struct Term {
    int word;
    int shift;
    int spare;
  };
  int count;
  std::array<Term, 3> terms;
};

/// For each of a run's eight words of codes.
constexpr std::array<CodeTerms, 8> code_terms(int bits) {
  const auto whole = [bits](int word, int shift = 0) {
    return CodeTerms{1, {{{word, shift, (1 << bits) - 1}}}};
  };
  const auto two = [](int word) { return CodeTerms{2, {{{word, 5, 0x07}, {word + 1, 2, 0x18}}}}; };
  const auto three = [](int word) {
    return CodeTerms{3, {{{word, 6, 0x03}, {word + 1, 4, 0x0c}, {word + 2, 2, 0x30}}}};
  };
  if (bits == 5) {
    const CodeTerms last = {3, {{{4, 5, 0x07}, {1, 4, 0x08}, {3, 3, 0x10}}}};
    return {whole(0), whole(1), two(0), whole(2), whole(3), two(2), whole(4), last};
  }
  if (bits == 6) {
    return {whole(0), whole(1), whole(2), three(0), whole(3), whole(4), whole(5), three(3)};
  }
  std::array<CodeTerms, 8> all{};
  for (int row = 0; row < 8; ++row) all[row] = whole(row * bits / 8, row * bits % 8);
  return all;
}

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
