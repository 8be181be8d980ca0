// Reads FP8 as bfloat16 on processors with VBMI, which look up each of its two bytes in a table.
#pragma once

#include "cpu/tile/avx512/primitives.hpp"
#include "cpu/tile/readers.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// It gives the values of Fp8Reader, in a fifth of the instructions.
template <Format From>
class PermutingFp8Reader : PlainReader<From> {
 public:
  static constexpr Index rows = words_per_block(Format::bfloat16);

  TILEFOLD_INLINE explicit PermutingFp8Reader(const Piece& w) : PlainReader<From>(w) {}

  TILEFOLD_INLINE void seek(Index block) {
    PlainReader<From>::seek(block);
    skip_ = this->layout_.row_offset(2);
  }

  /// From the first two strands to the others, and then back to their next rows.
  TILEFOLD_INLINE void skip_four_rows() {
    this->words_ += skip_;
    skip_ = word_row_bytes - skip_;
  }

  /// The two vectors of a row share all but the last permutation.
  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    const auto codes = load<U32>(this->address(row / 2, 0) + row % 2 * cache_line);
    const U32 low = pick(tables[0].data(), codes);
    const U32 high = pick(tables[1].data(), codes) | (codes & 0x80808080U);
    const U32 order = as<U32>(lane_numbers(std::make_index_sequence<lanes>{})) + Word(column);
    const U32 values = pick(low, high, order * 0x02020202U + 0x41014000U);
    if constexpr (!is_mx(From)) return values;
    // A scale that is not ordinary belongs to zeros or to an extreme column.
    const U32 exponents = as<U32>(load_widened<std::uint8_t>(this->scale_bytes(column))) << 7;
    const U16 steps = as<U16>(exponents | exponents << 16) - std::uint16_t{127 << 7};
    const __mmask32 nonzero =
        _mm512_test_epi16_mask(as<__m512i>(values), _mm512_set1_epi16(0x7fff));
    return as<U32>(_mm512_mask_add_epi16(as<__m512i>(values), nonzero, as<__m512i>(values),
                                         as<__m512i>(steps)));
  }

 private:
  /// The low and the high bytes of the magnitudes.
  alignas(cache_line) static constexpr auto tables = [] {
    std::array<std::array<std::uint8_t, 128>, 2> bytes{};
    for (unsigned code = 0; code < 128; ++code) {
      const float value = element_type(From).decode(code);
      const Word bits =
          bits_of(is_mx(From) || bits_of(value) >= infinity_bits ? value : value * e4m3_as_float16);
      bytes[0][code] = std::uint8_t(bits >> 16);
      bytes[1][code] = std::uint8_t(bits >> 24);
    }
    return bytes;
  }();

  /// Each byte's low seven bits choose among the bytes of two vectors.
  TILEFOLD_INLINE static U32 pick(U32 first, U32 second, U32 indices) {
    return as<U32>(
        _mm512_permutex2var_epi8(as<__m512i>(first), as<__m512i>(indices), as<__m512i>(second)));
  }

  TILEFOLD_INLINE static U32 pick(const std::uint8_t* table, U32 indices) {
    return pick(load<U32>(table), load<U32>(table + cache_line), indices);
  }

  Index skip_ = 0;
};

}  // namespace tilefold::detail::TILEFOLD_ISA
