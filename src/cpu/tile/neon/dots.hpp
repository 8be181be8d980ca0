#pragma once

#include "cpu/tile/dot.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Adds `weight_offset` to each byte, or takes it away.
TILEFOLD_INLINE U32 flip_offset(U32 words) { return words ^ (weight_offset * 0x01010101U); }

/// For weights below 128. In assembly, because older compilers declare the intrinsic only if the
/// whole file may use it.
struct SmallDot : WholeWordDot<U32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(a));
    return sum;
  }
  template <int Lane>
  TILEFOLD_INLINE static Sum add_lane(Sum sum, U32 w, U32 a) {
    asm("sdot %0.4s, %1.16b, %2.4b[%3]" : "+w"(sum) : "w"(w), "w"(a), "i"(Lane));
    return sum;
  }
};

/// `sdot` wants both operands signed, so whole bytes of weights lose their offset on the way.
struct SignedDot : SmallDot {
  TILEFOLD_INLINE static U32 weights(U32 words) { return flip_offset(words); }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
