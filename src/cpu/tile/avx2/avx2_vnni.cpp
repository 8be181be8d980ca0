// AVX2 with AVX-VNNI.
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA avx2_vnni
#define TILEFOLD_LANES 8
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c")

#include "cpu/tile/avx2/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/avx2/vnni_dot.hpp"
#include "cpu/tile/table.hpp"

namespace tilefold::detail::avx2_vnni {

constexpr Kernels table =
    make_kernels(int8_engine<IntegerDot, 6>(64), mxfp4_engine<IntegerDot, 6>(64),
                 float_engine<6>(16), float_engine<6>(16), avx2_scaled);

}  // namespace tilefold::detail::avx2_vnni

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const Kernels avx2_vnni_kernels = avx2_vnni::table;
}
