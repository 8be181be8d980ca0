// One row of activations times one row of weights, on each path of docs/numerics.md. Rows are
// decoded to float64, in which the sum of a piece of integer or FP4 products is exact.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/expected.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold::reference {

/// A decoded row. `precise` activations count as int8 whose elements may be wider.
struct Row {
  Format format = Format::float32;
  std::vector<double> elements;
  std::int64_t span = 0;       ///< The values in a group, block or step, or 0 if there are none.
  std::vector<double> scales;  ///< One per group or block.
  double row_scale = 1;
  std::vector<double> minimums = {};     ///< One per scale, or none.
  std::vector<double> zero_points = {};  ///< Likewise. The elements have them taken away already.
  /// Whether it is a `precise` row that has a scale for each block.
  bool is_massive = false;

  /// The group or block scale of a column.
  double scale(std::int64_t column) const { return span == 0 ? 1 : scales[column / span]; }
  /// What a column stands for.
  double value(std::int64_t column) const {
    const double scaled = elements[column] * scale(column) * row_scale;
    return minimums.empty() ? scaled : static_cast<float>(scaled + minimums[column / span]);
  }
};

/// A row as it is stored.
Row read_row(const View& view, std::int64_t row);

/// A row of activations as it meets the weights `w`.
Row read_activations(const View& a, std::int64_t row, const View& w, InputFormat input_format,
                     ScaleRule rule);

/// The columns from `begin` up to `end`.
struct Slice {
  std::int64_t begin;
  std::int64_t end;
};

/// The results of the first two stages.
struct Product {
  Estimate sum;  ///< Without groups or MX, the exact integer and not its float32.
  Estimate scaled;
};

/// `integer_bias` is 0 unless the operands allow an int32 bias.
Product multiply(const Row& a, const Row& w, const Slice& slice, double integer_bias = 0);

}  // namespace tilefold::reference
