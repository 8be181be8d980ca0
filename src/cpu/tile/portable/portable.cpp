// Plain C++, for any processor.
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA portable
#define TILEFOLD_LANES 4

#include "cpu/tile/portable/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/table.hpp"

namespace tilefold::detail::portable {

constexpr Kernels table =
    make_kernels(int8_engine<IntegerDot, 4>(6), mxfp4_engine<IntegerDot, 4>(6), float_engine<4>(4),
                 float_engine<4>(4), portable_scaled);

}  // namespace tilefold::detail::portable

namespace tilefold::detail {
extern const Kernels portable_kernels = portable::table;
}
