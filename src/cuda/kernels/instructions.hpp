// Kernels are ordinary C++ that both nvcc and the host compiler take, so that tests can run whole
// grids without a GPU. A kernel is a struct of its arguments with
//
//   threads, Shared, blocks()     the launch
//   operator()(block, shared)     the work of block `block.index`
//
// The body is a sequence of phases with barriers between them. Code outside a phase is the same for
// every thread, and writes nothing.
//
//   block.each(f)      calls f(thread) on every thread
//   block.max(f)       the same, and returns the largest of the uint32 results
//   Block::Mma         the sums of a warp's mma.m16n8k32 instructions
//
// This file has the few single instructions that differ between the device and the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>

#include "formats/codec.hpp"
#include "support/arithmetic.hpp"

#ifdef __CUDACC__
#define TILEFOLD_HD __host__ __device__ __forceinline__
#define TILEFOLD_HD_CALL __host__ __device__ __noinline__
#else
#define TILEFOLD_HD inline
#define TILEFOLD_HD_CALL inline
#endif

#ifdef __CUDA_ARCH__
#define TILEFOLD_UNROLLED _Pragma("unroll")
#define TILEFOLD_ROLLED _Pragma("unroll 1")
#else
#define TILEFOLD_UNROLLED
#define TILEFOLD_ROLLED
#endif

namespace tilefold::detail::gpu {

inline constexpr int warp_size = 32;
/// Of the widest load, and of the rows that TMA reads.
inline constexpr Index row_alignment = 16;

struct NoSharedMemory {};

/// What one load or store moves.
template <typename T, int Count>
struct alignas(Count * sizeof(T)) Pack {
  T items[Count];

  TILEFOLD_HD T& operator[](int i) { return items[i]; }
  TILEFOLD_HD const T& operator[](int i) const { return items[i]; }
};

/// Unlike those of the standard library, these take constants by value, as device code must. They
/// return `b` if either is NaN.
template <typename T>
TILEFOLD_HD T lesser(T a, T b) {
  return a < b ? a : b;
}

template <typename T>
TILEFOLD_HD T greater(T a, T b) {
  return a > b ? a : b;
}

TILEFOLD_HD bool is_aligned(const void* address, std::size_t alignment) {
  return reinterpret_cast<std::uintptr_t>(address) % alignment == 0;
}

/// A misaligned access faults on the device, and so it does on the host.
template <typename T>
TILEFOLD_HD T load(const void* address) {
#ifdef __CUDA_ARCH__
  return *static_cast<const T*>(address);
#else
  if (!is_aligned(address, alignof(T))) std::abort();
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
#endif
}

template <typename T>
TILEFOLD_HD void store(void* address, const T& value) {
#ifdef __CUDA_ARCH__
  *static_cast<T*>(address) = value;
#else
  if (!is_aligned(address, alignof(T))) std::abort();
  std::memcpy(address, &value, sizeof value);
#endif
}

/// Stores 8 or 16 bytes of global memory. It is one predicated instruction, where the compiler
/// would branch around all the arithmetic that leads to `value`.
template <int Count>
TILEFOLD_HD void store_if(bool wanted, std::byte* address,
                          const Pack<std::uint32_t, Count>& value) {
#ifdef __CUDA_ARCH__
  if constexpr (Count == 2) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }"
                 :
                 : "r"(int(wanted)), "l"(address), "r"(value[0]), "r"(value[1]));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
        :
        : "r"(int(wanted)), "l"(address), "r"(value[0]), "r"(value[1]), "r"(value[2]),
          "r"(value[3]));
  }
#else
  if (wanted) store(address, value);
#endif
}

/// For a format that the operators refuse before any kernel runs.
[[noreturn]] TILEFOLD_HD void trap() {
#ifdef __CUDA_ARCH__
  __trap();
  __builtin_unreachable();
#else
  std::abort();
#endif
}

/// `cvt.rn`: two floats as bfloat16 or float16, the first in the low half.
template <Format F>
TILEFOLD_HD std::uint32_t round_pair(float low, float high) {
  static_assert(F == Format::bfloat16 || F == Format::float16);
  std::uint32_t pair = 0;
#ifdef __CUDA_ARCH__
  if constexpr (F == Format::bfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
#else
  const auto round = F == Format::bfloat16 ? to_bfloat16 : to_float16;
  pair = std::uint32_t{round(high)} << 16 | round(low);
#endif
  return pair;
}

/// Orders this thread's accesses to global memory, as other blocks see them.
TILEFOLD_HD void fence() {
#ifdef __CUDA_ARCH__
  __threadfence();
#endif
}

/// Adds one atomically, and returns the old count.
TILEFOLD_HD Index take_ticket(Index* counter) {
#ifdef __CUDA_ARCH__
  return atomicAdd(reinterpret_cast<unsigned long long*>(counter), 1);
#else
  return (*counter)++;
#endif
}

/// `dp4a`: `sum` plus the dot product of two words of four int8.
TILEFOLD_HD std::int32_t dot4(std::uint32_t a, std::uint32_t b, std::int32_t sum) {
#ifdef __CUDA_ARCH__
  return __dp4a(int(a), int(b), sum);
#else
  for (int shift = 0; shift < 32; shift += 8) {
    sum += std::int8_t(a >> shift) * std::int8_t(b >> shift);
  }
  return sum;
#endif
}

/// `prmt`: each of the four low nibbles of `selector` picks a byte of `high:low`. A nibble whose
/// top bit is set gives eight copies of that byte's top bit instead. (`__byte_perm` ignores that
/// bit.)
TILEFOLD_HD std::uint32_t permute(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  std::uint32_t result = 0;
#ifdef __CUDA_ARCH__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
#else
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const auto byte = std::int8_t((std::uint64_t{high} << 32 | low) >> (8 * (selector & 7)));
    result |= std::uint32_t(std::uint8_t((selector & 8) != 0 ? byte >> 7 : byte)) << (8 * i);
  }
#endif
  return result;
}

/// One lane's share of the operands of `mma.m16n8k32` on int8. With g = lane / 4 and t = lane % 4:
///
///   a[i]     row g + 8 * (i % 2),  the four k from 4 * t + 16 * (i / 2)
///   b[i]     column g,             the four k from 4 * t + 16 * i
///   sum i    row g + 8 * (i / 2),  column 2 * t + i % 2
struct Fragments {
  std::uint32_t a[4];
  std::uint32_t b[2];
};

}  // namespace tilefold::detail::gpu
