// The scaled tiles for NEON.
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
#include "cpu/tile/scaled/table.hpp"

namespace tilefold::detail::neon {

template <int Bits, Index Words>
using Dots = std::conditional_t<Bits == 8, StepDot<SignedDot, 4, 20, weight_offset>,
                                StepDot<SmallDot, 4, 24>>;

constexpr ScaledTable scaled_table = make_scaled<Dots, 4>();

}  // namespace tilefold::detail::neon

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const ScaledTable neon_scaled = neon::scaled_table;
}
