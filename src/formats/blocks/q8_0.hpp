// Q8_0: a float16 scale, and 32 signed bytes.
#pragma once

#include "formats/blocks/block.hpp"

namespace tilefold::detail {

template <>
struct Blocks<Format::q8_0> {
  static constexpr BlockLayout layout = {.bits = 8, .offset = 128};

  static CodeRun read(const std::byte* block, Index /*index*/) {
    CodeRun run = {detail::read<Codes>(block + 2), {detail::read<std::uint16_t>(block)}};
    for (std::uint32_t& word : run.codes) word ^= 128 * each_byte;
    return run;
  }
};

}  // namespace tilefold::detail
