// The IQ1, IQ2 and IQ3 formats. Four or eight weights share an index into a code book of levels
// (see formats/grids.hpp), and each weight has a sign, or in IQ1 each eight have a shift.
//
// All of them bring a block of 32 values to the same form: four vectors of *quads*. A quad is 16
// bits with a nibble for each of four weights, and each lane has two. Bit 3 of a nibble then gets
// the sign, and one table gives the code for the whole nibble.
#pragma once

#include "cpu/tile/blocks/lanes.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

using NibbleTable = std::array<std::uint8_t, 16>;

/// Bit 3 of the index negates a level. Fewer than eight levels repeat, so bit 2 may be anything.
template <std::size_t Count>
constexpr NibbleTable signed_levels(const int (&levels)[Count], int offset) {
  NibbleTable table{};
  for (std::size_t i = 0; i < 16; ++i) table[i] = offset + (i < 8 ? 1 : -1) * levels[i % Count];
  return table;
}

struct GridBlocks {
  /// Decoding takes so long that several rows gain little by sharing it in registers.
  static constexpr bool is_costly = true;

  /// Vector q holds the quads 0 and 2, 1 and 3, 4 and 6, or 5 and 7, and makes two words.
  static constexpr Index position(Index /*block*/, Index word, Index byte) {
    const Index quad = word / 4 * 4 + word / 2 % 2 + byte / 2 * 2;
    return 4 * quad + 3 - (byte % 2 * 2 + word % 2);
  }

 protected:
  /// Exchanges the middle bytes, which takes the order of a block's bytes to that of the quads.
  TILEFOLD_INLINE static U32 by_quads(U32 bytes) { return shuffle_bytes<0, 2, 1, 3>(bytes); }

  /// From four entries of eight weights, whose indices have their low and high bytes `by_quads`.
  template <Index Size>
  TILEFOLD_INLINE static Words<4> long_entries(const CodeBook<Size>& grid, U32 low, U32 high) {
    const auto [even, odd] = look_up_entries(grid, low, high);
    return {{even, even >> 2, odd, odd >> 2}};
  }

  /// Word `i` of a block's codes. `signs` has a bit for each weight, with its bytes `by_quads`.
  TILEFOLD_INLINE static U32 signed_codes(const NibbleTable& levels, const Words<4>& quads,
                                          U32 signs, Index i) {
    // The product moves bits 0 to 3 of a nibble to bits 15, 11, 7 and 3.
    const U16 spread = as<U16>(signs >> Word(i / 2 * 4) & 0x000f000f) * load<U16>(spreaders.data());
    return codes_of(levels, quads, as<U32>(spread), i);
  }

  /// The same if each nibble of `signs` has its sign in bit 3 already.
  TILEFOLD_INLINE static U32 codes_of(const NibbleTable& levels, const Words<4>& quads, U32 signs,
                                      Index i) {
    return look_up_nibbles(levels.data(),
                           select(0x88888888U, signs, quads[i / 2]) >> Word(i % 2 * 4));
  }

  /// Gives each byte of seven signs the eighth, which makes the number of negative weights even.
  TILEFOLD_INLINE static U32 with_parity(U32 sevens) {
    static constexpr NibbleTable parities = {0,   128, 128, 0,   128, 0,   0,   128,
                                             128, 0,   0,   128, 0,   128, 128, 0};
    return sevens | look_up_nibbles(parities.data(), sevens ^ sevens >> 4);
  }

  /// The signs in a word of four fields of seven bits.
  TILEFOLD_INLINE static U32 signs_of_fields(U32 x) {
    const U32 pairs = select(0xffff, x, x << 2);
    return by_quads(with_parity(select(0x00ff00ff, pairs, pairs << 1) & 127 * each_byte));
  }

  /// The scale `d * (2 * s + 1)`, where s is `width` bits from bit `from` on.
  TILEFOLD_INLINE static F32 odd_multiple(F32 d, U32 x, Index from, Index width = 4) {
    const U32 doubled = from == 0 ? x << 1 : x >> Word(from - 1);
    return times(d, (doubled & ((2U << width) - 1)) | 1);
  }

  /// The float16 at the start of a block.
  TILEFOLD_INLINE static F32 first_factor(const SpanOfRows& rows) {
    return float16_in(rows.words<4>(0)[0], 0);
  }
};

inline constexpr NibbleTable iq2_levels = signed_levels({8, 25, 43, 0}, 43);

///   d
///   for each step, four indices and a word: four fields of seven signs, and a 4-bit scale
template <>
struct Blocks<Format::iq2_xxs> : GridBlocks {
  static constexpr Coding coding = {.largest = 86, .offset = 43};

