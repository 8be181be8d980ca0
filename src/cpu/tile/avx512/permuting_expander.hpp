// The Expander of MXFP4 for processors with VBMI.
#pragma once

#include "cpu/tile/avx512/primitives.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// For each shift and nibble, the int8 value plus 128. An unfolded panel's table ignores the shift.
constexpr std::array<std::uint8_t, 64> expansion_table(bool folded) {
  std::array<std::uint8_t, 64> table{};
  for (unsigned i = 0; i < table.size(); ++i) {
    table[i] = weight_offset + doubled_e2m1(i) * (folded ? 1 << (i >> 4) : 1);
  }
  return table;
}

/// Expands and shifts in one look-up, which reads six bits of each byte.
class PermutingExpander {
 public:
  using Shifts = U32;

  TILEFOLD_INLINE explicit PermutingExpander(bool folded)
      : table_(load<__m512i>(tables[folded ? 1 : 0].data())) {}

  /// Spreads each column's byte over its word.
  TILEFOLD_INLINE Shifts shifts(const std::uint8_t* scale_bytes) const {
    return look_up(scale_bytes,
                   as<U32>(lane_numbers(std::make_index_sequence<lanes>{})) * 0x01010101U);
  }

  TILEFOLD_INLINE U32 operator()(U32 words, Shifts shifts) const {
    constexpr int second_if_third_else_first = 0xd8;
    const __m512i index =
        _mm512_ternarylogic_epi32(as<__m512i>(shifts), as<__m512i>(words), _mm512_set1_epi8(0x0f),
                                  second_if_third_else_first);
    return as<U32>(_mm512_permutexvar_epi8(index, table_));
  }

 private:
  alignas(cache_line) static constexpr std::array<std::array<std::uint8_t, 64>, 2> tables = {
      expansion_table(false), expansion_table(true)};
  __m512i table_;
};

}  // namespace tilefold::detail::TILEFOLD_ISA
