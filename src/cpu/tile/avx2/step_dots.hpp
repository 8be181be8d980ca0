// The Dots of the scaled tiles without VNNI. The narrower the codes, the longer their products can
// stay in 16 bits.
#pragma once

#include "cpu/tile/avx2/dots.hpp"
#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Codes for which half of a step's products fit 16 bits once `Center` is taken away from each, so
/// that one `vpmaddwd` serves the step. Codes of 5 bits, or of 6 in a short step, only just fit,
/// and only negated, since their sums reach from -32512 to 32768. So the products are taken away
/// from what those of the center add up to.
template <Index Words, int Center, bool HasStarts>
struct NarrowStepDot : StepDot<PairDot, Words, Words == digit_words ? 42 : 32> {
  static constexpr StepForm form = {
      .words = Words, .removed = Center, .center = Center, .has_starts = HasStarts};
  static constexpr Index rows = Words == digit_words ? 6 : 5;
  static constexpr Index direct_rows = HasStarts ? 3 : 4;
  static constexpr int room = Center == 0 ? 128 / Words - 1 : 0;

  TILEFOLD_INLINE static U16 begin(const Word* start, Index height) {
    return Center == 0 ? U16{} : as<U16>(splat(start[HasStarts ? height : 0]));
  }
  TILEFOLD_INLINE static U16 accumulate(U16 sum, U16 products) {
    if constexpr (Center == 0) return PairDot::accumulate(sum, products);
    asm volatile("vpsubw %2, %1, %0" : "=x"(sum) : "x"(sum), "x"(products));
    return sum;
  }
  TILEFOLD_INLINE static U32 end(U16 halves, const Word* start) {
    const U32 sum = add_pairs(halves, splat(Center == 0 ? 0x00010001U : 0xffffffffU));
    return HasStarts ? sum + *start : sum;
  }

  /// `end` times the integer of a scale, which `vpmaddwd` applies for nothing. The result is below
  /// 2^24, so its product with `factor_of` rounds just as that of the sum and the whole scale.
  template <bool IsSigned>
  TILEFOLD_INLINE static U32 end_times(U16 halves,
                                       const Multiple<IsSigned>& scale) requires(!HasStarts) {
    if constexpr (!IsSigned) return add_pairs(halves, spread(scale, 0x80008000U));
    return add_pairs(halves, as<U32>(as<I16>(spread(scale, 0x00800080U)) >> 8));
  }
  TILEFOLD_INLINE static F32 factor_of(const auto& scale) {
    return Center == 0 ? scale.factor : -scale.factor;
  }
  TILEFOLD_INLINE static F32 value_of(F32 x) { return x; }
  TILEFOLD_INLINE static F32 value_of(const Multiple<>& x) {
    return times(x.factor, spread(x, 0x80808000U));
  }

 private:
  /// The integer in each byte of its lane, except that a byte whose top bit `zeros` has gets zero.
  TILEFOLD_INLINE static U32 spread(const auto& multiple, Word zeros) {
    const U32 lane_starts = U32{0, 4, 8, 12, 0, 4, 8, 12} + Word(multiple.index);
    return as<U32>(_mm256_shuffle_epi8(as<__m256i>(multiple.bytes),
                                       as<__m256i>(lane_starts * each_byte | zeros)));
  }
};

/// Codes of 7 bits: two products fit 16 bits, and are widened at once.
template <Index Words>
struct PairStepDot : StepDot<BoundedDot, Words, 28> {
  static constexpr Index rows = 5;
  static constexpr Index direct_rows = 3;
};

/// Whole bytes could saturate `vpmaddubsw`, unless the activations give their signs to the weights.
/// Inverting a weight negates it and takes 1 away, which the sum's start makes up for. Each
/// row needs two broadcasts, so the tile is wide and low.
template <Index Words>
struct ByteStepDot : StepDot<BoundedDot, Words, 24> {
  static constexpr StepForm form = {
      .words = 2 * Words, .moves_signs = true, .removed = weight_offset};
  static constexpr Index rows = 2;
  static constexpr Index vectors = 4;
  static constexpr Index direct_rows = 3;

  using BoundedDot::add;
  TILEFOLD_INLINE static U32 add(U32 sum, U32 w, U32 magnitudes, U32 masks) {
    U32 products;
    asm volatile(
        "vpxor %[w], %[masks], %[products]\n\t"
        "vpmaddubsw %[products], %[a], %[products]\n\t"
        "vpmaddwd %[ones], %[products], %[products]\n\t"
        "vpaddd %[products], %[sum], %[sum]"
        : [sum] "+x"(sum), [products] "=&x"(products)
        : [w] "xm"(w), [a] "x"(magnitudes), [masks] "x"(masks), [ones] "x"(splat(0x00010001U)));
    return sum;
  }
};

template <int Largest, int Offset, Index Words, int Reach = 128 / Words>
using DotsWithin = std::conditional_t<
    (Offset <= Reach && Largest - Offset < Reach), NarrowStepDot<Words, Offset, false>,
    std::conditional_t<
        (Largest < 2 * Reach), NarrowStepDot<Words, Reach, true>,
        std::conditional_t<(Largest <= 127), PairStepDot<Words>, ByteStepDot<Words>>>>;

/// Clang takes no template with a fourth parameter for one with three.
template <int Largest, int Offset, Index Words>
using Dots = DotsWithin<Largest, Offset, Words>;

}  // namespace tilefold::detail::TILEFOLD_ISA
