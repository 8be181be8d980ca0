#include "reference/expected.hpp"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "reference/codecs.hpp"
#include "reference/elements.hpp"
#include "reference/quantize.hpp"

namespace tilefold::reference {
namespace {

// The result of an operation whose operands' errors may move it by `spread`. The reference and the
// kernel each round once more.
Estimate rounded(float value, const Estimate& x, const Estimate& y, double spread) {
  if (std::isinf(x.tolerance) || std::isinf(y.tolerance)) return {value, HUGE_VAL};
  const bool has_nan = std::isnan(x.value) || std::isnan(y.value);
  if ((x.tolerance == 0 && y.tolerance == 0) || has_nan) return {value, 0};
  if (!std::isfinite(value)) return {value, HUGE_VAL};
  return {value, spread + 0x1p-23 * (std::abs(value) + spread) + 0x1p-149};
}

bool same(double x, double y) {
  return std::isnan(x) ? std::isnan(y) : x == y && std::signbit(x) == std::signbit(y);
}

// The most that quantizing moves `value`: half a step, or a quarter when an MX element saturates.
double quantization_error(Format format, double value, double scale) {
  if (format == Format::int8) return 0.501 * scale + 0x1p-142;
  return std::max(std::abs(value) / 4, scale * decode(format, 1) / 2);
}

bool allows(const Estimate& want, const View& got, std::int64_t row, std::int64_t column) {
  if (std::isinf(want.tolerance)) return true;
  const double value = value_at(got, row, column);
  if (has_scales(got.format)) {
    const double reach = std::abs(want.value) + want.tolerance;
    const double error = quantization_error(got.format, reach, scale_of_column(got, row, column));
    return std::isfinite(want.value) ? std::abs(value - want.value) <= want.tolerance + error
                                     : std::isnan(value);
  }
  if (want.tolerance == 0) return same(round_to(got.format, want.value), value);
  return round_to(got.format, want.value - want.tolerance) <= value &&
         value <= round_to(got.format, want.value + want.tolerance);
}

// Whether a quantized result shares its NaN scale with a value that may be Inf or NaN.
bool spoiled(const Expected& expected, const View& got, std::int64_t row, std::int64_t column) {
  if (!has_scales(got.format) || !std::isnan(scale_of_column(got, row, column))) return false;
  const std::int64_t span = scale_span(got) == 0 ? got.shape.columns : scale_span(got);
  const std::int64_t first = column / span * span;
  const Estimate* begin = &expected.at(row, first);
  return std::any_of(begin, begin + std::min(span, got.shape.columns - first),
                     [](const Estimate& e) { return !std::isfinite(e.value + e.tolerance); });
}

std::string describe(const char* what, std::int64_t row, std::int64_t index, const Estimate& want,
                     double got) {
  std::ostringstream text;
  text.precision(10);
  text << "row " << row << ", " << what << ' ' << index << ": expected " << want.value;
  if (want.tolerance != 0) text << " within " << want.tolerance;
  text << ", got " << got;
  return text.str();
}

bool same_size(const Shape& x, const Shape& y) {
  return row_count(x) == row_count(y) && x.columns == y.columns;
}

}  // namespace

Estimate operator+(const Estimate& x, const Estimate& y) {
  return rounded(static_cast<float>(x.value) + static_cast<float>(y.value), x, y,
                 x.tolerance + y.tolerance);
}

Estimate operator*(const Estimate& x, const Estimate& y) {
  return rounded(static_cast<float>(x.value) * static_cast<float>(y.value), x, y,
                 x.tolerance * (std::abs(y.value) + y.tolerance) + std::abs(x.value) * y.tolerance);
}

bool Expected::exact() const {
  return std::all_of(estimates.begin(), estimates.end(),
                     [](const Estimate& e) { return e.tolerance == 0; });
}

Tensor Expected::values() const {
  Tensor result(Format::float32, shape);
  std::transform(estimates.begin(), estimates.end(), static_cast<float*>(result.view().data),
                 [](const Estimate& e) { return static_cast<float>(e.value); });
  return result;
}

std::optional<std::string> mismatch(const Expected& expected, const View& got, ScaleRule rule) {
  if (!same_size(expected.shape, got.shape)) return "the shapes differ";
  if (has_scales(got.format) && expected.exact()) {
    return mismatch(
        reference::quantize(expected.values(), got.format, got.group, {.scale_rule = rule}), got);
  }
  for (std::int64_t row = 0; row < row_count(got.shape); ++row) {
    for (std::int64_t n = 0; n < got.shape.columns; ++n) {
      if (allows(expected.at(row, n), got, row, n) || spoiled(expected, got, row, n)) continue;
      return describe("column", row, n, expected.at(row, n), value_at(got, row, n));
    }
  }
  return std::nullopt;
}

std::optional<std::string> mismatch(const View& expected, const View& got) {
  if (!same_size(expected.shape, got.shape)) return "the shapes differ";
  if (expected.format != got.format || expected.group != got.group) return "the formats differ";
  for (std::int64_t row = 0; row < row_count(got.shape); ++row) {
    for (std::int64_t i = 0; i < scale_count(got); ++i) {
      const double want = scale_at(expected, row, i);
      const double have = scale_at(got, row, i);
      if (!same(want, have)) return describe("scale", row, i, {want}, have);
    }
    for (std::int64_t n = 0; n < got.shape.columns; ++n) {
      if (code_at(expected, row, n) == code_at(got, row, n)) continue;
      const double want = decode(got.format, code_at(expected, row, n));
      const double have = decode(got.format, code_at(got, row, n));
      if (!same(want, have)) return describe("element", row, n, {want}, have);
    }
  }
  return std::nullopt;
}

}  // namespace tilefold::reference
