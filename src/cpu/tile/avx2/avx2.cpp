// AVX2 without VNNI.
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA avx2
#define TILEFOLD_LANES 8
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c")

#include "cpu/tile/avx2/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/avx2/int8.hpp"
#include "cpu/tile/avx2/mxfp4.hpp"

namespace tilefold::detail::avx2 {

constexpr Kernels table = make_kernels(bounded_int8_engine, block_mxfp4_engine, float_engine<6>(16),
                                       float_engine<6>(16), avx2_scaled);

}  // namespace tilefold::detail::avx2

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const Kernels avx2_kernels = avx2::table;
}
