// The IQ1, IQ2 and IQ3 formats. Four or eight weights share an index into a code book of levels
// (see formats/grids.hpp), and each weight has a sign, or in IQ1 each eight have a shift.
//
// A format only parses a span into GridFields. The look-ups follow afterwards, because they would
// stall on indices that have just been stored. Each gives two 16-bit entries in each lane. Their
// levels are joined with the signs so that each weight has a nibble, and a table then gives the
// code for the whole nibble.
#pragma once

#include "cpu/tile/blocks/lanes.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

using NibbleTable = std::array<std::uint8_t, 16>;

/// What a block of 32 weights says.
struct GridFields {
  /// For entries of eight weights, only the first, with the first two entries in its even places.
  Indices indices[2];
  /// A bit for each weight, in order.
  U32 signs;
  /// One for each step.
  F32 scales[2];
};

using GridSpan = GridFields[span_blocks];

/// Exchanges the middle bytes, so that the even bytes are the first two.
TILEFOLD_INLINE U32 by_halves(U32 bytes) { return shuffle_bytes<0, 2, 1, 3>(bytes); }

/// Gives each byte of seven signs the eighth, which makes the number of negative weights even.
TILEFOLD_INLINE U32 with_parity(U32 sevens) {
  static constexpr NibbleTable parities = {0,   128, 128, 0,   128, 0,   0,   128,
                                           128, 0,   0,   128, 0,   128, 128, 0};
  return sevens | look_up_nibbles(parities.data(), sevens ^ sevens >> 4);
}

/// The signs in a word of four fields of seven bits.
TILEFOLD_INLINE U32 signs_of_fields(U32 x) {
  const U32 pairs = select(0xffff, x, x << 2);
  return with_parity(select(0x00ff00ff, pairs, pairs << 1) & 127 * each_byte);
}

/// The scale `d * (2 * s + 1)`, where s is `width` bits from bit `from` on.
TILEFOLD_INLINE F32 odd_multiple(F32 d, U32 x, Index from, Index width = 4) {
  const U32 doubled = from == 0 ? x << 1 : x >> Word(from - 1);
  return times(d, (doubled & ((2U << width) - 1)) | 1);
}

/// The float16 at the start of a block.
TILEFOLD_INLINE F32 first_factor(SpanOfRows& rows) { return float16_in(rows.words<4>(0)[0], 0); }

/// IQ1 and IQ2, whose entries have eight weights. An entry and its byte of signs make two pairs of
/// bytes, and no bit has to move:
///
///   entry     5577 1133 4466 0022
///   signs     7.5. 3.1. .6.4 .2.0     their byte twice, with every other bit cleared
///   first     555. 111. 44.4 00.0     the level in the high bits of each nibble
///   second    7.77 3.33 .666 .222     the level in the low bits
///
/// `Code(level, is_negative)` is the code of a weight.
template <const auto& Grid, auto Code>
class LongEntries {
 public:
  static constexpr Index position(Index /*block*/, Index word, Index byte) {
    return (word / 4 * 2 + byte / 2) * 8 + word % 2 * 4 + word % 4 / 2 * 2 + byte % 2;
  }

  TILEFOLD_INLINE explicit LongEntries(const GridFields& block)
      : entries_(block.indices[0].look_up(Grid)), signs_(block.signs) {}

  TILEFOLD_INLINE U32 codes(Index word) const {
    const U32 entries = word < 4 ? entries_.even : entries_.odd;
    const U32 twice =
        word < 4 ? shuffle_bytes<0, 0, 1, 1>(signs_) : shuffle_bytes<2, 2, 3, 3>(signs_);
    const U32 spaced = twice & 0xaa55aa55U;
    const U32 exchanged = (entries ^ spaced) & 0x33333333U;
    const U32 nibbles = (word % 4 < 2 ? entries : spaced) ^ exchanged;
    return look_up_nibbles(tables[word % 4 / 2].data(), nibbles >> Word(word % 2 * 4));
  }

 private:
  static constexpr auto tables = [] {
    std::array<NibbleTable, 2> both{};
    for (int i = 0; i < 16; ++i) {
      both[0][i] = Code(i / 4, i % 4 != 0);
      both[1][i] = Code(i % 4, i / 4 != 0);
    }
    return both;
  }();

