// Attention with AVX-512.
#include "cpu/attention/kernels.hpp"
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA attention_avx512
#define TILEFOLD_LANES 16
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")

#include "cpu/tile/avx512/primitives.hpp"
// This builds on the primitives.
#include "cpu/attention/table.hpp"

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const AttentionKernels avx512_attention = attention_avx512::table;
}
