#include "cli/compare/differences.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <functional>
#include <limits>
#include <utility>

#include "formats/codec.hpp"

namespace tilefold::cli {
namespace {

template <typename T, auto convert = std::identity{}>
Number read_element(const std::byte* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(value));
  return convert(value);
}

template <Format format>
float decode_float8(std::uint8_t code) {
  return detail::element_type(format).decode(code);
}

bool is_saturated(Number value) { return std::abs(value) >= 127; }

/// Keeps the `limit` items with the largest keys, the earlier of equals first.
template <typename Item, typename Key>
void keep_largest(std::vector<Item>& kept, const Item& item, Key Item::*key, std::int64_t limit) {
  const auto place = std::ranges::upper_bound(kept, item.*key, std::greater{}, key);
  if (place - kept.begin() >= limit) return;
  kept.insert(place, item);
  if (std::ssize(kept) > limit) kept.pop_back();
}

/// Takes the elements in order.
class ErrorTally {
 public:
  ErrorTally(std::int64_t rows, std::int64_t columns, const CompareSettings& settings, bool int8)
      : settings_(settings),
        rows_{0, rows},
        columns_{0, columns},
        tile_failures_(detail::divide_up(columns, settings.tile_columns)) {
    found_.elements = rows * columns;
    found_.rows = rows;
    found_.tiles = detail::divide_up(rows, settings.tile_rows) * std::ssize(tile_failures_);
    if (int8) found_.saturation.emplace();
  }

  void add(std::int64_t row, std::int64_t column, Number actual, Number expected) {
    Number error = std::abs(actual - expected);
    bool fails = error > settings_.atol + settings_.rtol * std::abs(expected);
    if (std::isfinite(error)) {
      add_to_statistics(error, expected);
    } else {
      fails = actual != expected && !(std::isnan(actual) && std::isnan(expected));
      found_.not_finite += fails ? 1 : 0;
      error = std::numeric_limits<Number>::infinity();
    }
    if (found_.saturation) {
      found_.saturation->actual += is_saturated(actual) ? 1 : 0;
      found_.saturation->expected += is_saturated(expected) ? 1 : 0;
      found_.saturation->failures += fails && is_saturated(actual) ? 1 : 0;
    }
    if (!fails) return;
    keep_largest(found_.worst, {row * columns_.end + column, actual, expected, error},
                 &Mismatch::error, settings_.listed);
    ErrorCluster& extent = found_.extent;
    if (found_.failures == 0) extent = {{row, row}, {column, column}, 0};
    extent = {{extent.rows.begin, row + 1},
              {std::min(extent.columns.begin, column), std::max(extent.columns.end, column + 1)},
              ++found_.failures};
    ++row_failures_;
    ++tile_failures_[column / settings_.tile_columns];
  }

  void end_row(std::int64_t row) {
    close({{row, row + 1}, columns_, std::exchange(row_failures_, 0)}, found_.worst_rows,
          found_.failing_rows);
    const detail::Range band = rows_.chunk(row / settings_.tile_rows, settings_.tile_rows);
    if (row + 1 < band.end) return;
    for (std::int64_t i = 0; i < std::ssize(tile_failures_); ++i) {
      close({band, columns_.chunk(i, settings_.tile_columns), std::exchange(tile_failures_[i], 0)},
            found_.worst_tiles, found_.failing_tiles);
    }
  }

  Differences finish() {
    if (finite_ > 0) found_.mean_error = static_cast<double>(errors_ / finite_);
    if (squared_errors_ > 0) {
      found_.relative_rms_error = static_cast<double>(std::sqrt(squared_errors_ / squares_));
    }
    return std::move(found_);
  }

 private:
  void add_to_statistics(Number error, Number expected) {
    ++finite_;
    squares_ += expected * expected;
    if (error == 0) return;
    errors_ += error;
    squared_errors_ += error * error;
    found_.max_error = std::max(found_.max_error, static_cast<double>(error));
    if (expected == 0) return;
    found_.max_relative_error =
        std::max(found_.max_relative_error, static_cast<double>(error / std::abs(expected)));
  }

  void close(const ErrorCluster& cluster, std::vector<ErrorCluster>& worst,
             std::int64_t& failing) const {
    if (cluster.failures == 0) return;
    ++failing;
    keep_largest(worst, cluster, &ErrorCluster::failures, settings_.listed);
  }

  const CompareSettings& settings_;
  detail::Range rows_;
  detail::Range columns_;
  std::vector<std::int64_t> tile_failures_;  // in the present band of rows
  std::int64_t row_failures_ = 0;
  std::int64_t finite_ = 0;
  Number errors_ = 0;
  Number squared_errors_ = 0;
  Number squares_ = 0;
  Differences found_;
};

}  // namespace

std::span<const ElementType> element_types() {
  using std::uint16_t;
  using std::uint8_t;
  static constexpr std::array<ElementType, 16> types = {{
      {"float64", "F64", 8, read_element<double>, 1e-7},
      {"float32", "F32", 4, read_element<float>, 1.3e-6},
      {"float16", "F16", 2, read_element<uint16_t, detail::from_float16>, 1e-3},
      {"bfloat16", "BF16", 2, read_element<uint16_t, detail::from_bfloat16>, 1.6e-2},
      {"float8_e4m3fn", "F8_E4M3", 1, read_element<uint8_t, decode_float8<Format::mxfp8_e4m3>>, 0},
      {"float8_e5m2", "F8_E5M2", 1, read_element<uint8_t, decode_float8<Format::mxfp8_e5m2>>, 0},
      {"float8_e8m0fnu", "F8_E8M0", 1, read_element<uint8_t, detail::decode_scale>, 0},
      {"int8", "I8", 1, read_element<std::int8_t>, 0},
      {"int16", "I16", 2, read_element<std::int16_t>, 0},
      {"int32", "I32", 4, read_element<std::int32_t>, 0},
      {"int64", "I64", 8, read_element<std::int64_t>, 0},
      {"uint8", "U8", 1, read_element<uint8_t>, 0},
      {"uint16", "U16", 2, read_element<uint16_t>, 0},
      {"uint32", "U32", 4, read_element<std::uint32_t>, 0},
      {"uint64", "U64", 8, read_element<std::uint64_t>, 0},
      {"bool", "BOOL", 1, read_element<uint8_t>, 0},
  }};
  return types;
}

const ElementType& find_element_type(std::string_view name) {
  for (const ElementType& type : element_types()) {
    if (type.name == name || type.stored == name) return type;
  }
  detail::fail("arrays of type ", detail::quote(name), " cannot be compared");
}

Differences find_differences(const detail::StoredTensor& actual,
                             const detail::StoredTensor& expected,
                             const CompareSettings& settings) {
  const ElementType& left = find_element_type(actual.dtype);
  const ElementType& right = find_element_type(expected.dtype);
  const std::int64_t elements = actual.elements();
  if (elements == 0) return {};
  const std::int64_t columns = actual.shape.empty() ? 1 : actual.shape.back();
  ErrorTally tally(elements / columns, columns, settings, left.name == "int8");
  for (std::int64_t row = 0, i = 0; i < elements; ++row) {
    for (std::int64_t column = 0; column < columns; ++column, ++i) {
      tally.add(row, column, left.read(&actual.bytes[i * left.size]),
                right.read(&expected.bytes[i * right.size]));
    }
    tally.end_row(row);
  }
  return tally.finish();
}

}  // namespace tilefold::cli
