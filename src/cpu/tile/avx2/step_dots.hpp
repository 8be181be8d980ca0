// The Dots of the scaled tiles without VNNI.
#pragma once

#include "cpu/tile/avx2/dots.hpp"
#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Whole bytes need the bounded digits, and a `vpmaddwd` for each word.
struct BoundedStepDot : StepDot<BoundedDot, 5, 30> {
  static constexpr auto split = stage_bounded;
  static constexpr Index wide_words = bounded_wide_words;
  static constexpr std::array<int, 2> places = {7, 14};

  TILEFOLD_INLINE static U32 wide_products(U32 w, U32 digits, Index place) {
    static constexpr Word factors[] = {0x10001U << places[0], 0x10001U << places[1]};
    return add_pairs(multiply_pairs(w, digits), splat(factors[place]));
  }
};

/// With narrower codes, half a step's products fit 16 bits, so one `vpmaddwd` serves the step.
/// Those of 5 and 6 bits fit only once the codes are centered on zero, and then reach from -32512
/// to 32768: so their sums start from what centers them, less 1.
template <int Bits, Index Words>
struct ShortStepDot : StepDot<PairDot, 6, 50> {
  static constexpr bool has_short_sums = true;
  static constexpr int center = 2 * Words * 128 * ((1 << Bits) - 1) < 32768 ? 0 : 1 << (Bits - 1);
  static_assert(2 * Words * 128 * center <= 32768);

  TILEFOLD_INLINE static U32 widen(U16 halves) { return add_pairs(halves, splat(0x10001U)); }

  /// For each row of a step's word rows.
  TILEFOLD_INLINE static U32 centering(const Word* a, Index rows) {
    U16 start = U16{} - 1;
    TILEFOLD_UNROLL
    for (Index word = 0; word < Words; ++word) {
      start -= multiply_pairs(splat(center * each_byte), load<U32>(a + word * rows));
    }
    return as<U32>(start);
  }

  /// What that takes from the sum of a step whose digits add up to `digits`.
  TILEFOLD_INLINE static U32 centered(U32 digits) { return digits * Word{center} + 2; }

  TILEFOLD_INLINE static U32 wide_products(U32 w, U32 digits, Index /*place*/) {
    return add_pairs(multiply_pairs(w, digits), splat(0x10001U << places[0]));
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
