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

/// For activations of which too many pairs are unsafe, such as those that fill their range evenly.
struct WidenedDot : WholeWordDot<U32> {
  TILEFOLD_INLINE static U32 multiply(U32 w, U32 a) {
    U32 products;
    asm volatile("vpmaddwd %2, %1, %0" : "=x"(products) : "x"(w), "x"(a));
    return products;
  }
  TILEFOLD_INLINE static U32 accumulate(U32 sum, U32 products) {
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
  }
};

/// Makes two word rows of int16 of each that is stored.
class WideningReader : public PlainReader<Format::int8> {
 public:
  static constexpr Index rows = 2 * digit_words;

  TILEFOLD_INLINE explicit WideningReader(const Piece& w) : PlainReader(w) {}

  TILEFOLD_INLINE void seek(Index block) {
    PlainReader::seek(block);
    skip_ = layout_.row_offset(2);
  }

  /// From the first two strands to the others, and then back to their next rows.
  TILEFOLD_INLINE void skip_four_rows() {
    words_ += skip_;
    skip_ = word_row_bytes - skip_;
  }

  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    const U32 first_two = U32{0, 1, 2, 3, 0, 1, 2, 3} * 0x00040004U + 0x80018000U;
    const U32 picks = first_two + Word(row & 1) * 0x00020002U;
    return as<U32>(
        _mm256_shuffle_epi8(load<__m256i>(address(row >> 1, column)), as<__m256i>(picks)));
  }

 private:
  Index skip_ = 0;
};

inline constexpr EngineKernels bounded_int8_engine = {
    .shape = {.rows = 5,
              .rate = 32,
              .a_words = digit_words,
              .expanded_words = 0,
              .direct_format = Format::int8,
              .direct_rows = any_rows},
    .form = {.split = split_bounded,
             .block_words = digit_words,
             .rows = 5,
             .weight_offset = weight_offset,
             .wide_words = BoundedTile::wide_words,
             .wide_limit = 16},
    .expand = nullptr,
    .packed = make_tiles<BoundedTile, 5, true>(),
    .expanded = {},
    .widened = make_tiles<DotTile<WidenedDot, WideningReader>, 5>()};

}  // namespace tilefold::detail::TILEFOLD_ISA
