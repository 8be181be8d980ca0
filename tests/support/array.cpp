#include "tests/support/array.hpp"

#include <algorithm>
#include <cstring>

#include "reference/elements.hpp"

namespace tilefold::test {
namespace {

Strides strides_of(Layout layout, std::int64_t rows, std::int64_t columns) {
  switch (layout) {
    case Layout::padded:
      return {rows * (columns + 3) + 5, columns + 3, 1};
    case Layout::transposed:
      return {rows * columns, 1, rows};
    case Layout::spread:
      return {rows * (3 * columns + 1), 3 * columns + 1, 3};
    case Layout::upside_down:
      return {-rows * columns, -columns, 1};
    case Layout::reversed:
      return {-rows * columns, -columns, -1};
    default:
      return {rows * columns, columns, 1};
  }
}

// Allocates exactly the bytes that the elements span, and returns the address of the first.
void* allocate(Guarded& storage, Strides& strides, Layout layout, const Shape& shape,
               std::int64_t columns, std::int64_t size) {
  strides = strides_of(layout, shape.rows, columns);
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  for (const std::int64_t reach :
       {(shape.matrices - 1) * strides.matrix, (shape.rows - 1) * strides.row,
        (columns - 1) * strides.column}) {
    (reach < 0 ? lowest : highest) += reach;
  }
  const bool empty = reference::row_count(shape) * columns == 0;
  const std::int64_t skew = layout == Layout::unaligned ? 1 : 0;
  const bool front = skew != 0 || layout == Layout::reversed || layout == Layout::padded;
  storage = Guarded(empty ? 0 : (highest - lowest + 1) * size + skew,
                    front ? Guarded::Edge::front : Guarded::Edge::back);
  return storage.bytes().data() + (empty ? 0 : skew - lowest * size);
}

bool all_poison(const Guarded& storage) {
  return std::ranges::all_of(storage.bytes(), [](std::byte byte) { return byte == poison; });
}

bool same_bytes(const Guarded& x, const Guarded& y) {
  return std::memcmp(x.bytes().data(), y.bytes().data(), x.bytes().size()) == 0;
}

}  // namespace

Array::Array(Format format, const Shape& shape, std::int64_t group, Layout layout)
    : layout_(layout), view_(format, shape, nullptr, nullptr, group) {
  view_.data = allocate(data_, view_.strides, layout, shape,
                        elements_per_row(format, shape.columns), element_size(format));
  if (extra_size(format) > 0) {
    view_.extras = allocate(extras_, view_.extra_strides, layout, shape,
                            extras_per_row(format, shape.columns, group), extra_size(format));
  }
  if (scale_size(format) == 0) return;
  view_.scales = allocate(scales_, view_.scale_strides, layout, shape,
                          scales_per_row(format, shape.columns, group), scale_size(format));
}

Array::Array(const View& values, Layout layout)
    : Array(values.format, values.shape, values.group, layout) {
  const bool plain = scale_size(values.format) == 0 && extra_size(values.format) == 0;
  if (!plain || values.strides.column != 1 || view_.strides.column != 1) {
    reference::copy(values, view_);
    return;
  }
  // The same, many times sooner.
  const Shape& shape = values.shape;
  const std::int64_t size =
      elements_per_row(values.format, shape.columns) * element_size(values.format);
  for (std::int64_t i = 0; size > 0 && i < shape.matrices; ++i) {
    for (std::int64_t row = 0; row < shape.rows; ++row) {
      std::memcpy(view_.matrix(i).rows(row, 1).data, values.matrix(i).rows(row, 1).data, size);
    }
  }
}

bool Array::untouched() const {
  return all_poison(data_) && all_poison(scales_) && all_poison(extras_);
}

bool Array::gaps_untouched() const {
  const Array clean(view_, layout_);
  return same_bytes(data_, clean.data_) && same_bytes(scales_, clean.scales_) &&
         same_bytes(extras_, clean.extras_);
}

}  // namespace tilefold::test
