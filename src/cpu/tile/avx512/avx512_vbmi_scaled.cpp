// The readers that gain from VBMI. All the rest is that of avx512_scaled.cpp.
#include "cpu/scaled_tiles.hpp"
#include "cpu/tile/target.hpp"
#include "formats/grids.hpp"

#define TILEFOLD_ISA avx512_vbmi
#define TILEFOLD_LANES 16
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")

#include "cpu/tile/avx512/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/avx512/permuting_look_ups.hpp"
// These build on the look-ups.
#include "cpu/tile/scaled/table.hpp"

namespace tilefold::detail::avx512_vbmi {

template <int Largest, int Offset, Index Words>
using Dots = VnniStepDot<IntegerDot, Words, Words == digit_words ? 100 : 84>;

constexpr ScaledTable scaled_table = make_scaled<Dots, Compiles::look_ups>();

}  // namespace tilefold::detail::avx512_vbmi

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const ScaledTable avx512_vbmi_scaled = avx512_vbmi::scaled_table;
}
