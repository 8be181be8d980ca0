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

class Indices {
 public:
  Indices() = default;
  TILEFOLD_INLINE Indices(U32 low, U32 high) : low_(low), high_(high) {}
  TILEFOLD_INLINE explicit Indices(const Entries& halves)
      : low_(interleaved(halves).even), high_(interleaved(halves).odd) {}

  template <Index Size>
  TILEFOLD_INLINE Entries look_up(const CodeBook<Size>& grid) const {
    const auto bit = [](U32 x, Word i)
                         TILEFOLD_LAMBDA { return _mm512_movepi8_mask(as<__m512i>(x << (7 - i))); };
    const __mmask64 bits[] = {bit(low_, 6), bit(low_, 7), bit(high_, 0), bit(high_, 1),
                              bit(high_, 2)};
    const auto* const planes = opaque(grid.planes.data());
    return interleaved({as<U32>(look_up_plane<Size>(planes[0].data(), as<__m512i>(low_), bits)),
                        as<U32>(look_up_plane<Size>(planes[1].data(), as<__m512i>(low_), bits))});
  }

 private:
  /// The even bytes of both in turn, and then the odd ones.
  TILEFOLD_INLINE static Entries interleaved(const Entries& both) {
    const U32 moved_up = both.odd << 8;
    const U32 moved_down = both.even >> 8;
    return {((both.even ^ moved_up) & 0x00ff00ffU) ^ moved_up,
            ((moved_down ^ both.odd) & 0x00ff00ffU) ^ both.odd};
  }

  U32 low_;
  U32 high_;
};

}  // namespace tilefold::detail::TILEFOLD_ISA
