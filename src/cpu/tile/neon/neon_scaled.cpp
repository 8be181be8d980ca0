// The scaled tiles for NEON.
#include <arm_neon.h>

#include "cpu/scaled_tiles.hpp"
#include "cpu/tile/target.hpp"
#include "formats/grids.hpp"

#define TILEFOLD_ISA neon
#define TILEFOLD_LANES 4
#ifdef __clang__
TILEFOLD_TARGET_BEGIN("dotprod")
#else
TILEFOLD_TARGET_BEGIN("arch=armv8.2-a+dotprod")
#endif

#include "cpu/tile/neon/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/blocks/look_ups.hpp"
// These build on the look-ups.
#include "cpu/tile/neon/dots.hpp"
#include "cpu/tile/scaled/table.hpp"

namespace tilefold::detail::neon {

template <Dot D, Index Words, Index Rate, int Removed = 0>
struct NeonStepDot : StepDot<D, Words, Rate, Removed> {
  static constexpr Index direct_rows = 2;
};

template <int Largest, int Offset, Index Words>
using Dots = std::conditional_t<Largest <= 127, NeonStepDot<SmallDot, Words, 24>,
                                NeonStepDot<SignedDot, Words, 20, weight_offset>>;

constexpr ScaledTable scaled_table = make_scaled<Dots>();

}  // namespace tilefold::detail::neon

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const ScaledTable neon_scaled = neon::scaled_table;
}
