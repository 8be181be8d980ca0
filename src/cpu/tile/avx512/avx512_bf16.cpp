// AVX-512 with VNNI, VBMI and BF16.
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA avx512_bf16
#define TILEFOLD_LANES 16
TILEFOLD_TARGET_BEGIN(
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512bf16")

#include "cpu/tile/avx512/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/avx512/fp8_reader.hpp"
#include "cpu/tile/avx512/permuting_expander.hpp"
#include "cpu/tile/table.hpp"

namespace tilefold::detail::avx512_bf16 {

struct Bfloat16Dot : WholeWordDot<F32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(a));
    return sum;
  }
};

using Expander = PermutingExpander;

constexpr Kernels table = make_kernels(
    int8_engine<IntegerDot, 12>(128), mxfp4_engine<IntegerDot, 12, Expander>(128),
    float_engine<12, Bfloat16Dot, Format::bfloat16, Expander, PermutingFp8Reader, 48>(64),
    float_engine<12, Float32Dot, Format::float32, Expander>(32), avx512_scaled);

}  // namespace tilefold::detail::avx512_bf16

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const Kernels avx512_bf16_kernels = avx512_bf16::table;
}
