#include "ascend/host/elements.hpp"

#include <cmath>
#include <cstring>

#include "formats/codec.hpp"

namespace tilefold::ascend::detail {

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::away:
      return std::round(value);
    case Rounding::down:
      return std::floor(value);
    case Rounding::up:
      return std::ceil(value);
    case Rounding::zero:
      return std::trunc(value);
    case Rounding::odd:
      return value == std::floor(value) ? value : 2 * std::floor(value / 2) + 1;
    default:
      return std::nearbyint(value);
  }
}

std::optional<Element> Element::named(std::string_view name) {
  if (name == "bf16") return Element{Kind::bfloat, 2};
  if (name == "f16" || name == "f32") return Element{Kind::ieee, name == "f16" ? 2 : 4};
  for (const Index bytes : {1, 2, 4, 8}) {
    const std::string bits = std::to_string(bytes * 8);
    if (name == "s" + bits) return Element{Kind::signed_integer, bytes};
    if (name == "u" + bits || name == "b" + bits) return Element{Kind::unsigned_integer, bytes};
  }
  return std::nullopt;
}

std::int64_t Element::integer(Word bits) const {
  const Index spare = 64 - bytes * 8;
  return kind == Kind::signed_integer ? static_cast<std::int64_t>(bits << spare) >> spare
                                      : static_cast<std::int64_t>(bits << spare >> spare);
}

double Element::decode(Word bits) const {
  if (is_integer()) return static_cast<double>(integer(bits));
  if (kind == Kind::bfloat) return tilefold::detail::from_bfloat16(bits);
  return bytes == 2 ? tilefold::detail::from_float16(bits) : tilefold::detail::float_of(bits);
}

Word Element::encode(double value, Rounding rounding) const {
  if (is_integer()) {
    if (std::isnan(value)) return 0;
    const bool is_signed = kind == Kind::signed_integer;
    const double limit = std::ldexp(1.0, int(bytes * 8) - int(is_signed));
    const double rounded = round_to_integer(value, rounding);
    if (rounded >= limit) return ~Word{0} >> (64 - bytes * 8 + int(is_signed));
    return static_cast<std::int64_t>(std::max(rounded, is_signed ? -limit : 0));
  }
  if ((bytes == 2 || rounding != Rounding::even) && std::isfinite(value) && value != 0) {
    const bool is_half = kind == Kind::ieee && bytes == 2;
    const int mantissa = bytes == 4 ? 23 : is_half ? 10 : 7;
    const int unit = std::max(std::ilogb(value), is_half ? -14 : -126) - mantissa;
    value = std::ldexp(round_to_integer(std::ldexp(value, -unit), rounding), unit);
  }
  const auto single = static_cast<float>(value);
  if (kind == Kind::bfloat) return tilefold::detail::to_bfloat16(single);
  return bytes == 2 ? tilefold::detail::to_float16(single) : tilefold::detail::bits_of(single);
}

Word Element::load(const std::byte* from) const {
  Word bits = 0;
  std::memcpy(&bits, from, bytes);
  return bits;
}

void Element::store(std::byte* to, Word bits) const { std::memcpy(to, &bits, bytes); }

}  // namespace tilefold::ascend::detail
