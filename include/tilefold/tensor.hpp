// Operands. One view type describes plain and quantized data alike, so an operator has one
// signature for every format, and the format of `out` says what it should produce.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tilefold/format.hpp"

namespace tilefold {

/// `[columns]`, `[rows, columns]` or `[matrices, rows, columns]`, counted in values.
/// Dimensions that the rank leaves out are 1.
struct Shape {
  int rank = 2;
  std::int64_t matrices = 1;
  std::int64_t rows = 0;
  std::int64_t columns = 0;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> dimensions);

  friend bool operator==(const Shape&, const Shape&) = default;
};

/// As in "[4, 2880]".
std::string to_string(const Shape& shape);

/// Distances between neighbours, in elements. They may be negative, and zero in an input.
struct Strides {
  std::int64_t matrix = 0;
  std::int64_t row = 0;
  std::int64_t column = 1;
};

/// Memory that the caller owns, with no alignment required. Use it as View or MutableView.
template <typename Void>
struct BasicView {
  template <typename T>
  using Pointer = std::conditional_t<std::is_const_v<Void>, const T, T>*;

  Format format = Format::float32;
  Shape shape;
  Void* data = nullptr;
  Strides strides;
  Void* scales = nullptr;
  Strides scale_strides;
  /// In the grouped formats, the values that share a scale, or 0 for one scale per row. In int4 and
  /// uint4 it is a multiple of 32.
  std::int64_t group = 0;
  /// Zero points or global scales: see Format.
  Void* extras = nullptr;
  Strides extra_strides;

  BasicView() = default;

  /// Contiguous data. For any other layout, assign the strides afterwards.
  BasicView(Format its_format, const Shape& its_shape, Void* its_data, Void* its_scales = nullptr,
            std::int64_t its_group = 0, Void* its_extras = nullptr)
      : format(its_format),
        shape(its_shape),
        data(its_data),
        strides(contiguous(elements_per_row(format, shape.columns))),
        scales(its_scales),
        scale_strides(contiguous(scales_per_row(format, shape.columns, its_group))),
        group(its_group),
        extras(its_extras),
        extra_strides(contiguous(extras_per_row(format, shape.columns, its_group))) {}

  BasicView(Pointer<float> values, const Shape& its_shape)
      : BasicView(Format::float32, its_shape, values) {}
  BasicView(Pointer<std::int32_t> values, const Shape& its_shape)
      : BasicView(Format::int32, its_shape, values) {}

  /// A MutableView is also a View.
  template <typename Other>
  requires(std::is_const_v<Void> && !std::is_const_v<Other>)
      BasicView(const BasicView<Other>& other)
      : format(other.format),
        shape(other.shape),
        data(other.data),
        strides(other.strides),
        scales(other.scales),
        scale_strides(other.scale_strides),
        group(other.group),
        extras(other.extras),
        extra_strides(other.extra_strides) {}

  /// One matrix of a rank-3 view. Like the two slices below, it does not check its bounds.
  BasicView matrix(std::int64_t index) const {
    BasicView result =
        moved(index * strides.matrix, index * scale_strides.matrix, index * extra_strides.matrix);
    result.shape.rank = 2;
    result.shape.matrices = 1;
    return result;
  }

  /// `count` rows of every matrix, starting at `first`.
  BasicView rows(std::int64_t first, std::int64_t count) const {
    BasicView result =
        moved(first * strides.row, first * scale_strides.row, first * extra_strides.row);
    result.shape.rows = count;
    return result;
  }

  /// `count` columns, starting at `first`: a multiple of the group or block, if there is one.
  BasicView columns(std::int64_t first, std::int64_t count) const {
    const std::int64_t scale =
        scale_span(format, group) > 0 ? scales_per_row(format, first, group) : 0;
    BasicView result =
        moved(elements_per_row(format, first) * strides.column, scale * scale_strides.column,
              format == Format::uint4 ? scale * extra_strides.column : 0);
    result.shape.columns = count;
    return result;
  }

 private:
  Strides contiguous(std::int64_t row) const {
    // Unsigned, so that a shape too large to exist reaches the operator that refuses it.
    const auto matrix = static_cast<std::uint64_t>(shape.rows) * static_cast<std::uint64_t>(row);
    return {static_cast<std::int64_t>(matrix), row, 1};
  }

  BasicView moved(std::int64_t elements, std::int64_t scale_elements,
                  std::int64_t extra_elements) const {
    BasicView result = *this;
    if (data != nullptr) {
      result.data = static_cast<Pointer<std::byte>>(data) + elements * element_size(format);
    }
    if (scales != nullptr) {
      result.scales = static_cast<Pointer<std::byte>>(scales) + scale_elements * scale_size(format);
    }
    if (extras != nullptr) {
      result.extras = static_cast<Pointer<std::byte>>(extras) + extra_elements * extra_size(format);
    }
    return result;
  }
};

using View = BasicView<const void>;
using MutableView = BasicView<void>;

/// Contiguous, zero-filled storage that converts to either view. Global scales start as 1.
class Tensor {
 public:
  Tensor() = default;
  Tensor(Format format, const Shape& shape, std::int64_t group = 0);

  Format format() const { return format_; }
  const Shape& shape() const { return shape_; }
  std::int64_t group() const { return group_; }

  View view() const {
    return {format_, shape_, data_.data(), scales_.data(), group_, extras_.data()};
  }
  MutableView view() {
    return {format_, shape_, data_.data(), scales_.data(), group_, extras_.data()};
  }
  operator View() const { return view(); }
  operator MutableView() & { return view(); }

  /// The bytes of the data, the scales and the extras together.
  std::size_t size_bytes() const { return data_.size() + scales_.size() + extras_.size(); }

 private:
  Format format_ = Format::float32;
  Shape shape_;
  std::int64_t group_ = 0;
  std::vector<std::byte> data_;
  std::vector<std::byte> scales_;
  std::vector<std::byte> extras_;
};

}  // namespace tilefold
