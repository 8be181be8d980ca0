// int8 weights without VNNI, exact on the full range.
#pragma once

#include "cpu/tile/avx2/dots.hpp"
#include "cpu/tile/table.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

struct BoundedTile : DotTile<BoundedDot, PlainReader<Format::int8>> {
  static constexpr Index wide_words = bounded_wide_words;

  TILEFOLD_INLINE static U32 wide_products(U32 a, const Weights& read, Word word, Index column) {
    const U32 factors = splat(word < digit_words ? 0x00800080U : 0x40004000U);
    return add_pairs(multiply_pairs(read(word % digit_words, column), a), factors);
  }
};

inline constexpr EngineKernels bounded_int8_engine = {.shape = {.rows = 5,
                                                                .rate = 32,
                                                                .a_words = digit_words,
                                                                .expanded_words = 0,
                                                                .direct_format = Format::int8,
                                                                .direct_rows = any_rows},
                                                      .stage = stage_bounded,
                                                      .wide_words = BoundedTile::wide_words,
                                                      .expand = nullptr,
                                                      .packed = make_tiles<BoundedTile, 5, true>(),
                                                      .expanded = {},
                                                      .weight_offset = weight_offset};

}  // namespace tilefold::detail::TILEFOLD_ISA
