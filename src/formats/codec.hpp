// The element types, one value at a time. Everything here is constexpr, so that device code can
// share it; the CPU's vector code takes its constants from the same descriptions.
#pragma once

#include <bit>
#include <cstdint>

#include "tilefold/quantize.hpp"

namespace tilefold::detail {

constexpr std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
constexpr float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

inline constexpr std::uint32_t sign_bit = 0x80000000U;
inline constexpr std::uint32_t infinity_bits = 0x7f800000U;
inline constexpr std::uint32_t nan_bits = 0x7fc00000U;

/// 2^exponent, for exponents from -149 to 127.
constexpr float power_of_two(int exponent) {
  return float_of(exponent >= -126 ? std::uint32_t(exponent + 127) << 23 : 1U << (exponent + 149));
}

/// A small floating-point type with subnormals.
struct Minifloat {
  int width;          ///< Bits, with the sign.
  int mantissa_bits;  ///< Stored bits, without the leading one.
  int min_exponent;   ///< Of the smallest normal number.
  float largest;
  std::uint32_t largest_code;  ///< Higher magnitudes are Inf, if there is one, and then NaN.
  bool has_infinity;

  constexpr int max_exponent() const { return int(bits_of(largest) >> 23) - 127; }
  constexpr std::uint32_t sign() const { return 1U << (width - 1); }

  constexpr float decode(std::uint32_t code) const {
    const std::uint32_t magnitude = code & (sign() - 1);
    const std::uint32_t negative = (code & sign()) != 0 ? sign_bit : 0;
    if (magnitude > largest_code) {
      const bool infinite = has_infinity && magnitude == largest_code + 1;
      return float_of(negative | (infinite ? infinity_bits : nan_bits));
    }
    const int field = int(magnitude >> mantissa_bits);
    const int steps_up = field > 0 ? field - 1 : 0;
    const auto units = static_cast<float>(magnitude - (std::uint32_t(steps_up) << mantissa_bits));
    const float unit = power_of_two(min_exponent + steps_up - mantissa_bits);
    return float_of(negative | bits_of(units * unit));
  }

  /// Rounds a finite value to nearest even, and saturates. Adding a large power of two makes the
  /// hardware round at the right bit, and leaves the rounded mantissa in the low bits.
  constexpr std::uint32_t encode(float value) const {
    const std::uint32_t magnitude = bits_of(value) & ~sign_bit;
    const std::uint32_t clamped = magnitude < bits_of(largest) ? magnitude : bits_of(largest);
    const std::uint32_t lowest = bits_of(power_of_two(min_exponent));
    const std::uint32_t binade = (clamped > lowest ? clamped : lowest) & infinity_bits;
    const std::uint32_t rounder = binade + (std::uint32_t(23 - mantissa_bits) << 23);
    const std::uint32_t units = bits_of(float_of(clamped) + float_of(rounder)) - rounder;
    const std::uint32_t negative = (bits_of(value) & sign_bit) != 0 ? sign() : 0;
    return negative | (units + ((binade - lowest) >> (23 - mantissa_bits)));
  }
};

/// The element type of float16, or of an FP4 or FP8 format.
constexpr Minifloat element_type(Format format) {
  switch (format) {
    case Format::mxfp4:
    case Format::nvfp4:
      return {4, 1, 0, 6.0F, 0x7, false};
    case Format::mxfp8_e4m3:
    case Format::fp8_e4m3:
      return {8, 3, -6, 448.0F, 0x7e, false};
    case Format::mxfp8_e5m2:
      return {8, 2, -14, 57344.0F, 0x7b, true};
    default:
      return {16, 10, -14, 65504.0F, 0x7bff, true};
  }
}

constexpr float from_float16(std::uint16_t code) {
  return element_type(Format::float16).decode(code);
}

constexpr std::uint16_t to_float16(float value) {
  const std::uint32_t magnitude = bits_of(value) & ~sign_bit;
  if (magnitude < bits_of(65520.0F)) return element_type(Format::float16).encode(value);
  return (bits_of(value) >> 16 & 0x8000) | (magnitude > infinity_bits ? 0x7e00 : 0x7c00);
}

constexpr float from_bfloat16(std::uint16_t code) { return float_of(std::uint32_t{code} << 16); }

constexpr std::uint16_t to_bfloat16(float value) {
  const std::uint32_t bits = bits_of(value);
  if ((bits & ~sign_bit) > infinity_bits) return nan_bits >> 16;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/// Twice the value of an E2M1 code, which is an integer of at most 12.
constexpr int doubled_e2m1(std::uint32_t code) {
  const int magnitude = int(0xc8643210U >> (4 * (code & 7)) & 15);
  return (code & 8) != 0 ? -magnitude : magnitude;
}

/// What int4 adds to each value.
inline constexpr int int4_offset = 8;

inline constexpr int scale_bias = 127;
inline constexpr int nan_scale = 255;

constexpr float decode_scale(std::uint8_t byte) {
  return byte == nan_scale ? float_of(nan_bits) : power_of_two(byte - scale_bias);
}

/// Whether every element of every MX format, times this scale, is a normal bfloat16 or zero.
constexpr bool is_ordinary_scale(std::uint8_t byte) { return byte >= 17 && byte <= 238; }

/// Added to the bits of a block's largest magnitude, this carries into the exponent exactly when
/// `rule` asks for a scale one step higher.
constexpr std::uint32_t scale_rounding(const Minifloat& type, ScaleRule rule) {
  constexpr std::uint32_t mantissa = 0x7fffff;
  switch (rule) {
    case ScaleRule::ceil:
      return mantissa;
    case ScaleRule::rceil:
      return mantissa - (bits_of(type.largest) & mantissa);
    case ScaleRule::even:
      return 1U << (22 - type.mantissa_bits);
    default:
      return 0;
  }
}

/// The scale byte of a block whose largest magnitude has the bits `top`.
constexpr std::uint8_t choose_scale(std::uint32_t top, const Minifloat& type, ScaleRule rule) {
  if (top >= infinity_bits) return nan_scale;
  const int byte = int((top + scale_rounding(type, rule)) >> 23) - type.max_exponent();
  return byte > 0 ? byte : 0;
}

}  // namespace tilefold::detail
