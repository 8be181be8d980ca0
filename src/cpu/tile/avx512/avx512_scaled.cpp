// The scaled tiles for AVX-512 with VNNI.
#include "cpu/scaled_tiles.hpp"
#include "cpu/tile/target.hpp"
#include "formats/grids.hpp"

#define TILEFOLD_ISA avx512
#define TILEFOLD_LANES 16
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

#include "cpu/tile/avx512/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/blocks/look_ups.hpp"
// These build on the look-ups.
#include "cpu/tile/scaled/table.hpp"

namespace tilefold::detail::avx512 {

template <int Largest, int Offset, Index Words>
using Dots = VnniStepDot<IntegerDot, Words, Words == digit_words ? 100 : 84>;

constexpr ScaledTable scaled_table = make_scaled<Dots>();

}  // namespace tilefold::detail::avx512

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const ScaledTable avx512_scaled = avx512::scaled_table;
}
