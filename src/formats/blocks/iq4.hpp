// IQ4_NL and IQ4_XS, whose nibbles choose among 16 unevenly spaced integers.
#pragma once

#include "formats/blocks/block.hpp"

namespace tilefold::detail {

inline constexpr CodeTable iq4_table = [] {
  constexpr std::array values = {-127, -104, -83, -65, -49, -35, -22, -10,
                                 1,    13,   25,  38,  53,  69,  89,  113};
  CodeTable table{};
  for (std::size_t code = 0; code < table.size(); ++code) table[code] = values[code] + 128;
  return table;
}();

/// A float16 scale, and 16 bytes of nibbles.
template <>
struct Blocks<Format::iq4_nl> {
  static constexpr BlockLayout layout = {.bits = 4, .offset = 128, .table = &iq4_table};

  static CodeRun read(const std::byte* block, Index /*index*/) {
    return {codes_of_nibbles(block + 2), {detail::read<std::uint16_t>(block)}};
  }
};

/// A float16 d; for each run the top two bits of s, and then its low four; and the runs' nibbles.
/// A run's scale is `d * (s - 32)`.
template <>
struct Blocks<Format::iq4_xs> {
  static constexpr BlockLayout layout = {
      .bits = 4, .offset = 128, .has_sub_scales = true, .table = &iq4_table};

  static CodeRun read(const std::byte* block, Index index) {
    CodeRun run = {codes_of_nibbles(block + 8 + 16 * index), {detail::read<std::uint16_t>(block)}};
    const int top = detail::read<std::uint16_t>(block + 2) >> (2 * index) & 3;
    const int low = int(detail::read<std::uint32_t>(block + 4) >> (4 * index) & 15);
    run.sub_scales[0][0] = std::int8_t((top << 4 | low) - 32);
    return run;
  }
};

}  // namespace tilefold::detail
