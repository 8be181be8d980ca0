// The scaled tiles for any processor.
#include "cpu/scaled_tiles.hpp"
#include "cpu/tile/target.hpp"
#include "formats/grids.hpp"

#define TILEFOLD_ISA portable
#define TILEFOLD_LANES 4

#include "cpu/tile/portable/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/blocks/look_ups.hpp"
// These build on the look-ups.
#include "cpu/tile/scaled/table.hpp"

namespace tilefold::detail::portable {

template <Index Words>
struct ShortTiles : StepDot<IntegerDot, Words, 4> {
  static constexpr Index rows = 2;
  static constexpr Index direct_rows = 0;
};

template <int Largest, int Offset, Index Words>
using Dots = ShortTiles<Words>;

constexpr ScaledTable scaled_table = make_scaled<Dots>();

}  // namespace tilefold::detail::portable

namespace tilefold::detail {
extern const ScaledTable portable_scaled = portable::scaled_table;
}
