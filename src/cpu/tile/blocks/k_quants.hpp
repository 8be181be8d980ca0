// The formats with blocks of 256 values, whose steps have small integers that multiply the block's
// float16 factors `d` and `dmin`.
#pragma once

#include "cpu/tile/blocks/small.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

///   16 bytes   for each step, a 4-bit scale and a 4-bit minimum
///   64 bytes   codes: each 32 bytes hold four layers of two bits
///   d, dmin
template <>
struct Blocks<Format::q2_k> {
  static constexpr Coding coding = {.largest = 3, .step = 16, .second = Coding::Second::minimum};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    const auto small = rows.words<4>(0);
    const U32 factors = rows.words<4>(68)[3];
    const F32 d = float16_in(factors, 0);
    const F32 dmin = -float16_in(factors, 1);
    TILEFOLD_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto q = rows.words<8>(16 + 32 * half);
      TILEFOLD_UNROLL
      for (Index j = 0; j < 8; ++j) {
        const Index step = 8 * half + j;
        const Index raised = Take::room == 255 ? j / 2 * 2 : Take::room >= 12 ? j & 2 : 0;
        const auto codes = [&](Index i) TILEFOLD_LAMBDA {
          return byte_fields(q[j % 2 * 4 + i], j / 2 * 2, 2, raised);
        };
        take(step, codes,
             Multiple<>{lowered(d, raised), byte_fields(small[step / 4], 0, 4), step % 4},
             Multiple<>{dmin, byte_fields(small[step / 4], 4, 4), step % 4});
      }
    }
  }
};

///   32 bytes   the codes' third bits, in eight layers
///   64 bytes   their low bits, as in Q2_K
///   12 bytes   scales plus 32: two layers of low nibbles in 8 bytes, four layers of two bits in 4
///   d
template <>
struct Blocks<Format::q3_k> {
  static constexpr Coding coding = {.largest = 7, .offset = 4, .step = 16};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    const auto end = rows.words<4>(94);
    const F32 d = float16_in(end[3], 1);
    const auto thirds = rows.words<8>(0);
    TILEFOLD_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto q = rows.words<8>(32 + 32 * half);
      TILEFOLD_UNROLL
      for (Index j = 0; j < 8; ++j) {
        const Index step = 8 * half + j;
        const U32 scales = byte_fields(straddling(end[j / 4], end[j / 4 + 1]), 4 * half, 4) |
                           byte_fields(straddling(end[2], end[3]), step / 4 * 2, 2, 4);
        const auto codes = [&](Index i) TILEFOLD_LAMBDA {
          return byte_fields(q[j % 2 * 4 + i], j / 2 * 2, 2) |
                 byte_fields(thirds[j % 2 * 4 + i], step / 2, 1, 2);
        };
        take(step, codes, Multiple<true>{d, as<U32>(as<U8>(scales) - 32), j % 4});
      }
    }
  }
};

///   d, dmin
///   12 bytes    6-bit scales and minimums, in three words.
///               Those of steps 0 to 3 fill the low bits of the first two words. The others have
///               their low nibbles in the third word, and their top bits in the spare bits of the
///               first two
///   32 bytes    in Q5_K, the codes' fifth bits, in eight layers
///   128 bytes   nibbles: each 32 bytes hold two steps
template <int Bits>
struct SixBitScales {
  static constexpr Coding coding = {.largest = (1 << Bits) - 1, .second = Coding::Second::minimum};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    const auto head = rows.words<4>(0);
    const F32 d = float16_in(head[0], 0);
    const F32 dmin = -float16_in(head[0], 1);
    const auto small = [&](F32 factor, Index step, Index which) TILEFOLD_LAMBDA {
      const U32 four =
          step < 4 ? byte_fields(head[1 + which], 0, 6)
                   : byte_fields(head[3], 4 * which, 4) | byte_fields(head[1 + which], 6, 2, 4);
      return Multiple<>{factor, four, step % 4};
    };
    const auto fifths = Bits == 5 ? rows.words<8>(16) : Words<8>{};
    TILEFOLD_UNROLL
    for (Index pair = 0; pair < 4; ++pair) {
      const auto q = rows.words<8>(16 + 32 * (Bits - 4 + pair));
      TILEFOLD_UNROLL
      for (Index step = 2 * pair; step < 2 * pair + 2; ++step) {
        const Index raised = Take::room == 255 && Bits == 4 ? step % 2 * 4 : 0;
        const auto codes = [&](Index i) TILEFOLD_LAMBDA {
          return byte_fields(q[i], step % 2 * 4, 4, raised) | byte_fields(fifths[i], step, 1, 4);
        };
        take(step, codes, small(lowered(d, raised), step, 0), small(dmin, step, 1));
      }
    }
  }
};

template <>
struct Blocks<Format::q4_k> : SixBitScales<4> {};
template <>
struct Blocks<Format::q5_k> : SixBitScales<5> {};

///   128 bytes   low nibbles: each 64 bytes hold two layers
///   64 bytes    the top two bits: each 32 bytes hold four layers
///   16 bytes    a signed scale for each step
///   d
template <>
struct Blocks<Format::q6_k> {
  static constexpr Coding coding = {.largest = 63, .offset = 32, .step = 16};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    const auto scales = rows.words<4>(192);
    const F32 d = float16_in(rows.words<4>(194)[3], 1);
    TILEFOLD_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const auto tops = rows.words<8>(128 + 32 * half);
      Words<8> q[2];
      TILEFOLD_UNROLL
      for (Index j = 0; j < 8; ++j) {
        if (j == 0 || j == 2) q[j / 2] = rows.words<8>(64 * half + 16 * j);
        const Index step = 8 * half + j;
        const auto codes = [&](Index i) TILEFOLD_LAMBDA {
          return byte_fields(q[j / 2 % 2][j % 2 * 4 + i], j / 4 * 4, 4) |
                 byte_fields(tops[j % 2 * 4 + i], j / 2 * 2, 2, 4);
        };
        take(step, codes, Multiple<true>{d, scales[step / 4], step % 4});
      }
    }
  }
};

///   d
///   6 bytes     scales plus 32: their top two bits in order, and then their low nibbles
///   128 bytes   for each step, nibbles as in IQ4_NL
template <>
struct Blocks<Format::iq4_xs> {
  static constexpr bool looks_up = true;
  static constexpr Coding coding = {.largest = 255, .offset = 128};

  template <typename Take>
  TILEFOLD_INLINE static void read(SpanOfRows& rows, Take& take) {
    const auto head = rows.words<4>(0);
    const F32 d = float16_in(head[0], 0);
    TILEFOLD_UNROLL
    for (Index pair = 0; pair < 4; ++pair) {
      const auto q = rows.words<8>(8 + 32 * pair);
      TILEFOLD_UNROLL
      for (Index step = 2 * pair; step < 2 * pair + 2; ++step) {
        const auto codes = [&](Index i) TILEFOLD_LAMBDA {
          return look_up_nibbles(raised_iq4, q[step % 2 * 4 + i % 4] >> Word(i / 4 * 4));
        };
        const U32 scale = lane_field(head[1], 4 * step, 4) | (head[0] >> Word(12 + 2 * step) & 48);
        take(step, codes, times(d, scale - 32));
      }
    }
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
