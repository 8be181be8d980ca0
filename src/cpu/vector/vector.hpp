// The thin vector types: the compiler's own, TILEFOLD_LANES lanes of 32 bits wide. Operators and
// `?:` work lane by lane. Like all code compiled per instruction set, they live in the namespace
// TILEFOLD_ISA.
#pragma once

#include "cpu/tile/target.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

inline constexpr Index lanes = TILEFOLD_LANES;
inline constexpr Index vector_bytes = 4 * lanes;
inline constexpr Index panel_vectors = panel_width / lanes;

using F32 [[gnu::vector_size(vector_bytes)]] = float;
using I32 [[gnu::vector_size(vector_bytes)]] = std::int32_t;
using U32 [[gnu::vector_size(vector_bytes)]] = std::uint32_t;
using I16 [[gnu::vector_size(vector_bytes)]] = std::int16_t;
using U16 [[gnu::vector_size(vector_bytes)]] = std::uint16_t;
using U8 [[gnu::vector_size(vector_bytes)]] = std::uint8_t;
using F64 [[gnu::vector_size(vector_bytes)]] = double;
using HalfF32 [[gnu::vector_size(vector_bytes / 2)]] = float;
using HalfI16 [[gnu::vector_size(vector_bytes / 2)]] = std::int16_t;
using HalfU16 [[gnu::vector_size(vector_bytes / 2)]] = std::uint16_t;

template <typename To, typename From>
TILEFOLD_INLINE To as(From value) {
  return __builtin_bit_cast(To, value);
}

template <typename Vector>
TILEFOLD_INLINE Vector load(const void* from) {
  Vector value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <typename Vector>
TILEFOLD_INLINE void store(void* to, Vector value) {
  __builtin_memcpy(to, &value, sizeof value);
}

TILEFOLD_INLINE F32 splat(float value) { return value - F32{}; }
TILEFOLD_INLINE I32 splat(std::int32_t value) { return value + I32{}; }
TILEFOLD_INLINE U32 splat(std::uint32_t value) { return value + U32{}; }

/// `min` and `max` return their second argument if either is NaN.
template <typename Vector>
TILEFOLD_INLINE Vector min(Vector a, Vector b) {
  return a < b ? a : b;
}

template <typename Vector>
TILEFOLD_INLINE Vector max(Vector a, Vector b) {
  return a > b ? a : b;
}

/// As integers, these order like the magnitudes, with Inf and then NaN on top.
TILEFOLD_INLINE I32 magnitude_bits(F32 x) { return as<I32>(x) & 0x7fffffff; }
TILEFOLD_INLINE F32 magnitude(F32 x) { return as<F32>(magnitude_bits(x)); }

TILEFOLD_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

/// Adding this to a magnitude below 2^22 rounds it to an integer, held in the low bits of the sum.
inline constexpr float integer_rounder = 0x1.8p23F;

/// Byte `index` of each lane, with its sign.
TILEFOLD_INLINE I32 signed_byte(U32 words, Index index) {
  return as<I32>(words << std::uint32_t(24 - 8 * index)) >> 24;
}

/// Lane i of the result is lane `Pick(i)` of `a` and `b` laid end to end. Floats have the
/// cheaper shuffles on x86.
template <auto Pick, std::size_t... Lane>
TILEFOLD_INLINE F32 shuffle(F32 a, F32 b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick(Lane)...);
#else
  return __builtin_shuffle(a, b, U32{std::integral_constant<Word, Pick(Lane)>::value...});
#endif
}

template <auto Pick, typename Vector>
TILEFOLD_INLINE Vector shuffle(Vector a, Vector b) {
  return as<Vector>(shuffle<Pick>(as<F32>(a), as<F32>(b), std::make_index_sequence<lanes>{}));
}

constexpr Word even_lanes(std::size_t i) { return 2 * i; }
constexpr Word odd_lanes(std::size_t i) { return 2 * i + 1; }
constexpr Word zip_low(std::size_t i) { return i / 2 + i % 2 * lanes; }
constexpr Word zip_high(std::size_t i) { return zip_low(i) + lanes / 2; }

