// The Dots of the scaled tiles without VNNI.
#pragma once

#include "cpu/tile/avx2/dots.hpp"
#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Whole bytes need the bounded digits, and a `vpmaddwd` for each word.
struct BoundedStepDot : StepDot<BoundedDot, 5, 30> {
  static constexpr auto split = stage_bounded<>;
  static constexpr Index wide_words = bounded_wide_words;
  static constexpr Index wide_limit = 5;
  static constexpr std::array<int, 2> places = {7, 14};

  TILEFOLD_INLINE static U32 wide_products(U32 w, U32 digits, Index place) {
    static constexpr Word factors[] = {0x10001U << places[0], 0x10001U << places[1]};
    return add_pairs(multiply_pairs(w, digits), splat(factors[place]));
  }
};

/// For activations of which too many pairs are unsafe for that.
struct SignedStepDot : StepDot<SignedDot, BoundedStepDot::rows, 22, weight_offset> {
  static constexpr auto split = stage_bounded<false>;
  static constexpr Index wide_words = bounded_wide_words;
  static constexpr auto places = BoundedStepDot::places;

  TILEFOLD_INLINE static U32 wide_products(U32 w, U32 digits, Index place) {
    return add(U32{}, weights(w), digits) << Word(places[place]);
  }
};

/// With 4 bits, or 5 and a short step, half a step's products fit 16 bits, so one `vpmaddwd` serves
/// the step.
struct NibbleStepDot : StepDot<PairDot, 6, 50> {
  static constexpr bool has_short_sums = true;

  TILEFOLD_INLINE static U32 widen(U16 halves) { return add_pairs(halves, splat(0x10001U)); }

  TILEFOLD_INLINE static U32 add_weighted(U32 total, U16 halves, U32 scales) {
    return total + add_pairs(halves, scales);
  }

  TILEFOLD_INLINE static U32 wide_products(U32 w, U32 digits, Index /*place*/) {
    return add_pairs(multiply_pairs(w, digits), splat(0x10001U << places[0]));
  }
};

/// With 5 and 6 bits they fit once the codes are centered on zero, and then only negated, since
/// they reach from -32512 to 32768. So the products are taken from what those of the center add up
/// to.
template <int Bits, Index Words>
struct CenteredStepDot : NibbleStepDot {
  static constexpr bool is_centered = true;
  static constexpr int removed = 1 << (Bits - 1);
  static_assert(2 * Words * 128 * removed <= 32768);

  TILEFOLD_INLINE static U16 accumulate(U16 sum, U16 products) {
    asm volatile("vpsubw %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
  }

  TILEFOLD_INLINE static U32 widen(U16 halves) { return add_pairs(halves, ~U32{}); }

  /// For each row of a step's word rows.
  TILEFOLD_INLINE static U32 centering(const Word* a, Index rows) {
    U16 start{};
    TILEFOLD_UNROLL
    for (Index word = 0; word < Words; ++word) start += of_center(load<U32>(a + word * rows));
    return as<U32>(start);
  }

  TILEFOLD_INLINE static U32 wide_products(U32 w, U32 digits, Index /*place*/) {
    return add_pairs(multiply_pairs(w, digits) - of_center(digits), splat(0x10001U << places[0]));
  }

 private:
  TILEFOLD_INLINE static U16 of_center(U32 a) {
    return multiply_pairs(splat(removed * each_byte), a);
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
