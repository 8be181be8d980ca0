// The primitives on 512 bits. See ../portable/primitives.hpp for what each must do.
#pragma once

#include "cpu/tile/dot.hpp"
#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

constexpr Index tile_vectors(Index /*rows*/) { return 2; }

template <typename T>
TILEFOLD_INLINE I32 load_widened(const void* from) {
  if constexpr (sizeof(T) == 1) {
    const auto x = load<__m128i>(from);
    return as<I32>(std::is_signed_v<T> ? _mm512_cvtepi8_epi32(x) : _mm512_cvtepu8_epi32(x));
  } else {
    const auto x = load<__m256i>(from);
    return as<I32>(std::is_signed_v<T> ? _mm512_cvtepi16_epi32(x) : _mm512_cvtepu16_epi32(x));
  }
}

/// Transposes the words within each 128 bits of four vectors.
TILEFOLD_INLINE void transpose_quarters(__m512i* x) {
  const __m512i low[2] = {_mm512_unpacklo_epi32(x[0], x[1]), _mm512_unpacklo_epi32(x[2], x[3])};
  const __m512i high[2] = {_mm512_unpackhi_epi32(x[0], x[1]), _mm512_unpackhi_epi32(x[2], x[3])};
  x[0] = _mm512_unpacklo_epi64(low[0], low[1]);
  x[1] = _mm512_unpackhi_epi64(low[0], low[1]);
  x[2] = _mm512_unpacklo_epi64(high[0], high[1]);
  x[3] = _mm512_unpackhi_epi64(high[0], high[1]);
}

/// The loads do part of the transposing, because inserting from memory needs no shuffle unit.
template <Index Count, typename Row>
TILEFOLD_INLINE void load_transposed(const Row& row, U32* out) {
  __m512i x[Count];
  if constexpr (Count == 4) {
    TILEFOLD_UNROLL
    for (Index i = 0; i < 4; ++i) {
      x[i] = _mm512_castsi128_si512(load<__m128i>(row(i)));
      x[i] = _mm512_inserti32x4(x[i], load<__m128i>(row(i + 4)), 1);
      x[i] = _mm512_inserti32x4(x[i], load<__m128i>(row(i + 8)), 2);
      x[i] = _mm512_inserti32x4(x[i], load<__m128i>(row(i + 12)), 3);
    }
    transpose_quarters(x);
    TILEFOLD_UNROLL
    for (Index i = 0; i < 4; ++i) out[i] = as<U32>(x[i]);
  } else {
    TILEFOLD_UNROLL
    for (Index i = 0; i < 8; ++i) {
      const Index lane = i / 4 * 8 + i % 4;
      x[i] = _mm512_inserti64x4(_mm512_castsi256_si512(load<__m256i>(row(lane))),
                                load<__m256i>(row(lane + 4)), 1);
    }
    transpose_quarters(x);
    transpose_quarters(x + 4);
    TILEFOLD_UNROLL
    for (Index i = 0; i < 4; ++i) {
      out[i] = as<U32>(_mm512_shuffle_i32x4(x[i], x[i + 4], 0x88));
      out[i + 4] = as<U32>(_mm512_shuffle_i32x4(x[i], x[i + 4], 0xdd));
    }
  }
}

template <typename T>
TILEFOLD_INLINE void store_narrowed(void* to, I32 x) {
  if constexpr (sizeof(T) == 1) {
    store(to, _mm512_cvtepi32_epi8(as<__m512i>(x)));
  } else {
    store(to, _mm512_cvtepi32_epi16(as<__m512i>(x)));
  }
}

TILEFOLD_INLINE void store_low_bytes(void* to, U16 x) {
  store(to, _mm512_cvtepi16_epi8(as<__m512i>(x)));
}

TILEFOLD_INLINE U16 join_halves(U32 a, U32 b) {
  const __m512i joined = _mm512_packus_epi32(as<__m512i>(a), as<__m512i>(b));
  return as<U16>(_mm512_permutexvar_epi64(_mm512_set_epi64(7, 5, 3, 1, 6, 4, 2, 0), joined));
}

TILEFOLD_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return as<U16>(_mm512_subs_epu16(as<__m512i>(a), as<__m512i>(b)));
}

TILEFOLD_INLINE F32 load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

TILEFOLD_INLINE void store_float16(void* to, F32 x) {
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

TILEFOLD_INLINE F64 load_doubles(const float* from) { return _mm512_cvtps_pd(load<__m256>(from)); }

TILEFOLD_INLINE F64 load_doubles(const std::int32_t* from) {
  return _mm512_cvtepi32_pd(load<__m256i>(from));
}

TILEFOLD_INLINE unsigned nonzero_lanes(U32 x) {
  return _mm512_test_epi32_mask(as<__m512i>(x), as<__m512i>(x));
}

TILEFOLD_INLINE U32 look_up(const std::uint8_t* table, U32 indices) {
  const __m512i entries = _mm512_broadcast_i32x4(load<__m128i>(table));
  return as<U32>(_mm512_shuffle_epi8(entries, as<__m512i>(indices)));
}

TILEFOLD_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
TILEFOLD_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) { return multiply_add(a, b, c); }
TILEFOLD_INLINE F64 multiply_add(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }

/// In assembly, because GCC copies the sums between registers around the intrinsic.
struct IntegerDot : WholeWordDot<U32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(a));
    return sum;
  }

  /// The same for one word of activations, which the instruction loads.
  TILEFOLD_INLINE static Sum add_broadcast(Sum sum, U32 w, const Word& a) {
    asm("vpdpbusd %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(w), "m"(a));
    return sum;
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
