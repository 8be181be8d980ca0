// The formats with one float scale for each block, and no sub-scales.
#pragma once

#include "cpu/tile/blocks/lanes.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// The values of IQ4_NL and IQ4_XS, plus 128.
inline constexpr std::uint8_t raised_iq4[16] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                129, 141, 153, 166, 181, 197, 217, 241};

/// A span of blocks of `Size` bytes, loaded as aligned words when they are first needed. A field
/// that starts within a word is handed out rotated: its last bytes fill the gap in its first word.
///
///   words   d d 0 1 | 2 3 4 5 | 6 7 d d      ->      6 7 0 1 | 2 3 4 5
template <Index Size, Index Count = span_blocks>
class BlockStream {
 public:
  /// Calls `body` with the number of each block that the row has, as a compile-time constant.
  template <typename Body>
  TILEFOLD_INLINE void for_each_block(SpanOfRows& rows, const Body& body) {
    repeat<Count>([&](auto block) TILEFOLD_LAMBDA {
      if (block() * (span_blocks / Count) >= rows.blocks) return;
      constexpr Index first = loaded(decltype(block)::value);
      constexpr Index end = loaded(decltype(block)::value + 1);
      TILEFOLD_UNROLL
      for (Index i = first; i < end; i += batch) {
        if (i + batch <= size) {
          rows.load<batch>(4 * i, words_ + i);
        } else {
          rows.load<4>(4 * (size - 4), words_ + size - 4);
        }
      }
      body(block);
    });
  }

  /// Word `i` of a field of `count` words at byte `offset` of a block.
  TILEFOLD_INLINE U32 word(Index block, Index offset, Index count, Index i) const {
    const Index first = (block * Size + offset) / 4;
    const Index gap = rotation(block, offset);
    if (i > 0 || gap == 0) return words_[first + i];
    return select((1U << 8 * gap) - 1, words_[first + count], words_[first]);
  }

  TILEFOLD_INLINE F32 float16(Index block, Index offset) const {
    return float16_in(words_[(block * Size + offset) / 4], rotation(block, offset) / 2);
  }

  TILEFOLD_INLINE U32 byte(Index block, Index offset) const {
    return lane_field(words_[(block * Size + offset) / 4], 8 * rotation(block, offset), 8);
  }

  static constexpr Index rotation(Index block, Index offset) { return (block * Size + offset) % 4; }

  /// Which byte of such a field a byte of its words is.
  static constexpr Index source(Index block, Index offset, Index count, Index i, Index byte) {
    return (4 * (i + count) + byte - rotation(block, offset)) % (4 * count);
  }

 private:
  static constexpr Index size = Size * Count / 4;
  static constexpr Index batch = lanes == 16 ? 8 : 4;
  static constexpr Index loaded(Index blocks) {
    return round_up(divide_up(blocks * Size, 4), batch);
  }

  U32 words_[size];
};

/// A block that ends in 16 bytes, of which byte j holds the values j and j + 16.
template <Index Size>
struct NibbleBlocks {
  using Stream = BlockStream<Size>;

  static constexpr Index position(Index block, Index word, Index byte) {
    return word / 4 * 16 + Stream::source(block, Size - 16, 4, word % 4, byte);
  }

  /// The codes of a word, in the low nibbles.
  TILEFOLD_INLINE static U32 nibbles(const Stream& in, Index block, Index word) {
    return in.word(block, Size - 16, 4, word % 4) >> Word(word / 4 * 4);
  }
};