  Entries entries_;
  U32 signs_;
};

/// IQ3, whose entries have four weights, each in a nibble that has room for its sign.
template <const auto& Grid, auto Code>
class ShortEntries {
 public:
  /// The entries 0 and 2 make two words, and so do 1 and 3, 4 and 6, and 5 and 7.
  static constexpr Index position(Index /*block*/, Index word, Index byte) {
    const Index entry = word / 4 * 4 + word / 2 % 2 + byte / 2 * 2;
    return 4 * entry + 3 - (byte % 2 * 2 + word % 2);
  }

  TILEFOLD_INLINE explicit ShortEntries(const GridFields& block)
      : entries_{block.indices[0].look_up(Grid), block.indices[1].look_up(Grid)},
        signs_(by_halves(block.signs)) {}

  TILEFOLD_INLINE U32 codes(Index word) const {
    const U32 entries = word % 4 < 2 ? entries_[word / 4].even : entries_[word / 4].odd;
    const U32 fours = signs_ >> Word(word / 2 * 4) & 0x000f000f;
    // The product moves bits 0 to 3 to bits 15, 11, 7 and 3.
    const U32 spread = as<U32>(as<U16>(fours) * load<U16>(spreaders.data())) & 0x88888888U;
    return look_up_nibbles(table.data(), (spread | entries) >> Word(word % 2 * 4));
  }

 private:
  static constexpr auto table = [] {
    NibbleTable codes{};
    for (int i = 0; i < 16; ++i) codes[i] = Code(i % 8, i >= 8);
    return codes;
  }();

  Entries entries_[2];
  U32 signs_;
};

template <Format F, typename Decoder>
struct GridBlocks {
  static constexpr bool looks_up = true;
  /// Decoding takes so long that several rows gain little by sharing it in registers.
  static constexpr bool is_costly = true;
  static constexpr auto position = Decoder::position;

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    constexpr Index steps = mx_block / Blocks<F>::coding.step;
    GridSpan span;
    Blocks<F>::parse(rows, span);
    TILEFOLD_NO_UNROLL
    for (Index block = 0; block < span_blocks; ++block) {
      const Decoder decoder(span[block]);
      TILEFOLD_UNROLL
      for (Index step = 0; step < steps; ++step) {
        take(
            steps * block + step,
            [&](Index i) TILEFOLD_LAMBDA { return decoder.codes(4 * step + i); },
            span[block].scales[step]);
      }
    }
  }
};

constexpr int iq2_code(int level, bool is_negative) {
  return 43 + (is_negative ? -1 : 1) * (level == 0 ? 8 : level == 1 ? 25 : 43);
}

///   d
///   for each step, four indices and a word: four fields of seven signs, and a 4-bit scale
template <>
struct Blocks<Format::iq2_xxs> : GridBlocks<Format::iq2_xxs, LongEntries<iq2_xxs_grid, iq2_code>> {
  static constexpr Coding coding = {.largest = 86, .offset = 43};

  TILEFOLD_INLINE static void parse(SpanOfRows& rows, GridSpan& span) {
    const F32 d = first_factor(rows) * 0.125F;
    TILEFOLD_UNROLL
    for (Index first = 0; first < span_blocks; first += 4) {
      const auto q = rows.words<8>(2 + 8 * first);
      TILEFOLD_UNROLL
      for (Index j = 0; j < 4; ++j) {
        GridFields& block = span[first + j];
        block.indices[0] = {by_halves(q[2 * j]), U32{}};
        block.signs = signs_of_fields(q[2 * j + 1]);
        block.scales[0] = odd_multiple(d, q[2 * j + 1], 28);
      }
    }
  }
};

/// IQ2_XS and IQ2_S have steps of 16, and a byte of two 4-bit scales for each block of 32.
TILEFOLD_INLINE void parse_short_scales(F32 d, const Words<2>& bytes, GridSpan& span) {
  TILEFOLD_UNROLL
  for (Index step = 0; step < 2 * span_blocks; ++step) {
    span[step / 2].scales[step % 2] = odd_multiple(d, bytes[step / 8], step % 8 * 4);
  }
}

