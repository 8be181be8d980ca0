// The primitives in plain C++. With ../four_lanes.hpp, this file also documents what every
// instruction set must provide.
#pragma once

#include "cpu/tile/dot.hpp"
#include "cpu/tile/four_lanes.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// How many vectors wide a tile of `rows` rows is. It takes several passes if that is no panel.
constexpr Index tile_vectors(Index rows) { return rows == 1 ? 4 : 2; }

template <typename T>
TILEFOLD_INLINE I32 load_widened(const void* from) {
  const auto values = read<std::array<T, lanes>>(from);
  return I32{values[0], values[1], values[2], values[3]};
}

/// Keeps the low bits of each lane.
template <typename T>
TILEFOLD_INLINE void store_narrowed(void* to, I32 x) {
  write(to, std::array<T, lanes>{T(x[0]), T(x[1]), T(x[2]), T(x[3])});
}

/// The same for lanes of 16 bits.
TILEFOLD_INLINE void store_low_bytes(void* to, U16 x) {
  std::uint8_t bytes[2 * lanes];
  for (Index i = 0; i < 2 * lanes; ++i) bytes[i] = x[i];
  std::memcpy(to, bytes, sizeof bytes);
}

/// The lanes of `a` and then those of `b`, each of which fits 16 bits.
TILEFOLD_INLINE U16 join_halves(U32 a, U32 b) {
  return __builtin_shufflevector(as<U16>(a), as<U16>(b), 0, 2, 4, 6, 8, 10, 12, 14);
}

/// `a - b`, or zero where that would be negative.
TILEFOLD_INLINE U16 subtract_or_zero(U16 a, U16 b) { return max(a, b) - b; }

TILEFOLD_INLINE F32 load_float16(const void* from) {
  const auto codes = read<std::array<std::uint16_t, lanes>>(from);
  F32 x{};
  for (Index i = 0; i < lanes; ++i) x[i] = from_float16(codes[i]);
  return x;
}

TILEFOLD_INLINE void store_float16(void* to, F32 x) {
  std::array<std::uint16_t, lanes> codes{};
  for (Index i = 0; i < lanes; ++i) codes[i] = to_float16(x[i]);
  write(to, codes);
}

/// Half a vector of int32 or float32, as float64.
template <typename T>
TILEFOLD_INLINE F64 load_doubles(const T* from) {
  return F64{double(from[0]), double(from[1])};
}

/// A bit for each lane that is not zero.
TILEFOLD_INLINE unsigned nonzero_lanes(U32 x) {
  unsigned bits = 0;
  for (Index i = 0; i < lanes; ++i) bits |= unsigned{x[i] != 0} << i;
  return bits;
}

/// Replaces each byte, which is below 16, by that entry of `table`.
[[gnu::noinline]] inline U32 look_up(const std::uint8_t* table, U32 indices) {
  std::uint8_t bytes[vector_bytes];
  store(bytes, indices);
  for (std::uint8_t& byte : bytes) byte = table[byte];
  return load<U32>(bytes);
}

/// `a * b + c`, fused where that is faster. So it is for the float tiles, and exact products.
TILEFOLD_INLINE F32 multiply_add(F32 a, F32 b, F32 c) { return a * b + c; }
TILEFOLD_INLINE F64 multiply_add(F64 a, F64 b, F64 c) { return a * b + c; }

/// `a * b + c` with one rounding, on every processor.
TILEFOLD_INLINE F32 fused_multiply_add(F32 a, F32 b, F32 c) {
  for (Index i = 0; i < lanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
}

/// Works on 16 bits, which hold each product.
struct IntegerDot {
  using Sum = U32;
  struct Pairs {
    I16 even;
    I16 odd;
  };

  TILEFOLD_INLINE static Pairs weights(U32 words) {
    return {as<I16>(words) & 0xff, as<I16>(as<U16>(words) >> 8)};
  }
  TILEFOLD_INLINE static Pairs activations(U32 words) {
    return {as<I16>(as<U16>(words) << 8) >> 8, as<I16>(words) >> 8};
  }
  TILEFOLD_INLINE static Sum add(Sum sum, const Pairs& w, const Pairs& a) {
    return sum + add_halves(w.even * a.even) + add_halves(w.odd * a.odd);
  }

 private:
  TILEFOLD_INLINE static U32 add_halves(I16 products) {
    return as<U32>((as<I32>(as<U32>(products) << 16) >> 16) + (as<I32>(products) >> 16));
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
