// Every format that `Blocks` describes. A row of the table that has no file here does not compile.
#pragma once

#include <type_traits>
#include <utility>

#include "formats/blocks/iq4.hpp"
#include "formats/blocks/q4_q5.hpp"
#include "formats/blocks/q4_q5_k.hpp"
#include "formats/blocks/q6_k.hpp"
#include "formats/blocks/q8_0.hpp"

namespace tilefold::detail {

/// ggml's MXFP4 and NVFP4 are not among them: they are packed as any other MXFP4 or NVFP4.
constexpr bool is_scaled_blocks(Format format) {
  return is_blocks(format) && !has_nibbles(traits(format).packs_to);
}

/// Calls `body` with each of those formats as a compile-time constant.
template <std::size_t First = 0, typename Body>
constexpr void for_each_scaled_format(const Body& body) {
  if constexpr (First < formats().size()) {
    constexpr Format format = formats()[First];
    if constexpr (is_scaled_blocks(format)) body(std::integral_constant<Format, format>{});
    for_each_scaled_format<First + 1>(body);
  }
}

/// The same for `format` alone.
template <typename Body>
constexpr void with_scaled_format(Format format, const Body& body) {
  for_each_scaled_format([&](auto each) {
    if (each() == format) body(each);
  });
}

inline constexpr auto block_layouts = [] {
  std::array<BlockLayout, formats().size()> all{};
  for_each_scaled_format(
      [&](auto format) { all[std::size_t(format())] = Blocks<format()>::layout; });
  return all;
}();

constexpr BlockLayout block_layout(Format format) { return block_layouts[std::size_t(format)]; }

}  // namespace tilefold::detail