  template <typename Take>
  TILEFOLD_INLINE static void read(const SpanOfRows& rows, Take& take) {
    const F32 d = first_factor(rows) * 0.125F;
    TILEFOLD_NO_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto q = rows.words<8>(2 + 32 * half);
      TILEFOLD_UNROLL
      for (Index j = 0; j < 4; ++j) {
        const auto quads = long_entries(iq2_xxs_grid, by_quads(q[2 * j]), U32{});
        const U32 signs = signs_of_fields(q[2 * j + 1]);
        take(
            4 * half + j,
            [&](Index i) TILEFOLD_LAMBDA { return signed_codes(iq2_levels, quads, signs, i); },
            odd_multiple(d, q[2 * j + 1], 28));
      }
    }
  }
};

/// IQ2_XS and IQ2_S have steps of 16, and a byte of two 4-bit scales for each block of 32.
struct ShortIq2Blocks : GridBlocks {
  static constexpr Coding coding = {.largest = 86, .offset = 43, .step = 16};

 protected:
  template <typename Take>
  TILEFOLD_INLINE static void take_block(Take& take, Index block, const Words<4>& quads, U32 signs,
                                         F32 d, U32 scales, Index byte) {
    TILEFOLD_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto codes = [&](Index i) TILEFOLD_LAMBDA {
        return signed_codes(iq2_levels, quads, signs, 4 * half + i);
      };
      take(2 * block + half, codes, odd_multiple(d, scales, 8 * byte + 4 * half));
    }
  }
};

///   d
///   32 halfwords   a 9-bit index and seven signs
///   8 bytes        scales
template <>
struct Blocks<Format::iq2_xs> : ShortIq2Blocks {
  template <typename Take>
  TILEFOLD_INLINE static void read(const SpanOfRows& rows, Take& take) {
    const F32 d = first_factor(rows) * 0.125F;
    const auto end = rows.words<4>(58);
    TILEFOLD_NO_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto q = rows.words<8>(2 + 32 * half);
      const U32 scales = half == 0 ? end[2] : end[3];
      TILEFOLD_UNROLL
      for (Index j = 0; j < 4; ++j) {
        const U32 low = select(0x00ff00ff, q[2 * j], q[2 * j + 1] << 8);
        const U32 high = select(0x00ff00ff, q[2 * j] >> 8, q[2 * j + 1]);
        take_block(take, 4 * half + j, long_entries(iq2_xs_grid, low, high & each_byte),
                   with_parity(byte_fields(high, 1, 7)), d, scales, j);
      }
    }
  }
};

///   d
///   32 bytes   the low bytes of the indices
///   32 bytes   signs
///   8 bytes    the top two bits of the indices, in order
///   8 bytes    scales
template <>
struct Blocks<Format::iq2_s> : ShortIq2Blocks {
  template <typename Take>
  TILEFOLD_INLINE static void read(const SpanOfRows& rows, Take& take) {
    const F32 d = first_factor(rows) * 0.125F;
    const auto end = rows.words<4>(66);
    TILEFOLD_NO_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto low = rows.words<4>(2 + 16 * half);
      const auto signs = rows.words<4>(34 + 16 * half);
      const U32 tops = half == 0 ? end[0] : end[1];
      const U32 scales = half == 0 ? end[2] : end[3];
      TILEFOLD_UNROLL
      for (Index j = 0; j < 4; ++j) {
        const U32 byte = lane_field(tops, 8 * j, 8);
        const U32 pairs = byte | byte << 4;
        const U32 high = (pairs | pairs << 14) & 3 * each_byte;
        take_block(take, 4 * half + j, long_entries(iq2_s_grid, by_quads(low[j]), high),
                   by_quads(signs[j]), d, scales, j);
      }
    }
  }
};

struct Iq3Blocks : GridBlocks {
 protected:
  /// From eight entries of four weights, whose indices are in order.
  template <Index Size>
  TILEFOLD_INLINE static Words<4> short_entries(const CodeBook<Size>& grid, const Words<2>& low,
                                                const Words<2>& high) {
    const auto first = look_up_entries(grid, low[0], high[0]);
    const auto second = look_up_entries(grid, low[1], high[1]);
    return {{first.even, first.odd, second.even, second.odd}};
  }
};

///   d
///   64 bytes   indices
///   8 words    for each step, four fields of seven signs and a 4-bit scale
template <>
struct Blocks<Format::iq3_xxs> : Iq3Blocks {
  static constexpr Coding coding = {.largest = 124, .offset = 62};
  static constexpr NibbleTable levels = signed_levels({4, 12, 20, 28, 36, 44, 52, 62}, 62);

  template <typename Take>
  TILEFOLD_INLINE static void read(const SpanOfRows& rows, Take& take) {
    const F32 d = first_factor(rows) * 0.25F;
    TILEFOLD_NO_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto q = rows.words<8>(2 + 32 * half);
      const auto rest = rows.words<4>(66 + 16 * half);
      TILEFOLD_UNROLL
      for (Index j = 0; j < 4; ++j) {
        const auto quads = short_entries(iq3_xxs_grid, {{q[2 * j], q[2 * j + 1]}}, {});
        const U32 signs = signs_of_fields(rest[j]);
        take(
            4 * half + j,
            [&](Index i) TILEFOLD_LAMBDA { return signed_codes(levels, quads, signs, i); },
            odd_multiple(d, rest[j], 28));
      }
    }
  }
};

