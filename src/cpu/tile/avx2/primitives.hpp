// The primitives on 256 bits. See ../portable/primitives.hpp for what each must do.
#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

constexpr Index tile_vectors(Index rows) { return rows <= 2 ? 4 : 2; }

/// Unsigned bytes times signed bytes, with each two neighbouring products added and saturated.
TILEFOLD_INLINE U16 multiply_pairs(U32 w, U32 a) {
  return as<U16>(_mm256_maddubs_epi16(as<__m256i>(w), as<__m256i>(a)));
}

/// The sum of the two signed halves of each lane, each times its factor.
TILEFOLD_INLINE U32 add_pairs(U16 halves, U32 factors) {
  return as<U32>(_mm256_madd_epi16(as<__m256i>(halves), as<__m256i>(factors)));
}

template <typename T>
TILEFOLD_INLINE I32 load_widened(const void* from) {
  if constexpr (sizeof(T) == 1) {
    const __m128i x = _mm_cvtsi64_si128(load<std::int64_t>(from));
    return as<I32>(std::is_signed_v<T> ? _mm256_cvtepi8_epi32(x) : _mm256_cvtepu8_epi32(x));
  } else {
    const auto x = load<__m128i>(from);
    return as<I32>(std::is_signed_v<T> ? _mm256_cvtepi16_epi32(x) : _mm256_cvtepu16_epi32(x));
  }
}

template <Index Count, typename Row>
TILEFOLD_INLINE void load_transposed(const Row& row, U32* out) {
  TILEFOLD_UNROLL
  for (Index first = 0; first < Count; first += 4) {
    __m256i x[4];
    TILEFOLD_UNROLL
    for (Index i = 0; i < 4; ++i) {
      x[i] = _mm256_set_m128i(load<__m128i>(row(i + 4) + 4 * first),
                              load<__m128i>(row(i) + 4 * first));
    }
    const __m256i low[2] = {_mm256_unpacklo_epi32(x[0], x[1]), _mm256_unpacklo_epi32(x[2], x[3])};
    const __m256i high[2] = {_mm256_unpackhi_epi32(x[0], x[1]), _mm256_unpackhi_epi32(x[2], x[3])};
    out[first] = as<U32>(_mm256_unpacklo_epi64(low[0], low[1]));
    out[first + 1] = as<U32>(_mm256_unpackhi_epi64(low[0], low[1]));
    out[first + 2] = as<U32>(_mm256_unpacklo_epi64(high[0], high[1]));
    out[first + 3] = as<U32>(_mm256_unpackhi_epi64(high[0], high[1]));
  }
}

template <typename T>
TILEFOLD_INLINE void store_narrowed(void* to, I32 x) {
  if constexpr (sizeof(T) == 1) {
    const __m256i gathered = _mm256_shuffle_epi8(as<__m256i>(x), _mm256_set1_epi32(0x0c080400));
    store(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(gathered),
                                                   _mm256_extracti128_si256(gathered, 1))));
  } else {
    const __m256i gathered =
        _mm256_shuffle_epi8(as<__m256i>(x), _mm256_set1_epi64x(0x0d0c090805040100));
    store(to, _mm256_castsi256_si128(_mm256_permute4x64_epi64(gathered, 0x08)));
  }
}

TILEFOLD_INLINE void store_low_bytes(void* to, U16 x) {
  const auto bytes = as<__m256i>(x & 0xff);
  store(to, _mm_packus_epi16(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1)));
}

TILEFOLD_INLINE U16 join_halves(U32 a, U32 b) {
  const __m256i joined = _mm256_packus_epi32(as<__m256i>(a), as<__m256i>(b));
  return as<U16>(_mm256_permute4x64_epi64(joined, 0xd8));
}

TILEFOLD_INLINE U16 subtract_or_zero(U16 a, U16 b) {
  return as<U16>(_mm256_subs_epu16(as<__m256i>(a), as<__m256i>(b)));
}

TILEFOLD_INLINE F32 load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

TILEFOLD_INLINE void store_float16(void* to, F32 x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

TILEFOLD_INLINE F64 load_doubles(const float* from) { return _mm256_cvtps_pd(load<__m128>(from)); }

TILEFOLD_INLINE F64 load_doubles(const std::int32_t* from) {
  return _mm256_cvtepi32_pd(load<__m128i>(from));
}

TILEFOLD_INLINE unsigned nonzero_lanes(U32 x) { return _mm256_movemask_ps(as<__m256>(x != 0)); }

TILEFOLD_INLINE U32 look_up(const std::uint8_t* table, U32 indices) {
  const __m256i entries = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return as<U32>(_mm256_shuffle_epi8(entries, as<__m256i>(indices)));
}

TILEFOLD_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
TILEFOLD_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) { return multiply_add(a, b, c); }
TILEFOLD_INLINE F64 multiply_add(F64 a, F64 b, F64 c) { return _mm256_fmadd_pd(a, b, c); }

}  // namespace tilefold::detail::TILEFOLD_ISA
