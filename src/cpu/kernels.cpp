#include "cpu/kernels.hpp"

#include <atomic>

#include "cpu/amx_tiles.hpp"

#ifdef __x86_64__
#include <cpuid.h>

#include "cpu/tile/amx/system.hpp"
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tilefold::detail {

// Each is defined by its own file under tile/.
extern const Kernels portable_kernels, avx2_kernels, avx2_vnni_kernels, avx512_kernels,
    avx512_bf16_kernels, neon_kernels;
extern const AmxTable amx_table;

namespace {

std::atomic<const Kernels*> amx_substitute = nullptr;

#ifdef __x86_64__

/// `__builtin_cpu_supports` also checks that the system saves the registers, but older compilers do
/// not know these features by name.
struct Features {
  bool f16c = false;
  bool avx_vnni = false;

  Features() {
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
    avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & 1U << 4) != 0;
  }
};

/// `Base` with the scaled tiles of two instruction sets, and with any matrix unit.
template <const Kernels& Base, const ScaledTable& Simpler, const ScaledTable& Richer,
          const AmxTable* Amx = nullptr>
const Kernels* combined() {
  static const ScaledTable scaled = Simpler.with(Richer);
  static const Kernels kernels = [] {
    Kernels all = Base;
    all.scaled = &scaled;
    all.amx = Amx;
    return all;
  }();
  return &kernels;
}

const Kernels* find_vector_kernels(Isa isa) {
  static const Features features;
  __builtin_cpu_init();
  const bool avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && features.f16c;
  if (isa == Isa::avx2 && avx2) return &avx2_kernels;
#ifndef TILEFOLD_AVX2_ONLY
  static const bool amx = has_amx();
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni");
  const bool vbmi = __builtin_cpu_supports("avx512vbmi");
  const bool bf16 = vbmi && __builtin_cpu_supports("avx512bf16");
  if (isa == Isa::avx2_vnni && avx2 && features.avx_vnni) {
    return combined<avx2_vnni_kernels, avx2_scaled, avx2_vnni_scaled>();
  }
  if (isa == Isa::avx512 && avx512) return &avx512_kernels;
  if (isa == Isa::avx512_vbmi && avx512 && vbmi) {
    return combined<avx512_kernels, avx512_scaled, avx512_vbmi_scaled>();
  }
  if (isa == Isa::avx512_bf16 && avx512 && bf16) {
    return combined<avx512_bf16_kernels, avx512_scaled, avx512_vbmi_scaled>();
  }
  if (isa == Isa::amx && avx512 && bf16 && amx) {
    return combined<avx512_bf16_kernels, avx512_scaled, avx512_vbmi_scaled, &amx_table>();
  }
#endif
  return nullptr;
}

#elif defined(__aarch64__) && defined(__linux__)

const Kernels* find_vector_kernels(Isa isa) {
  return isa == Isa::neon && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 ? &neon_kernels : nullptr;
}

#else

const Kernels* find_vector_kernels(Isa) { return nullptr; }

#endif

}  // namespace

ScaledTable ScaledTable::with(const ScaledTable& richer) const {
  const auto replace = [](ScaledTiles& tiles, ScaledTiles better) {
    if (better.rows == 0) return;
    if (better.expand == nullptr) better.expand = tiles.expand;
    if (better.multiply[0] == nullptr) better.multiply = tiles.multiply;
    tiles = better;
  };
  ScaledTable table = *this;
  for (std::size_t i = 0; i < by_format.size(); ++i)
    replace(table.by_format[i], richer.by_format[i]);
  replace(table.short_int8, richer.short_int8);
  return table;
}

void substitute_amx(const Kernels* kernels) { amx_substitute = kernels; }

const Kernels* find_kernels(Isa isa) {
  if (isa == Isa::amx && amx_substitute != nullptr) return amx_substitute;
  return isa == Isa::portable ? &portable_kernels : find_vector_kernels(isa);
}

}  // namespace tilefold::detail
