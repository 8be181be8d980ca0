// Q6_K: `d * s * (q - 32)`, with a signed byte s for each 16 values. A block has 128 bytes of
// nibbles, 64 bytes of top bits, the 16 bytes of s, and d. Each half of the first two serves four
// runs.
#pragma once

#include "formats/blocks/block.hpp"

namespace tilefold::detail {

template <>
struct Blocks<Format::q6_k> {
  static constexpr BlockLayout layout = {
      .bits = 6, .offset = 32, .step = 16, .has_sub_scales = true};

  static CodeRun read(const std::byte* block, Index index) {
    const Index half = index / 4;
    CodeRun run = {{}, {detail::read<std::uint16_t>(block + 208)}};
    add_fields(run.codes, block + 64 * half + 32 * (index % 2), index % 4 / 2 * 4, 4, 0);
    add_fields(run.codes, block + 128 + 32 * half, index % 4 * 2, 2, 4);
    for (Index step = 0; step < 2; ++step) {
      run.sub_scales[step][0] = detail::read<std::int8_t>(block + 192 + 2 * index + step);
    }
    return run;
  }
};

}  // namespace tilefold::detail
