// The look-ups of ../blocks/look_ups.hpp with VBMI, which takes 64 bytes of a table at once.
#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

TILEFOLD_INLINE U32 look_up_nibbles(const std::uint8_t* table, U32 x) {
  return as<U32>(
      _mm512_permutexvar_epi8(as<__m512i>(x), _mm512_broadcast_i32x4(load<__m128i>(table))));
}

struct Entries {
  U32 even;
  U32 odd;
};

/// Looks up in `Size` bytes. `bits[i]` says which indices have bit 6 + i.
template <Index Size>
TILEFOLD_INLINE __m512i look_up_plane(const std::uint8_t* table, __m512i low,
                                      const __mmask64* bits) {
  if constexpr (Size == 128) {
    return _mm512_mask_permutexvar_epi8(_mm512_permutexvar_epi8(low, load<__m512i>(table)), bits[0],
                                        low, load<__m512i>(table + 64));
  } else {
    return _mm512_mask_blend_epi8(bits[std::countr_zero(Word{Size}) - 7],
                                  look_up_plane<Size / 2>(table, low, bits),
                                  look_up_plane<Size / 2>(table + Size / 2, low, bits));
  }
}

template <Index Size>
TILEFOLD_INLINE Entries look_up_entries(const CodeBook<Size>& grid, U32 low, U32 high) {
  const auto bit = [](U32 x, Word i)
                       TILEFOLD_LAMBDA { return _mm512_movepi8_mask(as<__m512i>(x << (7 - i))); };
  const __mmask64 bits[] = {bit(low, 6), bit(low, 7), bit(high, 0), bit(high, 1), bit(high, 2)};
  const auto* const planes = opaque(grid.planes.data());
  const U32 first = as<U32>(look_up_plane<Size>(planes[0].data(), as<__m512i>(low), bits));
  const U32 second = as<U32>(look_up_plane<Size>(planes[1].data(), as<__m512i>(low), bits));
  const U32 moved_up = second << 8;
  const U32 moved_down = first >> 8;
  return {((first ^ moved_up) & 0x00ff00ffU) ^ moved_up,
          ((moved_down ^ second) & 0x00ff00ffU) ^ second};
}

}  // namespace tilefold::detail::TILEFOLD_ISA
