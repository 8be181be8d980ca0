// Attention in plain C++.
#include "cpu/attention/kernels.hpp"
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA attention_portable
#define TILEFOLD_LANES 4

#include "cpu/tile/portable/primitives.hpp"
// This builds on the primitives.
#include "cpu/attention/table.hpp"

namespace tilefold::detail {
extern const AttentionKernels portable_attention = attention_portable::table;
}
