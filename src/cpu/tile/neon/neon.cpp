// NEON with the dot-product extension.
#include <arm_neon.h>

#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA neon
#define TILEFOLD_LANES 4
#ifdef __clang__
TILEFOLD_TARGET_BEGIN("dotprod")
#else
TILEFOLD_TARGET_BEGIN("arch=armv8.2-a+dotprod")
#endif

#include "cpu/tile/neon/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/neon/dots.hpp"
#include "cpu/tile/table.hpp"

namespace tilefold::detail::neon {

constexpr EngineKernels without_offset(EngineKernels engine) {
  engine.form.weight_offset = 0;
  return engine;
}

/// Shifts signed bytes one by one. The compiler cancels its offset against SignedDot's.
class Expander {
 public:
  using Shifts = U32;

  TILEFOLD_INLINE explicit Expander(bool folded)
      : mask_(folded ? max_table_shift * 0x01010101U : 0) {}

  /// Spreads each column's shift over its word.
  TILEFOLD_INLINE Shifts shifts(const std::uint8_t* scale_bytes) const {
    const auto bytes = as<uint8x16_t>(splat(load<Word>(scale_bytes)));
    const auto spread = as<uint8x16_t>(U32{0, 1, 2, 3} * 0x01010101U);
    return as<U32>(vqtbl1q_u8(bytes, spread)) >> 4 & mask_;
  }

  TILEFOLD_INLINE U32 operator()(U32 words, Shifts shifts) const {
    const U32 values = look_up(table.data(), words & 0x0f0f0f0fU);
    return flip_offset(as<U32>(vshlq_u8(as<uint8x16_t>(values), as<int8x16_t>(shifts))));
  }

 private:
  static constexpr auto table = [] {
    std::array<std::uint8_t, 16> values{};
    for (unsigned code = 0; code < values.size(); ++code) values[code] = doubled_e2m1(code);
    return values;
  }();
  Word mask_;
};

constexpr Kernels table = make_kernels(without_offset(int8_engine<SignedDot, 4>(24)),
                                       without_offset(mxfp4_engine<SignedDot, 4, Expander>(24)),
                                       float_engine<4>(8), float_engine<4>(8), neon_scaled);

}  // namespace tilefold::detail::neon

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const Kernels neon_kernels = neon::table;
}
