#include "reference/codecs.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "reference/storage.hpp"

namespace tilefold::reference {
namespace {

constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

struct FloatType {
  int exponent_bits;
  int fraction_bits;
  std::uint32_t largest_code;
  bool has_infinity;  // the code after the largest; any further codes are NaN

  int least_exponent() const { return 2 - (1 << (exponent_bits - 1)); }
  std::uint32_t sign_bit() const { return 1U << (exponent_bits + fraction_bits); }
};

FloatType type_of(Format format) {
  switch (format) {
    case Format::bfloat16:
      return {8, 7, 0x7F7F, true};
    case Format::float16:
      return {5, 10, 0x7BFF, true};
    case Format::mxfp4:
    case Format::nvfp4:
      return {2, 1, 0x7, false};
    case Format::mxfp8_e4m3:
    case Format::fp8_e4m3:
      return {4, 3, 0x7E, false};
    case Format::mxfp8_e5m2:
      return {5, 2, 0x7B, true};
    default:
      return {8, 23, 0x7F7FFFFF, true};
  }
}

// 2^exponent for exponents that are normal in float64. It is several times faster than std::ldexp.
double power_of_two(int exponent) {
  return std::bit_cast<double>(static_cast<std::uint64_t>(exponent + 1023) << 52);
}

double decode_magnitude(const FloatType& type, std::uint32_t code) {
  if (type.has_infinity && code == type.largest_code + 1) return HUGE_VAL;
  if (code > type.largest_code) return not_a_number;
  const auto field = static_cast<int>(code >> type.fraction_bits);
  const int binade = std::max(field - 1, 0);  // subnormals are spaced as the least normals are
  const std::uint32_t significand = code - (binade << type.fraction_bits);
  return significand * power_of_two(type.least_exponent() + binade - type.fraction_bits);
}

// Codes count upwards through the binades, so a significand that rounds up carries by itself.
std::uint32_t encode_magnitude(const FloatType& type, double magnitude, bool saturate) {
  if (std::isnan(magnitude)) return type.sign_bit() - 1;
  if (magnitude == 0) return 0;
  const std::uint32_t limit = type.largest_code + (saturate ? 0 : 1);
  if (magnitude >= 0x1p128) return limit;
  const int exponent = std::max(std::ilogb(magnitude), type.least_exponent());
  const double significand = std::rint(magnitude * power_of_two(type.fraction_bits - exponent));
  const std::uint32_t binade = exponent - type.least_exponent();
  return std::min((binade << type.fraction_bits) + static_cast<std::uint32_t>(significand), limit);
}

template <typename Integer>
std::uint32_t encode_integer(double value) {
  using Limits = std::numeric_limits<Integer>;
  const double nearest = std::clamp<double>(std::rint(value), Limits::min(), Limits::max());
  return static_cast<std::make_unsigned_t<Integer>>(static_cast<Integer>(nearest));
}

}  // namespace

double decode(Format format, std::uint32_t code) {
  if (format == Format::int8) return static_cast<std::int8_t>(code);
  if (format == Format::int32) return static_cast<std::int32_t>(code);
  if (is_int4(format)) return code - (format == Format::int4 ? 8.0 : 0.0);
  const FloatType type = type_of(format);
  static constexpr std::array signs = {1.0, -1.0};
  return signs[(code & type.sign_bit()) != 0] * decode_magnitude(type, code & ~type.sign_bit());
}

std::uint32_t encode(Format format, double value) {
  if (format == Format::int8) return encode_integer<std::int8_t>(value);
  if (format == Format::int32) return encode_integer<std::int32_t>(value);
  if (is_int4(format)) {
    return static_cast<std::uint32_t>(std::clamp(std::rint(value) - decode(format, 0), 0.0, 15.0));
  }
  const FloatType type = type_of(format);
  const std::uint32_t sign = std::signbit(value) ? type.sign_bit() : 0;
  return sign | encode_magnitude(type, std::abs(value), has_scales(format));
}

double decode_scale(std::uint8_t byte) {
  return byte == 255 ? not_a_number : power_of_two(byte - 127);
}

int fraction_bits(Format format) { return type_of(format).fraction_bits; }

double largest(Format format) { return decode(format, type_of(format).largest_code); }

}  // namespace tilefold::reference
