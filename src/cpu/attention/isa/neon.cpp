// Attention with NEON.
#include <arm_neon.h>

#include "cpu/attention/kernels.hpp"
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA attention_neon
#define TILEFOLD_LANES 4

#include "cpu/tile/neon/primitives.hpp"
// This builds on the primitives.
#include "cpu/attention/table.hpp"

namespace tilefold::detail {
extern const AttentionKernels neon_attention = attention_neon::table;
}
