// Q4_K and Q5_K: `d * s * q - dmin * n`, with 6-bit s and n for each run. A block has d and dmin,
// 12 bytes of s and n, in Q5_K 32 bytes with a fifth bit for each run, and 128 bytes of nibbles, of
// which each 32 hold two runs.
#pragma once

#include "formats/blocks/block.hpp"

namespace tilefold::detail {

template <int Bits>
struct KBlocks {
  static constexpr BlockLayout layout = {
      .bits = Bits, .has_minimums = true, .has_sub_scales = true};

  static CodeRun read(const std::byte* block, Index index) {
    CodeRun run = {{}, detail::read<std::array<std::uint16_t, 2>>(block)};
    run.factors[1] ^= 0x8000;  // the minimum is subtracted
    // Bytes 0-3 hold s of the first four runs and bytes 4-7 their n. The other runs have their low
    // four bits in bytes 8-11, and their top two in the spare bits of those first bytes.
    for (Index factor = 0; factor < 2; ++factor) {
      const int first = std::to_integer<int>(block[4 + 4 * factor + index % 4]);
      const int low = std::to_integer<int>(block[12 + index % 4]) >> (4 * factor) & 15;
      run.sub_scales[0][factor] = std::int8_t(index < 4 ? first & 63 : first >> 6 << 4 | low);
    }
    const std::byte* const fifth_bits = block + 16;
    add_fields(run.codes, fifth_bits + 32 * ((Bits - 4) + index / 2), index % 2 * 4, 4, 0);
    if constexpr (Bits == 5) add_fields(run.codes, fifth_bits, index, 1, 4);
    return run;
  }
};

template <>
struct Blocks<Format::q4_k> : KBlocks<4> {};
template <>
struct Blocks<Format::q5_k> : KBlocks<5> {};

}  // namespace tilefold::detail