/// Q4_0, Q4_1, Q5_0 and Q5_1: a scale, then any minimum, any 32 fifth bits, and the nibbles.
template <int Bits, bool HasMinimum, Index Size = 18 + 2 * HasMinimum + 4 * (Bits - 4)>
struct PlainBlocks : NibbleBlocks<Size> {
  using Base = NibbleBlocks<Size>;
  static constexpr Coding coding = {
      .largest = (1 << Bits) - 1,
      .offset = HasMinimum ? 0 : 1 << (Bits - 1),
      .second = HasMinimum ? Coding::Second::minimum : Coding::Second::none};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    BlockStream<Size> in;
    in.for_each_block(rows, [&](auto block) TILEFOLD_LAMBDA {
      Words<digit_words> codes;
      repeat<digit_words>([&](auto word) TILEFOLD_LAMBDA {
        codes.at[word()] = code_word<decltype(block){}(), decltype(word){}()>(in);
      });
      take(
          block(), [&](Index i) TILEFOLD_LAMBDA { return codes[i]; }, in.float16(block(), 0),
          HasMinimum ? in.float16(block(), 2) : F32{});
    });
  }

 private:
  template <Index Block, Index I>
  TILEFOLD_INLINE static U32 code_word(const BlockStream<Size>& in) {
    const U32 low = Base::nibbles(in, Block, I) & 15 * each_byte;
    if constexpr (Bits == 4) {
      return low;
    } else {
      constexpr auto holder = [](Index byte) {
        return (Base::position(Block, I, byte) / 8 + Base::Stream::rotation(Block, Size - 20)) % 4;
      };
      constexpr auto bit = [](Index byte) {
        return 1U << (8 * byte + Base::position(Block, I, byte) % 8);
      };
      const U32 fifths = in.word(Block, Size - 20, 1, 0);
      return add_where(low, 16, shuffle_bytes<holder(0), holder(1), holder(2), holder(3)>(fifths),
                       bit(0) | bit(1) | bit(2) | bit(3));
    }
  }
};

template <>
struct Blocks<Format::q4_0> : PlainBlocks<4, false> {};
template <>
struct Blocks<Format::q4_1> : PlainBlocks<4, true> {};
template <>
struct Blocks<Format::q5_0> : PlainBlocks<5, false> {};
template <>
struct Blocks<Format::q5_1> : PlainBlocks<5, true> {};

/// A scale, and 32 signed bytes.
template <>
struct Blocks<Format::q8_0> {
  static constexpr Coding coding = {.largest = 255, .offset = 128};

  static constexpr Index position(Index block, Index word, Index byte) {
    return BlockStream<34>::source(block, 2, 8, word, byte);
  }

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    BlockStream<34> in;
    in.for_each_block(rows, [&](Index block) TILEFOLD_LAMBDA {
      take(
          block, [&](Index i) TILEFOLD_LAMBDA { return in.word(block, 2, 8, i) ^ 128 * each_byte; },
          in.float16(block, 0));
    });
  }
};

/// A scale, and nibbles that index a table.
template <>
struct Blocks<Format::iq4_nl> : NibbleBlocks<18> {
  static constexpr bool looks_up = true;
  static constexpr Coding coding = {.largest = 255, .offset = 128};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    Stream in;
    in.for_each_block(rows, [&](Index block) TILEFOLD_LAMBDA {
      const auto codes = [&](Index i) TILEFOLD_LAMBDA {
        return look_up_nibbles(raised_iq4, nibbles(in, block, i));
      };
      take(block, codes, in.float16(block, 0));
    });
  }
};

/// An E8M0 byte, and E2M1 nibbles. Their doubles are integers, so the scale is halved.
template <>
struct Blocks<Format::ggml_mxfp4> : NibbleBlocks<17> {
  static constexpr bool looks_up = true;
  static constexpr Coding coding = {.largest = 24, .offset = 12, .scaling = Scaling::converted};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    Stream in;
    in.for_each_block(rows, [&](Index block) TILEFOLD_LAMBDA {
      const auto codes = [&](Index i) TILEFOLD_LAMBDA {
        return look_up_nibbles(raised_e2m1, nibbles(in, block, i));
      };
      // On integers, because a product that is subnormal is slow. The first two bytes give those.
      const I32 byte = as<I32>(in.byte(block, 0));
      const I32 bits = max((byte - 1) << 23, (byte + 1) << 21);
      take(block, codes, as<F32>(byte == nan_scale ? splat(std::int32_t{nan_bits}) : bits));
    });
  }
};

