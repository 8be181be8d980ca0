// AMX-INT8. Everything else of this instruction set is that of avx512_bf16.
#include "cpu/amx_tiles.hpp"
#include "cpu/tile/amx/system.hpp"
#include "cpu/tile/target.hpp"

#define TILEFOLD_ISA amx
#define TILEFOLD_LANES 16
TILEFOLD_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,avx512vbmi")

#include "cpu/tile/avx512/primitives.hpp"
// These build on the primitives.
#include "cpu/tile/amx/tile.hpp"
#include "cpu/tile/avx512/permuting_expander.hpp"

namespace tilefold::detail::amx {

/// In assembly, because GCC 12's intrinsics do not say which memory they read.
struct Instructions {
  TILEFOLD_INLINE static void load_config(const AmxConfig& config) {
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  TILEFOLD_INLINE static void store_config(AmxConfig& config) {
    asm volatile("sttilecfg %0" : "=m"(config));
  }
  TILEFOLD_INLINE static void release() { asm volatile("tilerelease"); }

  template <int To>
  TILEFOLD_INLINE static void load(const void* from, Index stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
  }
  template <int To>
  TILEFOLD_INLINE static void stream(const Word* from, Index stride) {
    asm volatile("tileloaddt1 (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(To) : "memory");
  }
  template <int From>
  TILEFOLD_INLINE static void store(void* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" : : "r"(to), "r"(stride), "i"(From) : "memory");
  }
  template <int Sums, int A, int W>
  TILEFOLD_INLINE static void multiply() {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(W));
  }
  template <int Sums, int A, int W>
  TILEFOLD_INLINE static void multiply_signed() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(W));
  }
  template <int Sums, int A, int W>
  TILEFOLD_INLINE static void multiply_pairs() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(W));
  }
  template <int Sums>
  TILEFOLD_INLINE static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Sums));
  }
};

constexpr AmxTable table = make_amx<Instructions, IntegerDot, PermutingExpander>(is_amx_permitted);

}  // namespace tilefold::detail::amx

TILEFOLD_TARGET_END

namespace tilefold::detail {
extern const AmxTable amx_table = amx::table;
}
