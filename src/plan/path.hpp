// Which arithmetic a call takes: the table in docs/numerics.md.
#pragma once

#include "formats/access.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold::detail {

/// The kinds of product. Those on integers are named after their weights: `scaled` are those
/// whose scales meet the sums step by step.
enum class Engine : std::uint8_t { int8, mxfp4, bfloat16, float32, scaled };

/// Whether the scaled tiles apply all of a format's scales, but for a global one.
constexpr bool is_scaled(Format format) {
  return (is_blocks(format) && format != Format::f8_e4m3) || is_int4(format) ||
         format == Format::nvfp4;
}

/// Whether weights are small integers times scales.
constexpr bool has_integer_codes(Format format) {
  return format == Format::int8 || format == Format::mxfp4 || is_scaled(format);
}

struct Path {
  Engine engine = Engine::int8;
  /// The format of the activations once floats have been converted.
  Format a = Format::int8;
  /// Whether they are int8 on one scale, with some wider values.
  bool precise = false;
  Index a_group = 0;
  Format w = Format::int8;
  Index w_group = 0;

  constexpr Path() = default;

  constexpr Path(Format a_format, Index its_a_group, InputFormat input, Format w_format,
                 Index its_w_group)
      : a(is_float(a_format) ? converted(input, w_format) : a_format),
        precise(is_float(a_format) && input == InputFormat::precise && a == Format::int8),
        a_group(a_format == Format::int8 ? its_a_group : 0),
        w(w_format),
        w_group(is_grouped(w) && !is_scaled(w) ? its_w_group : 0) {
    // Where the sums stop for the weights' scales anyway, the activations may have their own.
    if (precise && (is_scaled(w) || w_group > 0)) {
      precise = false;
      a_group = group_within(w_group);
    }
    if (is_scaled(w)) {
      const bool fits = a == Format::mxfp4 || (a == Format::int8 && a_group % mx_block == 0);
      engine = fits ? Engine::scaled : Engine::float32;
    } else if (has_integer_codes(a) && has_integer_codes(w)) {
      engine = w == Format::int8 ? Engine::int8 : Engine::mxfp4;
    } else {
      engine = is_wide(w) ? Engine::float32 : Engine::bfloat16;
    }
  }

  /// Weights that are not packed count as float32, unless both operands are bfloat16 already.
  constexpr Engine borrowed_engine() const {
    return a == Format::bfloat16 && w == a ? Engine::bfloat16 : Engine::float32;
  }

  constexpr bool on_integers() const {
    return engine != Engine::bfloat16 && engine != Engine::float32;
  }
  constexpr bool grouped() const { return a_group > 0 || w_group > 0; }
  /// Whether the sums are defined in float64, block by block.
  constexpr bool exact_mx() const {
    return on_integers() && engine != Engine::scaled && (is_mx(a) || is_mx(w));
  }
  /// Whether there is one int32 sum for all of K, for an int32 bias or output to use.
  constexpr bool has_raw_sums() const {
    return engine == Engine::int8 && !exact_mx() && !grouped() && !precise;
  }

  /// Whether an operand has one scale per row that follows the whole sum. Where plain int8 meets
  /// groups, that scale goes with each piece instead.
  constexpr bool a_scale_follows() const { return follows(a, a_group); }
  constexpr bool w_scale_follows() const {
    return traits(w).packs_to == Format::nvfp4 || follows(w, w_group);
  }

  /// Whether floats become the same values on both paths.
  constexpr bool converts_like(const Path& other) const {
    return a == other.a && precise == other.precise && a_group == other.a_group;
  }

  /// How many values along K share both scales, or 0 for all of them.
  constexpr Index segment() const {
    Index size = exact_mx() ? mx_block : 0;
    for (const Index group : {a_group, w_group}) {
      if (group > 0 && (size == 0 || group < size)) size = group;
    }
    return size;
  }

 private:
  /// 32, or where that does not divide the weights' group, the largest divisor up to twice as many.
  static constexpr Index group_within(Index group) {
    Index divisor = group % mx_block == 0 ? mx_block : 2 * mx_block;
    while (group % divisor != 0) --divisor;
    return divisor;
  }
  constexpr bool follows(Format format, Index group) const {
    return is_grouped(format) && !is_scaled(format) && group == 0 && !(on_integers() && grouped());
  }
  static constexpr bool is_wide(Format format) {
    return format == Format::float16 || format == Format::float32 || format == Format::f8_e4m3;
  }

  static constexpr Format converted(InputFormat input, Format weights) {
    switch (input) {
      case InputFormat::precise:
        if (has_integer_codes(weights)) return Format::int8;
        return is_wide(weights) ? Format::float32 : Format::bfloat16;
      case InputFormat::per_token:
        return Format::int8;
      case InputFormat::mxfp4:
        return Format::mxfp4;
      case InputFormat::mxfp8_e4m3:
        return Format::mxfp8_e4m3;
      case InputFormat::mxfp8_e5m2:
        return Format::mxfp8_e5m2;
      case InputFormat::bfloat16:
        break;
    }
    return Format::bfloat16;
  }
};

}  // namespace tilefold::detail
