// What an operator should give. Where docs/numerics.md fixes the bits the tolerance is zero. Where
// it states a bound, the bound is carried through the later steps, so one comparison serves both:
//
//   const auto expected = reference::matmul(a.rows(m, 1), w, options);
//   if (const auto why = reference::mismatch(expected, out.rows(m, 1))) report(*why);
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tilefold/quantize.hpp"

namespace tilefold::reference {

struct Estimate {
  double value = 0;
  /// The largest error allowed. Inf allows anything, as when a partial sum may overflow.
  double tolerance = 0;
};

/// One float32 operation on both the values and their tolerances.
Estimate operator+(const Estimate& x, const Estimate& y);
Estimate operator*(const Estimate& x, const Estimate& y);

/// The results of an operator, before they are rounded or quantized to the output's format.
struct Expected {
  Shape shape;
  std::vector<Estimate> estimates;

  explicit Expected(const Shape& its_shape)
      : shape(its_shape), estimates(shape.matrices * shape.rows * shape.columns) {}

  /// `row` counts through all the matrices.
  Estimate& at(std::int64_t row, std::int64_t column) {
    return estimates[row * shape.columns + column];
  }
  const Estimate& at(std::int64_t row, std::int64_t column) const {
    return estimates[row * shape.columns + column];
  }

  /// Whether every bit is fixed.
  bool exact() const;

  /// The values as float32.
  Tensor values() const;
};

/// Describes the first result in `got`, of any format, that `expected` does not allow. `rule` is
/// that of an MX output. Quantized results that are not `exact` may also be off by their rounding.
std::optional<std::string> mismatch(const Expected& expected, const View& got,
                                    ScaleRule rule = ScaleRule::floor);

/// Describes the first element or scale whose bits differ. Every NaN equals every other.
std::optional<std::string> mismatch(const View& expected, const View& got);

}  // namespace tilefold::reference