///   d
///   64 bytes   the low bytes of the indices
///   8 bytes    their ninth bits
///   32 bytes   signs
///   4 bytes    4-bit scales
template <>
struct Blocks<Format::iq3_s> : Iq3Blocks {
  static constexpr Coding coding = {.largest = 30, .offset = 15};
  static constexpr NibbleTable levels = signed_levels({1, 3, 5, 7, 9, 11, 13, 15}, 15);

  template <typename Take>
  TILEFOLD_INLINE static void read(const SpanOfRows& rows, Take& take) {
    const F32 d = first_factor(rows);
    const auto middle = rows.words<8>(66);
    const auto end = rows.words<4>(94);
    TILEFOLD_NO_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto q = rows.words<8>(2 + 32 * half);
      const U32 ninths = half == 0 ? middle[0] : middle[1];
      const U32 scales = half == 0 ? end[3] : end[3] >> 16;
      repeat<4>([&](auto j) TILEFOLD_LAMBDA {
        const U32 bits = shuffle_bytes<j(), j(), j(), j()>(ninths);
        const auto quads = short_entries(
            iq3_s_grid, {{q[2 * j()], q[2 * j() + 1]}},
            {{add_where(U32{}, 1, bits, 0x08040201), add_where(U32{}, 1, bits, 0x80402010)}});
        const U32 later = j() < 2 ? middle[6 + j() % 2] : end[1 + j() % 2];
        const U32 signs = by_quads(half == 0 ? middle[2 + j()] : later);
        take(
            4 * half + j(),
            [&](Index i) TILEFOLD_LAMBDA { return signed_codes(levels, quads, signs, i); },
            odd_multiple(d, scales, 4 * j()));
      });
    }
  }
};

/// A weight of IQ1 is -1, 0 or 1, shifted by an eighth. Its code counts eighths, plus 9.
inline constexpr NibbleTable iq1_levels = {2, 10, 18, 0, 2, 10, 18, 0, 0, 8, 16, 0, 0, 8, 16, 0};

///   d
///   32 bytes       the low bytes of the indices
///   8 halfwords    for each step, the top three bits of four indices, a 3-bit scale, and the shift
template <>
struct Blocks<Format::iq1_s> : GridBlocks {
  static constexpr Coding coding = {.largest = 18, .offset = 9};

  template <typename Take>
  TILEFOLD_INLINE static void read(const SpanOfRows& rows, Take& take) {
    const F32 d = first_factor(rows) * 0.125F;
    const auto low = rows.words<8>(2);
    const auto halves = rows.words<4>(34);
    TILEFOLD_NO_UNROLL
    for (Index step = 0; step < span_blocks; ++step) {
      const U32 rest = halves[step / 2] >> Word(step % 2 * 16);
      const U32 pairs = select(0xff, rest, rest << 2) & 0x3f3f;
      const U32 high = (pairs | pairs << 13) & 7 * each_byte;
      const auto quads = long_entries(iq1_grid, by_quads(low[step]), high);
      const U32 shift = as<U32>(as<I32>(rest << 16) >> 31);
      take(
          step, [&](Index i) TILEFOLD_LAMBDA { return codes_of(iq1_levels, quads, shift, i); },
          odd_multiple(d, rest, 12, 3));
    }
  }
};

///   32 bytes      the low bytes of the indices
///   16 bytes      a nibble for each index: its top three bits, and the shift
///   4 halfwords   four 3-bit scales each, and in their top nibbles the bits of d
template <>
struct Blocks<Format::iq1_m> : GridBlocks {
  static constexpr Coding coding = {.largest = 18, .offset = 9, .step = 16};

  template <typename Take>
  TILEFOLD_INLINE static void read(const SpanOfRows& rows, Take& take) {
    const auto end = rows.words<4>(40);
    const U32 tops = (end[2] >> 12 & 0x000f000f) | (end[3] >> 4 & 0x0f000f00);
    const F32 d = float16_in(tops | tops >> 12, 0) * 0.125F;
    const auto low = rows.words<8>(0);
    const auto nibbles = rows.words<4>(32);
    TILEFOLD_NO_UNROLL
    for (Index block = 0; block < span_blocks; ++block) {
      const U32 two = nibbles[block / 2] >> Word(block % 2 * 16);
      const U32 rest = select(0xffff, two, two << 12);
      const auto quads = long_entries(iq1_grid, by_quads(low[block]), rest & 7 * each_byte);
      const U32 scales = end[2 + block / 4] >> Word(block / 2 % 2 * 16 + block % 2 * 6);
      TILEFOLD_UNROLL
      for (Index half = 0; half < 2; ++half) {
        const U32 shifts = as<U32>(as<I16>(rest << Word(12 - 8 * half)) >> 15);
        const auto codes = [&](Index i) TILEFOLD_LAMBDA {
          return codes_of(iq1_levels, quads, shifts, 4 * half + i);
        };
        take(2 * block + half, codes, odd_multiple(d, scales, 3 * half, 3));
      }
    }
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
