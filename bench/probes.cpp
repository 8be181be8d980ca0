#include "bench/probes.hpp"

#include <cstring>

// Hides a vector's value from the compiler, which must then compute it and keep it in a register.
// A macro, because the register's width depends on the target of the function that uses it.
#if defined(__x86_64__)
#define TILEFOLD_OPAQUE(vector) asm volatile("" : "+x"(vector))
#elif defined(__aarch64__)
#define TILEFOLD_OPAQUE(vector) asm volatile("" : "+w"(vector))
#else
#define TILEFOLD_OPAQUE(vector) asm volatile("" : "+m"(vector))
#endif

// Defines a probe whose step runs `update` on each chain's `sum`, with operands `a` and `b`.
// NOLINTBEGIN(bugprone-macro-parentheses): `Vector` is a type and `update` a statement
#define TILEFOLD_PROBE(name, Vector, update)                      \
  void name(std::int64_t steps) {                                 \
    Vector a = Vector{} + 3;                                      \
    Vector b = Vector{} + 5;                                      \
    Vector sums[chains] = {};                                     \
    for (std::int64_t step = 0; step < steps; ++step) {           \
      _Pragma("GCC unroll 12") for (int i = 0; i < chains; ++i) { \
        Vector sum = sums[i];                                     \
        TILEFOLD_OPAQUE(a);                                       \
        update;                                                   \
        TILEFOLD_OPAQUE(sum);                                     \
        sums[i] = sum;                                            \
      }                                                           \
    }                                                             \
  }
// NOLINTEND(bugprone-macro-parentheses)

