// Policies built from the primitives, for instruction sets that have nothing more direct.
#pragma once

#include "cpu/tile/dot.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

struct Float32Dot : WholeWordDot<F32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    return multiply_add(as<F32>(w), as<F32>(a), sum);
  }
};

/// Twice each E2M1 value, plus 12.
inline constexpr std::uint8_t raised_e2m1[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                 12, 11, 10, 9,  8,  6,  4,  0};

/// An Expander turns the low nibbles of a vector of MXFP4 words into int8 words. This one looks
/// them up as unsigned values, so that a whole word can be shifted with no carry between bytes.
class ShiftingExpander {
 public:
  struct Shifts {
    U32 count;
    U32 offset;
  };

  TILEFOLD_INLINE explicit ShiftingExpander(bool folded) : mask_(folded ? max_table_shift : 0) {}

  TILEFOLD_INLINE Shifts shifts(const std::uint8_t* scale_bytes) const {
    const U32 count = as<U32>(load_widened<std::uint8_t>(scale_bytes)) >> 4 & mask_;
    return {count, 0x80808080U - (splat(0x0c0c0c0cU) << count)};
  }

  TILEFOLD_INLINE U32 operator()(U32 words, const Shifts& shifts) const {
    return (look_up(raised_e2m1, words & 0x0f0f0f0fU) << shifts.count) + shifts.offset;
  }

 private:
  std::uint32_t mask_;
};

}  // namespace tilefold::detail::TILEFOLD_ISA
