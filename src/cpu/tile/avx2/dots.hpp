// Exact dot products of bytes without VNNI.
//
// `vpmaddubsw` saturates if two neighbouring products add up to more than 16 bits. Whatever the
// weights are, that cannot happen while the two activations add up to at most 128 in magnitude, as
// nearly all real pairs do. Any other pair, and any value beyond 8 bits, is written as three digits
// of at most 64:
//
//   value = low + 2^7 * middle + 2^14 * top
//
// The tile multiplies the low digits, and the sparse pass the others.
#pragma once

#include "cpu/tile/dot.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// In assembly, because compilers regroup the additions and then run out of registers.
struct BoundedDot : WholeWordDot<U32> {
  TILEFOLD_INLINE static Sum add(Sum sum, U32 w, U32 a) {
    U32 products;
    asm("vpmaddubsw %[a], %[w], %[products]\n\t"
        "vpmaddwd %[ones], %[products], %[products]\n\t"
        "vpaddd %[products], %[sum], %[sum]"
        : [sum] "+x"(sum), [products] "=&x"(products)
        : [w] "x"(w), [a] "x"(a), [ones] "x"(splat(0x00010001U)));
    return sum;
  }
};

/// The middle digits of a block, and then the top ones.
inline constexpr Index bounded_wide_words = 2 * digit_words;

inline bool split_bounded(const void* values, Index blocks, Word* low, Word* high) {
  const auto beyond = [](I16 x, std::int16_t limit) {
    return as<I16>(_mm256_abs_epi16(as<__m256i>(x))) > limit;
  };
  const auto carry = [](I16 x) { return (x + 64) >> 7; };
  I16 any{};
  for (Index block = 0; block < blocks; ++block, high += bounded_wide_words) {
    I16 digits[3][2];
    TILEFOLD_UNROLL
    for (Index half = 0; half < 2; ++half) {
      const I16 x = load<I16>(static_cast<const I16*>(values) + 2 * block + half);
      const U16 pair_sums = as<U16>(x) + as<U16>(as<U32>(x) >> 16 | as<U32>(x) << 16);
      const I16 saturates = beyond(as<I16>(pair_sums), 128);
      const I16 unsafe = as<I16>(as<I32>(beyond(x, 127) | saturates) != 0);
      const I16 rest = carry(x) & unsafe;
      digits[0][half] = x - rest * 128;
      digits[1][half] = rest - carry(rest) * 128;
      digits[2][half] = carry(rest);
      any |= rest;
    }
    Word* const places[3] = {low + block * digit_words, high, high + digit_words};
    TILEFOLD_UNROLL
    for (Index i = 0; i < 3; ++i) {
      const __m256i bytes =
          _mm256_packs_epi16(as<__m256i>(digits[i][0]), as<__m256i>(digits[i][1]));
      store(places[i], _mm256_permute4x64_epi64(bytes, 0xd8));
    }
  }
  return nonzero_lanes(as<U32>(any)) != 0;
}

/// Two sums of 16 bits in each lane, which may wrap on the way. In assembly, like BoundedDot.
struct PairDot : WholeWordDot<U16> {
  TILEFOLD_INLINE static Sum multiply(U32 w, U32 a) {
    U16 products;
    asm volatile("vpmaddubsw %2, %1, %0" : "=x"(products) : "x"(w), "x"(a));
    return products;
  }
  TILEFOLD_INLINE static Sum accumulate(Sum sum, U16 products) {
    asm volatile("vpaddw %1, %0, %0" : "+x"(sum) : "x"(products));
    return sum;
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
