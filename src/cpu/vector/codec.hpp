// The element types of formats/codec.hpp, a vector at a time.
#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// The value of a finite code, whatever stands above its sign bit. Read as a normal number, a
/// subnormal code comes out halfway between its value and the smallest normal, which `min` undoes.
template <Format F>
TILEFOLD_INLINE F32 decode_finite(U32 codes) {
  constexpr Minifloat type = element_type(F);
  constexpr float smallest_normal = power_of_two(type.min_exponent);
  const U32 fields = (codes & (type.sign() - 1)) << (23 - type.mantissa_bits);
  const F32 normal = as<F32>(fields + bits_of(smallest_normal / 2));
  const F32 value = min(normal, normal + normal - smallest_normal);
  return as<F32>(as<U32>(value) | (codes << (32 - type.width) & sign_bit));
}

template <Format F>
TILEFOLD_INLINE F32 decode(U32 codes) {
  constexpr Minifloat type = element_type(F);
  const U32 value = as<U32>(decode_finite<F>(codes));
  if constexpr (F == Format::mxfp4) return as<F32>(value);
  const I32 above = as<I32>(codes & (type.sign() - 1)) - std::int32_t{type.largest_code};
  const U32 special = above == (type.has_infinity ? 1 : 0) ? splat(infinity_bits) : splat(nan_bits);
  return as<F32>(above > 0 ? (value & sign_bit) | special : value);
}

TILEFOLD_INLINE F32 decode_scales(const std::uint8_t* from) {
  const I32 bytes = load_widened<std::uint8_t>(from);
  const I32 bits = max(bytes << 23, splat(std::int32_t(bits_of(decode_scale(0)))));
  return as<F32>(bytes == nan_scale ? splat(std::int32_t{nan_bits}) : bits);
}

/// The 2 x `lanes` codes of some MXFP4 bytes, in order.
TILEFOLD_INLINE void load_nibbles(const std::uint8_t* from, U32& first, U32& second) {
  const U32 bytes = as<U32>(load_widened<std::uint8_t>(from));
  first = shuffle<zip_low>(bytes & 15, bytes >> 4);
  second = shuffle<zip_high>(bytes & 15, bytes >> 4);
}

/// Loads a vector from a float format, f8_e4m3 or int8.
template <Format F>
TILEFOLD_INLINE F32 load_as(const void* from) {
  if constexpr (F == Format::bfloat16) {
    return as<F32>(as<U32>(load_widened<std::uint16_t>(from)) << 16);
  } else if constexpr (F == Format::float16) {
    return load_float16(from);
  } else if constexpr (F == Format::f8_e4m3) {
    return decode<Format::fp8_e4m3>(as<U32>(load_widened<std::uint8_t>(from)));
  } else if constexpr (F == Format::int8) {
    return to_float(load_widened<std::int8_t>(from));
  } else {
    return load<F32>(from);
  }
}

/// Rounds to nearest even.
TILEFOLD_INLINE U32 bfloat16_bits(F32 x) {
  const U32 bits = as<U32>(x);
  const U32 rounded = bits + 0x7fff + (bits >> 16 & 1);
  return (magnitude_bits(x) > std::int32_t{infinity_bits} ? splat(nan_bits) : rounded) >> 16;
}

template <Format F>
TILEFOLD_INLINE void store_as(void* to, F32 x) {
  if constexpr (F == Format::bfloat16) {
    store_narrowed<std::uint16_t>(to, as<I32>(bfloat16_bits(x)));
  } else if constexpr (F == Format::float16) {
    store_float16(to, x);
  } else {
    store(to, x);
  }
}

/// Calls `body` with `format` as a compile-time constant. It must be one of those listed.
template <Format First, Format... Others, typename Body>
TILEFOLD_INLINE void with_format(Format format, const Body& body) {
  if constexpr (sizeof...(Others) > 0) {
    if (format != First) return with_format<Others...>(format, body);
  }
  body(std::integral_constant<Format, First>{});
}

template <typename Body>
TILEFOLD_INLINE void with_mx_format(Format format, const Body& body) {
  with_format<Format::mxfp4, Format::mxfp8_e4m3, Format::mxfp8_e5m2>(format, body);
}

}  // namespace tilefold::detail::TILEFOLD_ISA
