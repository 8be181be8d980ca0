// AVX-512 with VNNI.
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA avx512
#define TILEFOLD_LANES 16
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

#include "cpu/tile/avx512/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/table.hpp"

namespace tilefold::detail::avx512 {

constexpr Kernels table =
    make_kernels(int8_engine<IntegerDot, 12>(128), mxfp4_engine<IntegerDot, 12>(128),
                 float_engine<12>(32), float_engine<12>(32), avx512_scaled);

}  // namespace tilefold::detail::avx512

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const Kernels avx512_kernels = avx512::table;
}
