// The Dots of the scaled tiles without VNNI. The narrower the codes, the longer their products can
// stay in 16 bits.
#pragma once

#include "cpu/tile/avx2/dots.hpp"
#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Codes of up to 4 bits: half of a step's products fit 16 bits, so one `vpmaddwd` serves the step.
template <Index Words>
struct NibbleStepDot : StepDot<PairDot, Words, Words == digit_words ? 48 : 42> {
  TILEFOLD_INLINE static U16 begin(const Word* /*start*/, Index /*height*/) { return U16{}; }
  TILEFOLD_INLINE static U32 end(U16 halves, const Word* start) {
    return add_pairs(halves, splat(0x10001U)) + *start;
  }
};

/// Codes of 5 bits, or of 6 in a short step. They fit once they are centered on zero, and then only
/// negated, since the sums reach from -32512 to 32768. So the products are taken away from what
/// those of the center add up to.
template <Index Words>
struct CenteredStepDot : NibbleStepDot<Words> {
  static constexpr int center = 128 / Words;
  static constexpr StepForm form = {.words = Words, .removed = center, .center = center};

  TILEFOLD_INLINE static U16 begin(const Word* start, Index height) {
    return as<U16>(splat(start[height]));
  }
  TILEFOLD_INLINE static U16 accumulate(U16 sum, U16 products) {
    asm volatile("vpsubw %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
  }
  TILEFOLD_INLINE static U32 end(U16 halves, const Word* start) {
    return *start - add_pairs(halves, splat(0x10001U));
  }
};

/// Codes of 7 bits: two products fit 16 bits, and are widened at once.
template <Index Words>
struct PairStepDot : StepDot<BoundedDot, Words, 32> {
  static constexpr Index rows = 5;
};

/// In assembly, like BoundedDot.
struct HalvesDot : WholeWordDot<U32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    U32 products;
    asm("vpmaddwd %[a], %[w], %[products]\n\t"
        "vpaddd %[products], %[sum], %[sum]"
        : [sum] "+x"(sum), [products] "=&x"(products)
        : [w] "x"(w), [a] "x"(a));
    return sum;
  }
};

/// Whole bytes could saturate `vpmaddubsw`, so both operands are widened to 16 bits.
template <Index Words>
struct ByteStepDot : StepDot<HalvesDot, Words, 28> {
  static constexpr StepForm form = {.words = 2 * Words, .widens = true};
  static constexpr Index rows = 5;

  template <typename Codes>
  TILEFOLD_INLINE static U32 code_word(const Codes& codes, Index i) {
    const U16 bytes = as<U16>(codes(i / 2));
    return as<U32>(i % 2 == 0 ? bytes & 0xff : bytes >> 8);
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
