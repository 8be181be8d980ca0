#include "cpu/attention/kernels.hpp"

namespace tilefold::detail {

// Each is defined by its own file under isa/.
extern const AttentionKernels portable_attention, avx2_attention, avx512_attention, neon_attention;

const AttentionKernels& attention_kernels([[maybe_unused]] Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::avx2 || isa == Isa::avx2_vnni) return avx2_attention;
#ifndef TILEFOLD_AVX2_ONLY
  if (isa == Isa::avx512 || isa == Isa::avx512_vbmi || isa == Isa::avx512_bf16 || isa == Isa::amx) {
    return avx512_attention;
  }
#endif
#elif defined(__aarch64__)
  if (isa == Isa::neon) return neon_attention;
#endif
  return portable_attention;
}

}  // namespace tilefold::detail
