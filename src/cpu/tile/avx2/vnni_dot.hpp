#pragma once

#include "cpu/tile/dot.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// In assembly, because GCC copies the sums between registers around the intrinsic.
struct IntegerDot : WholeWordDot<U32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(a));
    return sum;
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
