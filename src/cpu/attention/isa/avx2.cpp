// Attention with AVX2.
#include "cpu/attention/kernels.hpp"
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA attention_avx2
#define TILEFOLD_LANES 8
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c")

#include "cpu/tile/avx2/primitives.hpp"
// This builds on the primitives.
#include "cpu/attention/table.hpp"

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const AttentionKernels avx2_attention = attention_avx2::table;
}
