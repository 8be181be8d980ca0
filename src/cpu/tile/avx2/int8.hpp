// int8 weights without VNNI. `vpmaddubsw` saturates on the full range, and needs a `vpmaddwd` after
// it in any case. Widening both operands first is exact, needs no more multiplications, and takes
// the wide values of `precise` activations as they are.
#pragma once

#include "cpu/tile/table.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

struct Int16Dot : WholeWordDot<U32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    return pinned(sum + as<U32>(_mm256_madd_epi16(as<__m256i>(w), as<__m256i>(a))));
  }
};

/// Makes two words of 16-bit pairs out of each word: its even values, then its odd ones.
struct WideningReader : WordReader<16, 8> {
  static constexpr Index bytes = PlainReader<Format::int8>::bytes;

  TILEFOLD_INLINE WideningReader(const Piece& w, Index block)
      : WordReader(plain_words<Format::int8>(w, block)) {}

  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    const U16 pairs = as<U16>(stored(row, column));
    return as<U32>(row % 2 == 0 ? pairs & 0xff : pairs >> 8);
  }
};

/// Puts the activations in the same order.
inline bool stage_pairs(const void* values, Index blocks, Word* words, Word* /*high*/) {
  const __m256i order = _mm256_setr_epi64x(0x0706030205040100, 0x0f0e0b0a0d0c0908,
                                           0x0706030205040100, 0x0f0e0b0a0d0c0908);
  for (Index i = 0; i < blocks * WideningReader::rows; i += lanes) {
    store(words + i,
          _mm256_shuffle_epi8(load<__m256i>(static_cast<const Word*>(values) + i), order));
  }
  return false;
}

inline constexpr EngineKernels widening_int8_engine = {
    .shape = {.rows = 6,
              .rate = 32,
              .a_words = 16,
              .expanded_words = 16,
              .direct_format = Format::int8,
              .direct_rows = 24},
    .stage = stage_pairs,
    .expand = expand_with<WideningReader>,
    .packed = make_tiles<DotTile<Int16Dot, WideningReader>, 6>(),
    .expanded = make_tiles<DotTile<Int16Dot, ExpandedReader<16>>, 6>(),
    .weight_offset = weight_offset};

}  // namespace tilefold::detail::TILEFOLD_ISA