///   d
///   32 halfwords   a 9-bit index and seven signs
///   8 bytes        scales
template <>
struct Blocks<Format::iq2_xs> : GridBlocks<Format::iq2_xs, LongEntries<iq2_xs_grid, iq2_code>> {
  static constexpr Coding coding = {.largest = 86, .offset = 43, .step = 16};

  TILEFOLD_INLINE static void parse(SpanOfRows& rows, GridSpan& span) {
    TILEFOLD_UNROLL
    for (Index first = 0; first < span_blocks; first += 4) {
      const auto q = rows.words<8>(2 + 8 * first);
      TILEFOLD_UNROLL
      for (Index j = 0; j < 4; ++j) {
        GridFields& block = span[first + j];
        block.indices[0] = Indices(Entries{q[2 * j] & 0x01ff01ff, q[2 * j + 1] & 0x01ff01ff});
        const U32 high = select(0x00ff00ff, q[2 * j] >> 8, q[2 * j + 1]);
        block.signs = by_halves(with_parity(byte_fields(high, 1, 7)));
      }
    }
    const auto end = rows.words<4>(58);
    parse_short_scales(first_factor(rows) * 0.125F, {{end[2], end[3]}}, span);
  }
};

///   d
///   32 bytes   the low bytes of the indices
///   32 bytes   signs
///   8 bytes    the top two bits of the indices, in order
///   8 bytes    scales
template <>
struct Blocks<Format::iq2_s> : GridBlocks<Format::iq2_s, LongEntries<iq2_s_grid, iq2_code>> {
  static constexpr Coding coding = {.largest = 86, .offset = 43, .step = 16};

  TILEFOLD_INLINE static void parse(SpanOfRows& rows, GridSpan& span) {
    const auto end = rows.words<4>(66);
    const auto low = rows.words<8>(2);
    TILEFOLD_UNROLL
    for (Index j = 0; j < span_blocks; ++j) {
      const U32 byte = lane_field(end[j / 4], j % 4 * 8, 8);
      const U32 pairs = byte | byte << 4;
      span[j].indices[0] = {by_halves(low[j]), (pairs | pairs << 14) & 3 * each_byte};
    }
    const auto signs = rows.words<8>(34);
    TILEFOLD_UNROLL
    for (Index j = 0; j < span_blocks; ++j) span[j].signs = signs[j];
    parse_short_scales(first_factor(rows) * 0.125F, {{end[2], end[3]}}, span);
  }
};

constexpr int iq3_xxs_code(int level, bool is_negative) {
  return 62 + (is_negative ? -1 : 1) * (level == 7 ? 62 : 8 * level + 4);
}

///   d
///   64 bytes   indices
///   8 words    for each step, four fields of seven signs and a 4-bit scale
template <>
struct Blocks<Format::iq3_xxs>
    : GridBlocks<Format::iq3_xxs, ShortEntries<iq3_xxs_grid, iq3_xxs_code>> {
  static constexpr Coding coding = {.largest = 124, .offset = 62};

  TILEFOLD_INLINE static void parse(SpanOfRows& rows, GridSpan& span) {
    TILEFOLD_UNROLL
    for (Index first = 0; first < span_blocks; first += 4) {
      const auto q = rows.words<8>(2 + 8 * first);
      TILEFOLD_UNROLL
      for (Index i = 0; i < 8; ++i) span[first + i / 2].indices[i % 2] = {q[i], U32{}};
    }
    const F32 d = first_factor(rows) * 0.25F;
    const auto rest = rows.words<8>(66);
    TILEFOLD_UNROLL
    for (Index j = 0; j < span_blocks; ++j) {
      span[j].signs = signs_of_fields(rest[j]);
      span[j].scales[0] = odd_multiple(d, rest[j], 28);
    }
  }
};

constexpr int iq3_s_code(int level, bool is_negative) {
  return 15 + (is_negative ? -1 : 1) * (2 * level + 1);
}

///   d
///   64 bytes   the low bytes of the indices
///   8 bytes    their ninth bits
///   32 bytes   signs
///   4 bytes    4-bit scales
template <>
struct Blocks<Format::iq3_s> : GridBlocks<Format::iq3_s, ShortEntries<iq3_s_grid, iq3_s_code>> {
  static constexpr Coding coding = {.largest = 30, .offset = 15};