template <std::size_t... Lane>
TILEFOLD_INLINE I32 lane_numbers(std::index_sequence<Lane...>) {
  return I32{std::int32_t{Lane}...};
}

/// `x` with zeros from lane `count` on.
TILEFOLD_INLINE F32 first_lanes(F32 x, Index count) {
  return lane_numbers(std::make_index_sequence<lanes>{}) < std::int32_t(count) ? x : F32{};
}

template <Word Distance>
constexpr Word lane_across(std::size_t i) {
  return i ^ Distance;
}

/// Combines the lanes whose numbers are equal modulo `Least`.
template <Word Least = 1, Word Distance = lanes / 2, typename Vector, typename Combine>
TILEFOLD_INLINE Vector fold_lanes(Vector x, const Combine& combine) {
  x = combine(x, shuffle<lane_across<Distance>>(x, x));
  if constexpr (Distance > Least) x = fold_lanes<Least, Distance / 2>(x, combine);
  return x;
}

template <typename Vector>
TILEFOLD_INLINE auto largest_lane(Vector x) {
  return fold_lanes(x, [](Vector a, Vector b) TILEFOLD_LAMBDA { return max(a, b); })[0];
}

/// Zips lanes within each four, which is a cheap shuffle, or zips whole fours.
template <Word High>
constexpr Word zip_within_fours(std::size_t i) {
  return i / 4 * 4 + High * 2 + i % 4 / 2 + i % 2 * lanes;
}
template <Word High>
constexpr Word zip_fours(std::size_t i) {
  return High * lanes / 2 + i / 8 * 4 + i % 4 + i / 4 % 2 * lanes;
}

/// Transposes `Count` vectors that lie `stride` apart, in the units that the shuffles zip.
template <Index Count, auto Low, auto High>
TILEFOLD_INLINE void transpose_by_zipping(U32* rows, Index stride) {
  TILEFOLD_UNROLL
  for (Index width = Count; width > 1; width /= 2) {
    U32 zipped[Count];
    TILEFOLD_UNROLL
    for (Index i = 0; i < Count / 2; ++i) {
      zipped[2 * i] = shuffle<Low>(rows[i * stride], rows[(i + Count / 2) * stride]);
      zipped[2 * i + 1] = shuffle<High>(rows[i * stride], rows[(i + Count / 2) * stride]);
    }
    TILEFOLD_UNROLL
    for (Index i = 0; i < Count; ++i) rows[i * stride] = zipped[i];
  }
}

/// Transposes `lanes` vectors in place.
TILEFOLD_INLINE void transpose(U32* rows) {
  TILEFOLD_UNROLL
  for (Index i = 0; i < lanes; i += 4) {
    transpose_by_zipping<4, zip_within_fours<0>, zip_within_fours<1>>(rows + i, 1);
  }
  TILEFOLD_UNROLL
  for (Index i = 0; i < 4; ++i) {
    transpose_by_zipping<lanes / 4, zip_fours<0>, zip_fours<1>>(rows + i, 4);
  }
}

/// Keeps the compiler from holding copies of memory in registers, which it would then spill.
TILEFOLD_INLINE void forget_memory() { asm volatile("" ::: "memory"); }

/// Hides how a value came about. The compiler then neither rewrites the arithmetic on it, nor keeps
/// the results of that arithmetic in registers, which it would spill.
template <typename T>
TILEFOLD_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

/// Computes a vector here and now. On x86, GCC would rather load it again for each use,
/// and finish one chain of operations before it begins the next.
template <typename Vector>
TILEFOLD_INLINE Vector in_its_turn(Vector x) {
#ifdef __x86_64__
  asm volatile("" : "+v"(x));
#endif
  return x;
}

/// Into L1: with the hint for L2, Zen 5 takes up to a quarter longer over few rows.
TILEFOLD_INLINE void prefetch(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie outside any object.
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

/// For what is needed much later, and would only crowd L1 until then.
TILEFOLD_INLINE void prefetch_to_l2(std::uintptr_t address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

}  // namespace tilefold::detail::TILEFOLD_ISA
