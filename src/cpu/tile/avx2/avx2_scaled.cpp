// The scaled tiles for AVX2 without VNNI.
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA avx2
#define TILEFOLD_LANES 8
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c")

#include "cpu/tile/avx2/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/avx2/step_dots.hpp"
#include "cpu/tile/scaled/table.hpp"

namespace tilefold::detail::avx2 {

template <int Bits, Index Words>
using Dots = std::conditional_t<
    Bits == 8, BoundedStepDot,
    std::conditional_t<(Words << Bits) <= 128, NibbleStepDot, CenteredStepDot<Bits, Words>>>;

template <int Bits, Index Words>
using SignedDots = std::conditional_t<Bits == 8, SignedStepDot, Dots<Bits, Words>>;

constexpr ScaledTable signed_table = make_scaled<SignedDots, 6>();
constexpr ScaledTable scaled_table = make_scaled<Dots, 6>(&signed_table);

}  // namespace tilefold::detail::avx2

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const ScaledTable avx2_scaled = avx2::scaled_table;
}