namespace tilefold::bench {
namespace {

constexpr int chains = 12;

using Shorts128 = std::int16_t __attribute__((vector_size(16)));
using Floats128 = float __attribute__((vector_size(16)));
using Bits128 = std::uint64_t __attribute__((vector_size(16)));

/// Operations per step, for an instruction that makes `products` products.
constexpr double operations(int products) { return 2.0 * products * chains; }

/// Reads several streams at once, to keep as many misses in flight as it can.
template <typename Vector, std::size_t Streams, std::size_t Ahead>
[[gnu::always_inline]] inline void read_streams(const std::byte* memory, std::size_t bytes) {
  constexpr std::size_t line = 64;
  const std::size_t length = bytes / Streams;
  Vector all = {};
  for (std::size_t offset = 0; offset < length; offset += line) {
#pragma GCC unroll 16
    for (std::size_t stream = 0; stream < Streams; ++stream) {
      // Each starts some lines further into its share, so that they use different cache sets.
      const std::size_t skew = stream * 9 * line;
      const std::size_t place = offset + skew - (offset + skew >= length ? length : 0);
      const std::byte* at = memory + stream * length + place;
      if (Ahead > 0 && place + Ahead < length) __builtin_prefetch(at + Ahead, 0, 2);
#pragma GCC unroll 4
      for (std::size_t part = 0; part < line; part += sizeof(Vector)) {
        Vector value;
        std::memcpy(&value, at + part, sizeof value);
        all ^= value;
      }
    }
  }
  asm volatile("" : : "m"(all));
}

template <typename Vector>
[[gnu::always_inline]] inline void read_in(Reading way, const std::byte* memory,
                                           std::size_t bytes) {
  if (way == Reading::plain) read_streams<Vector, 4, 0>(memory, bytes);
  if (way == Reading::prefetched) read_streams<Vector, 2, 4096>(memory, bytes);
  if (way == Reading::eight) read_streams<Vector, 8, 1024>(memory, bytes);
  if (way == Reading::sixteen) read_streams<Vector, 16, 512>(memory, bytes);
}

TILEFOLD_PROBE(int8_portable, Shorts128, sum += a * b);
#if defined(__aarch64__)
TILEFOLD_PROBE(float_portable, Floats128,
               asm("fmla %0.4s, %1.4s, %2.4s"
                   : "+w"(sum)
                   : "w"(a), "w"(b)));
#if defined(__clang__)
#define TILEFOLD_DOTPROD "dotprod"
#else
#define TILEFOLD_DOTPROD "arch=armv8.2-a+dotprod"
#endif
__attribute__((target(TILEFOLD_DOTPROD))) TILEFOLD_PROBE(int8_dotprod, Shorts128,
                                                         asm("sdot %0.4s, %1.16b, %2.16b"
                                                             : "+w"(sum)
                                                             : "w"(a), "w"(b)));
#else
TILEFOLD_PROBE(float_portable, Floats128, sum += a * b);
#endif

void read_portable(Reading way, const std::byte* memory, std::size_t bytes) {
  read_in<Bits128>(way, memory, bytes);
}

#if defined(__x86_64__)
using Ints256 = std::int32_t __attribute__((vector_size(32)));
using Ints512 = std::int32_t __attribute__((vector_size(64)));
using Floats256 = float __attribute__((vector_size(32)));
using Floats512 = float __attribute__((vector_size(64)));

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are a type and a literal.
#define TILEFOLD_X86_PROBE(name, features, Vector, instructions)                      \
  __attribute__((target(features))) TILEFOLD_PROBE(name, Vector, {                    \
    Vector scratch;                                                                   \
    asm(instructions : [sum] "+x"(sum), [t] "=&x"(scratch) : [a] "x"(a), [b] "x"(b)); \
  })
// NOLINTEND(bugprone-macro-parentheses)

// Six products and then their six additions. Of the orders tried, this one loses the fewest turns
// of the multipliers to additions that were sent to the same port.
#define TILEFOLD_SIX(multiply, add)                                                               \
  ".irp t, 6, 7, 8, 9, 10, 11\n" multiply " %%ymm14, %%ymm15, %%ymm\\t\n.endr\n" add              \
  " %%ymm6, %%ymm0, %%ymm0\n" add " %%ymm7, %%ymm1, %%ymm1\n" add " %%ymm8, %%ymm2, %%ymm2\n" add \
  " %%ymm9, %%ymm3, %%ymm3\n" add " %%ymm10, %%ymm4, %%ymm4\n" add " %%ymm11, %%ymm5, %%ymm5\n"
#define TILEFOLD_AVX2_LOOP(steps, body)                                                        \
  asm volatile("vzeroall\n.p2align 6\n1:\n" body "dec %0\njnz 1b\nvzeroupper"                  \
               : "+r"(steps)                                                                   \
               :                                                                               \
               : "cc", "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", \
                 "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15")

/// Exact on all of int8, with the operands already widened to 16 bits.
[[gnu::target("avx2")]] void int8_avx2(std::int64_t steps) {
  TILEFOLD_AVX2_LOOP(steps, ".rept 8\n" TILEFOLD_SIX("vpmaddwd", "vpaddd") ".endr\n");
}
constexpr double int8_avx2_operations = 2.0 * 16 * 6 * 8;

/// Exact once the few pairs that could saturate are set aside. It has as many multiplications per
/// product, and half the additions.
[[gnu::target("avx2")]] void bounded_int8_avx2(std::int64_t steps) {
  TILEFOLD_AVX2_LOOP(steps,
                     ".rept 4\n.irp t, 6, 7, 8, 9, 10, 11\n"
                     "vpmaddubsw %%ymm14, %%ymm15, %%ymm\\t\n.endr\n" TILEFOLD_SIX(
                         "vpmaddwd", "vpaddd") ".endr\n");
}

/// Eight steps of 32 products in 16-bit sums, and one to widen them.
[[gnu::target("avx2")]] void narrow_avx2(std::int64_t steps) {
  TILEFOLD_AVX2_LOOP(steps, ".rept 8\n" TILEFOLD_SIX("vpmaddubsw", "vpaddw") ".endr\n" TILEFOLD_SIX(
                                "vpmaddwd", "vpaddd"));
}
constexpr double narrow_avx2_operations = 2.0 * 32 * 6 * 8;

TILEFOLD_X86_PROBE(int8_avx2_vnni, "avx2", Ints256, "%{vex%} vpdpbusd %[b], %[a], %[sum]");
TILEFOLD_X86_PROBE(int8_avx512, "avx512f,avx512vnni", Ints512, "vpdpbusd %[b], %[a], %[sum]");
TILEFOLD_X86_PROBE(float_avx2, "avx2,fma", Floats256, "vfmadd231ps %[b], %[a], %[sum]");
TILEFOLD_X86_PROBE(float_avx512, "avx512f", Floats512, "vfmadd231ps %[b], %[a], %[sum]");
TILEFOLD_X86_PROBE(bfloat16_avx512, "avx512f,avx512bf16", Floats512,
                   "vdpbf16ps %[b], %[a], %[sum]");

[[gnu::target("avx2")]] void read_avx2(Reading way, const std::byte* memory, std::size_t bytes) {
  read_in<Ints256>(way, memory, bytes);
}

[[gnu::target("avx512f")]] void read_avx512(Reading way, const std::byte* memory,
                                            std::size_t bytes) {
  read_in<Ints512>(way, memory, bytes);
}
#endif

}  // namespace

ProbeSet probes_for([[maybe_unused]] Isa isa) {
#if defined(__x86_64__)
  switch (isa) {
    case Isa::avx2:
      return {{int8_avx2, int8_avx2_operations},
              {float_avx2, operations(8)},
              read_avx2,
              {narrow_avx2, narrow_avx2_operations},
              {bounded_int8_avx2, int8_avx2_operations}};
    case Isa::avx2_vnni:
      return {{int8_avx2_vnni, operations(32)}, {float_avx2, operations(8)}, read_avx2};
    case Isa::avx512:
    case Isa::avx512_vbmi:
      return {{int8_avx512, operations(64)}, {float_avx512, operations(16)}, read_avx512};
    case Isa::avx512_bf16:
    case Isa::amx:
      return {{int8_avx512, operations(64)}, {bfloat16_avx512, operations(32)}, read_avx512};
    default:
      break;
  }
#elif defined(__aarch64__)
  if (isa == Isa::neon) {
    return {{int8_dotprod, operations(16)}, {float_portable, operations(4)}, read_portable};
  }
#endif
  return {{int8_portable, operations(8)}, {float_portable, operations(4)}, read_portable};
}

}  // namespace tilefold::bench
