// AVX-512 with VNNI, VBMI and BF16.
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA avx512_bf16
#define TILEFOLD_LANES 16
TILEFOLD_TARGET_BEGIN(
    "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi,avx512bf16")

#include "cpu/tile/avx512/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/table.hpp"

namespace tilefold::detail::avx512_bf16 {

struct Bfloat16Dot : WholeWordDot<F32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(a));
    return sum;
  }
};

/// For each shift and nibble, the int8 value plus 128. An unfolded panel's table ignores the shift.
constexpr std::array<std::uint8_t, 64> expansion_table(bool folded) {
  std::array<std::uint8_t, 64> table{};
  for (unsigned i = 0; i < table.size(); ++i) {
    table[i] = weight_offset + doubled_e2m1(i) * (folded ? 1 << (i >> 4) : 1);
  }
  return table;
}

/// Expands and shifts in one look-up, which reads six bits of each byte.
class Expander {
 public:
  using Shifts = U32;

  TILEFOLD_INLINE explicit Expander(bool folded)
      : table_(load<__m512i>(tables[folded ? 1 : 0].data())) {}

  /// Spreads each column's byte over its word.
  TILEFOLD_INLINE Shifts shifts(const std::uint8_t* scale_bytes) const {
    return look_up(scale_bytes,
                   as<U32>(lane_numbers(std::make_index_sequence<lanes>{})) * 0x01010101U);
  }

  TILEFOLD_INLINE U32 operator()(U32 words, Shifts shifts) const {
    constexpr int second_if_third_else_first = 0xd8;
    const __m512i index =
        _mm512_ternarylogic_epi32(as<__m512i>(shifts), as<__m512i>(words), _mm512_set1_epi8(0x0f),
                                  second_if_third_else_first);
    return as<U32>(_mm512_permutexvar_epi8(index, table_));
  }

 private:
  alignas(cache_line) static constexpr std::array<std::array<std::uint8_t, 64>, 2> tables = {
      expansion_table(false), expansion_table(true)};
  __m512i table_;
};

constexpr Kernels table =
    make_kernels(int8_engine<IntegerDot, 12>(128), mxfp4_engine<IntegerDot, 12, Expander>(128),
                 float_engine<12, Bfloat16Dot, Format::bfloat16, Expander>(64),
                 float_engine<12, Float32Dot, Format::float32, Expander>(32), avx512_scaled);

}  // namespace tilefold::detail::avx512_bf16

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const Kernels avx512_bf16_kernels = avx512_bf16::table;
}
