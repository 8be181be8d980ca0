// The scaled tiles for AVX2 without VNNI.
#include "cpu/scaled_tiles.hpp"
#include "cpu/tile/target.hpp"
#include "formats/grids.hpp"

#define TILEFOLD_ISA avx2
#define TILEFOLD_LANES 8
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c")

#include "cpu/tile/avx2/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/blocks/look_ups.hpp"
// These build on the look-ups.
#include "cpu/tile/avx2/step_dots.hpp"
#include "cpu/tile/scaled/table.hpp"

namespace tilefold::detail::avx2 {

constexpr ScaledTable scaled_table = make_scaled<Dots>();

}  // namespace tilefold::detail::avx2

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const ScaledTable avx2_scaled = avx2::scaled_table;
}