/// Four E4M3 scales, and for each of them 8 bytes, of which byte j holds the values j and j + 8.
/// The scales have no sign, and the byte 0x7f is zero.
template <>
struct Blocks<Format::ggml_nvfp4> {
  static constexpr bool looks_up = true;
  static constexpr Coding coding = {.largest = 24, .offset = 12, .step = 16};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    BlockStream<36, 4> in;
    in.for_each_block(rows, [&](Index block) TILEFOLD_LAMBDA {
      const U8 bytes = as<U8>(in.word(block, 0, 1, 0));
      const U32 scales = as<U32>(bytes == 0x7f ? U8{} : bytes);
      TILEFOLD_UNROLL
      for (Index step = 0; step < 4; ++step) {
        const auto codes = [&](Index i) TILEFOLD_LAMBDA {
          const U32 both = in.word(block, 4 + 8 * step, 2, i % 2);
          return look_up_nibbles(raised_e2m1, both >> Word(i / 2 * 4));
        };
        take(4 * block + step, codes, half_of_e4m3(scales >> Word(8 * step)));
      }
    });
  }
};

/// Q1_0 and Q2_0: a scale, and 16 bytes of codes in order. Q1_0's are -1 and 1, and Q2_0's -1 to 2.
template <Index Bits>
struct BitBlocks {
  static constexpr Coding coding = {.largest = 3, .offset = 1};
  static constexpr Index per_byte = 8 / Bits;

  static constexpr Index position(Index /*block*/, Index word, Index byte) {
    return (word / per_byte * 4 + byte) * per_byte + word % per_byte;
  }

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    constexpr Index steps = 4 / Bits;
    TILEFOLD_UNROLL
    for (Index block = 0; block < span_blocks / steps; ++block) {
      if (block * steps >= rows.blocks) break;
      const F32 scale = float16_in(rows.words<4>(18 * block)[0], 0);
      const auto bits = rows.words<4>(18 * block + 2);
      TILEFOLD_UNROLL
      for (Index step = 0; step < steps; ++step) {
        const auto codes = [&](Index i) TILEFOLD_LAMBDA {
          return byte_fields(bits[step * Bits + i / per_byte], i % per_byte * Bits, Bits, 2 - Bits);
        };
        take(block * steps + step, codes, scale);
      }
    }
  }
};

template <>
struct Blocks<Format::q1_0> : BitBlocks<1> {};
template <>
struct Blocks<Format::q2_0> : BitBlocks<2> {};

/// 64 bytes, of which each 32 hold four steps of 2-bit codes, and a scale.
template <>
struct Blocks<Format::tq2_0> {
  static constexpr Coding coding = {.largest = 3, .offset = 1};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    const F32 scale = float16_in(rows.words<4>(50)[3], 1);
    TILEFOLD_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto q = rows.words<8>(32 * half);
      TILEFOLD_UNROLL
      for (Index j = 0; j < 4; ++j) {
        take(
            4 * half + j, [&](Index i) TILEFOLD_LAMBDA { return byte_fields(q[i], 2 * j, 2); },
            scale);
      }
    }
  }
};

/// Runs of 32, 16 and 4 bytes, and a scale. A byte is a fraction of 256 whose first five digits in
/// base 3 are codes, or four in the last run. A run gives all its first digits, then its second
/// ones, and so on.
template <>
struct Blocks<Format::tq1_0> {
  static constexpr Coding coding = {.largest = 2, .offset = 1};
  static constexpr bool is_costly = true;

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    const auto end = rows.words<4>(38);
    const F32 scale = float16_in(end[3], 1);
    auto first = rows.words<8>(0);
    auto second = rows.words<4>(32);
    U32 third = straddling(end[2], end[3]);
    TILEFOLD_UNROLL
    for (Index step = 0; step < span_blocks; ++step) {
      const auto codes = [&](Index i) TILEFOLD_LAMBDA {
        return next_digits(step < 5 ? first.at[i] : step < 7 || i < 4 ? second.at[i % 4] : third);
      };
      take(step, codes, scale);
    }
  }

 private:
  TILEFOLD_INLINE static U32 next_digits(U32& fractions) {
    const U8 x = as<U8>(fractions);
    fractions = as<U32>(x + x + x);
    return as<U32>(x > 170 ? U8{} + 2 : x > 85 ? U8{} + 1 : U8{});
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
