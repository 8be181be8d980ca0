// The differences between two arrays of one shape, whatever their types.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/stored_tensor.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::cli {

/// A long double holds every 64-bit integer.
using Number = long double;

struct ElementType {
  std::string_view name;    ///< As NumPy and PyTorch spell it.
  std::string_view stored;  ///< As safetensors spells it.
  std::int64_t size;
  Number (*read)(const std::byte*);
  /// The default relative tolerance. 0 for types that must match exactly.
  double rtol;
};

std::span<const ElementType> element_types();
/// Takes either spelling, and throws for a type that cannot be compared.
const ElementType& find_element_type(std::string_view name);

struct CompareSettings {
  /// An element passes if `|actual - expected| <= atol + rtol * |expected|`.
  double atol = 0;
  double rtol = 0;
  std::int64_t tile_rows = 0;
  std::int64_t tile_columns = 0;
  std::int64_t listed = 0;  ///< The length of each list.
};

struct Mismatch {
  std::int64_t index;
  Number actual;
  Number expected;
  Number error;  ///< Infinite if either is not finite.
};

/// A row or a tile, with the number of its elements that fail.
struct ErrorCluster {
  detail::Range rows;
  detail::Range columns;
  std::int64_t failures;
};

/// int8 values at 127, -127 or -128.
struct Saturation {
  std::int64_t actual = 0;
  std::int64_t expected = 0;
  std::int64_t failures = 0;  ///< Saturated in the actual array, and wrong.
};

/// The last dimension is the columns, and all the others together are the rows.
struct Differences {
  std::int64_t elements = 0;
  std::int64_t failures = 0;
  /// Failures with a NaN or an Inf on either side. The statistics below leave them out.
  std::int64_t not_finite = 0;
  double max_error = 0;
  double mean_error = 0;
  double max_relative_error = 0;  ///< Where the expected value is not zero.
  double relative_rms_error = 0;

  std::vector<Mismatch> worst;
  std::int64_t rows = 0;
  std::int64_t tiles = 0;
  std::int64_t failing_rows = 0;
  std::int64_t failing_tiles = 0;
  /// The smallest rectangle around the failures.
  ErrorCluster extent = {};
  std::vector<ErrorCluster> worst_rows;
  std::vector<ErrorCluster> worst_tiles;
  std::optional<Saturation> saturation;

  /// Whether saturation explains most of the failures.
  bool saturated() const { return saturation && 2 * saturation->failures > failures; }
};

/// NaN equals NaN, and Inf equals Inf of the same sign.
Differences find_differences(const detail::StoredTensor& actual,
                             const detail::StoredTensor& expected, const CompareSettings& settings);

}  // namespace tilefold::cli
