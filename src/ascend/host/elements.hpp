// The types in instructions' names, and their values as bits in a word.
#pragma once

#include <optional>
#include <string_view>

#include "ascend/host/retarget.hpp"

namespace tilefold::ascend::detail {

/// As the last letter of a conversion's name has them.
enum class Rounding : char {
  even = 'r',
  away = 'a',
  down = 'f',
  up = 'c',
  zero = 'z',
  odd = 'o',
};

double round_to_integer(double value, Rounding rounding);

struct Element {
  enum class Kind : std::uint8_t { ieee, bfloat, signed_integer, unsigned_integer };

  Kind kind;
  Index bytes;

  /// From "f32", "bf16", "s8", "u16" or "b32".
  static std::optional<Element> named(std::string_view name);

  bool is_integer() const { return kind >= Kind::signed_integer; }
  std::int64_t integer(Word bits) const;
  double decode(Word bits) const;
  /// Integers saturate, and floats overflow to infinity.
  Word encode(double value, Rounding rounding = Rounding::even) const;

  Word load(const std::byte* from) const;
  void store(std::byte* to, Word bits) const;
};

}  // namespace tilefold::ascend::detail