  TILEFOLD_INLINE static void parse(SpanOfRows& rows, GridSpan& span) {
    const auto middle = rows.words<8>(66);
    repeat<2>([&](auto half) TILEFOLD_LAMBDA {
      const auto q = rows.words<8>(2 + 32 * half());
      repeat<4>([&](auto j) TILEFOLD_LAMBDA {
        const U32 ninths = shuffle_bytes<j(), j(), j(), j()>(middle[half()]);
        GridFields& block = span[4 * half() + j()];
        block.indices[0] = {q[2 * j()], add_where(U32{}, 1, ninths, 0x08040201)};
        block.indices[1] = {q[2 * j() + 1], add_where(U32{}, 1, ninths, 0x80402010)};
      });
    });
    const F32 d = first_factor(rows);
    const auto end = rows.words<4>(94);
    TILEFOLD_UNROLL
    for (Index j = 0; j < span_blocks; ++j) {
      span[j].signs = j < 6 ? middle[2 + j] : end[j - 5];
      span[j].scales[0] = odd_multiple(d, end[3], 4 * j);
    }
  }
};

/// A weight of IQ1 is -1, 0 or 1, shifted by an eighth. Its code counts eighths, plus 9, and the
/// direction of the shift stands for its sign.
constexpr int iq1_code(int level, bool is_negative) { return 8 * level + (is_negative ? 0 : 2); }

///   d
///   32 bytes       the low bytes of the indices
///   8 halfwords    for each step, the top three bits of four indices, a 3-bit scale, and the shift
template <>
struct Blocks<Format::iq1_s> : GridBlocks<Format::iq1_s, LongEntries<iq1_grid, iq1_code>> {
  static constexpr Coding coding = {.largest = 18, .offset = 9};

  TILEFOLD_INLINE static void parse(SpanOfRows& rows, GridSpan& span) {
    const F32 d = first_factor(rows) * 0.125F;
    const auto low = rows.words<8>(2);
    const auto halves = rows.words<4>(34);
    TILEFOLD_UNROLL
    for (Index j = 0; j < span_blocks; ++j) {
      const U32 rest = halves[j / 2] >> Word(j % 2 * 16);
      const U32 pairs = select(0xff, rest, rest << 2) & 0x3f3f;
      span[j].indices[0] = {by_halves(low[j]), (pairs | pairs << 13) & 7 * each_byte};
      span[j].signs = as<U32>(as<I32>(rest << 16) >> 31);
      span[j].scales[0] = odd_multiple(d, rest, 12, 3);
    }
  }
};

///   32 bytes      the low bytes of the indices
///   16 bytes      a nibble for each index: its top three bits, and the shift
///   4 halfwords   four 3-bit scales each, and in their top nibbles the bits of d
template <>
struct Blocks<Format::iq1_m> : GridBlocks<Format::iq1_m, LongEntries<iq1_grid, iq1_code>> {
  static constexpr Coding coding = {.largest = 18, .offset = 9, .step = 16};

  TILEFOLD_INLINE static void parse(SpanOfRows& rows, GridSpan& span) {
    const auto end = rows.words<4>(40);
    const U32 tops = (end[2] >> 12 & 0x000f000f) | (end[3] >> 4 & 0x0f000f00);
    const F32 d = float16_in(tops | tops >> 12, 0) * 0.125F;
    const auto low = rows.words<8>(0);
    const auto nibbles = rows.words<4>(32);
    TILEFOLD_UNROLL
    for (Index j = 0; j < span_blocks; ++j) {
      const U32 two = nibbles[j / 2] >> Word(j % 2 * 16);
      const U32 rest = select(0xffff, two, two << 12);
      span[j].indices[0] = {by_halves(low[j]), rest & 7 * each_byte};
      span[j].signs = add_where(U32{}, 255, by_halves(rest), 8 * each_byte);
      TILEFOLD_UNROLL
      for (Index half = 0; half < 2; ++half) {
        span[j].scales[half] =
            odd_multiple(d, end[2 + j / 4], j / 2 % 2 * 16 + j % 2 * 6 + 3 * half, 3);
      }
    }
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
