// Reads and writes one element of a view, whatever its strides and alignment. `row` counts through
// all the matrices of a rank-3 view, and `column` counts values.
#pragma once

#include <cstdint>
#include <vector>

#include "reference/ggml.hpp"
#include "reference/storage.hpp"

namespace tilefold::reference {

/// The rows of all the matrices together.
inline std::int64_t row_count(const Shape& shape) { return shape.matrices * shape.rows; }

/// A weight of one of ggml's types, which the functions for codes and scales below do not take.
GgmlWeight ggml_weight_at(const View& view, std::int64_t row, std::int64_t column);

/// The bits of an element.
std::uint32_t code_at(const View& view, std::int64_t row, std::int64_t column);
void set_code(const MutableView& view, std::int64_t row, std::int64_t column, std::uint32_t code);

/// The bits of a row's scale number `index`: an E8M0 or E4M3 byte, or a float32.
std::uint32_t scale_code_at(const View& view, std::int64_t row, std::int64_t index);
void set_scale_code(const MutableView& view, std::int64_t row, std::int64_t index,
                    std::uint32_t code);

/// The bits of a row's zero point number `index`, or of its global scale.
std::uint32_t extra_code_at(const View& view, std::int64_t row, std::int64_t index);
void set_extra_code(const MutableView& view, std::int64_t row, std::int64_t index,
                    std::uint32_t code);

/// 1 unless the view is NVFP4 and has one.
double global_scale(const View& view, std::int64_t row);

/// An element less any zero point, without its scales.
double element_at(const View& view, std::int64_t row, std::int64_t column);

/// The value of a row's scale number `index`.
double scale_at(const View& view, std::int64_t row, std::int64_t index);

/// The scale that applies to a column: 1 in a plain format.
double scale_of_column(const View& view, std::int64_t row, std::int64_t column);

/// An element times its scale, exactly. A weight with a minimum is rounded to float32.
double value_at(const View& view, std::int64_t row, std::int64_t column);

/// Stores the nearest element, and ignores any scale.
void set_element(const MutableView& view, std::int64_t row, std::int64_t column, double value);

/// The elements of a row, without their scales.
std::vector<double> elements_of_row(const View& view, std::int64_t row);

/// Copies the bits of `from` to a view of the same format, shape and group.
void copy(const View& from, const MutableView& to);

}  // namespace tilefold::reference
