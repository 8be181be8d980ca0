// AVX2 with AVX-VNNI.
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA avx2_vnni
#define TILEFOLD_LANES 8
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c")

#include "cpu/tile/avx2/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/table.hpp"

namespace tilefold::detail::avx2_vnni {

/// In assembly, because GCC copies the sums between registers around the intrinsic.
struct IntegerDot : WholeWordDot<U32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(a));
    return sum;
  }
};

constexpr Kernels table =
    make_kernels(int8_engine<IntegerDot, 6>(64), mxfp4_engine<IntegerDot, 6>(64),
                 float_engine<6>(16), float_engine<6>(16));

}  // namespace tilefold::detail::avx2_vnni

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const Kernels avx2_vnni_kernels = avx2_vnni::table;
}
