// Q4_0, Q4_1, Q5_0 and Q5_1. A block has a float16 scale, then in the _1 types a float16 minimum,
// then in the Q5 types a word whose bit j is the fifth bit of value j, and then 16 bytes of
// nibbles.
#pragma once

#include "formats/blocks/block.hpp"

namespace tilefold::detail {

template <int Bits, bool HasMinimum>
struct ShortBlocks {
  static constexpr BlockLayout layout = {
      .bits = Bits, .offset = HasMinimum ? 0 : 1 << (Bits - 1), .has_minimums = HasMinimum};

  static CodeRun read(const std::byte* block, Index /*index*/) {
    const std::byte* const fifth_bits = block + 2 * layout.factors();
    CodeRun run = {codes_of_nibbles(fifth_bits + 4 * (Bits - 4)),
                   detail::read<std::array<std::uint16_t, 2>>(block)};
    if constexpr (Bits == 5) {
      constexpr std::uint32_t bits_to_bytes = 0x00204081;
      auto bits = detail::read<std::uint32_t>(fifth_bits);
      for (std::uint32_t& word : run.codes) {
        word |= ((bits & 15) * bits_to_bytes & each_byte) << 4;
        bits >>= 4;
      }
    }
    return run;
  }
};

template <>
struct Blocks<Format::q4_0> : ShortBlocks<4, false> {};
template <>
struct Blocks<Format::q4_1> : ShortBlocks<4, true> {};
template <>
struct Blocks<Format::q5_0> : ShortBlocks<5, false> {};
template <>
struct Blocks<Format::q5_1> : ShortBlocks<5, true> {};

}  // namespace tilefold::detail
