// The scaled tiles for AVX2 with AVX-VNNI. All but the products are those of avx2_scaled.cpp.
#include "cpu/scaled_tiles.hpp"
#include "cpu/tile/target.hpp"
#include "formats/grids.hpp"

#define TILEFOLD_ISA avx2_vnni
#define TILEFOLD_LANES 8
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c")

#include "cpu/tile/avx2/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/blocks/look_ups.hpp"
// These build on the look-ups.
#include "cpu/tile/avx2/vnni_dot.hpp"
#include "cpu/tile/scaled/table.hpp"

namespace tilefold::detail::avx2_vnni {

template <int Largest, int Offset, Index Words>
using Dots = VnniStepDot<IntegerDot, Words, Words == digit_words ? 50 : 42>;

constexpr ScaledTable scaled_table = make_scaled<Dots, Compiles::products>();

}  // namespace tilefold::detail::avx2_vnni

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const ScaledTable avx2_vnni_scaled = avx2_vnni::scaled_table;
}
