// The scaled tiles for any processor.
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA portable
#define TILEFOLD_LANES 4

#include "cpu/tile/portable/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/scaled/table.hpp"

namespace tilefold::detail::portable {

template <int Bits, Index Words>
using Dots = StepDot<IntegerDot, 2, 4>;

constexpr ScaledTable scaled_table = make_scaled<Dots, 1>();

}  // namespace tilefold::detail::portable

namespace tilefold::detail {
extern const ScaledTable portable_scaled = portable::scaled_table;
}
