#include "ops/check.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "formats/access.hpp"

namespace tilefold::detail {
namespace {

/// The memory of a view's data or of its scales.
class Footprint {
 public:
  Footprint(const void* base, const Shape& shape, Index columns, const Strides& strides, Index size)
      : base_(reinterpret_cast<std::intptr_t>(base)),
        size_(size),
        axes_{{{shape.matrices, strides.matrix},
               {shape.rows, strides.row},
               {columns, strides.column}}} {}

  bool empty() const { return axes_[0].count == 0 || axes_[1].count == 0 || axes_[2].count == 0; }
  bool is_null() const { return !empty() && base_ == 0; }

  bool is_too_wide() const {
    return !empty() && std::ranges::any_of(axes_, [](const Axis& axis) {
      return std::abs(double(axis.stride)) * double(axis.count - 1) > double(max_extent);
    });
  }

  /// Conservative: each axis must step over all that the finer axes span.
  bool overlaps_itself() const {
    if (empty()) return false;
    Index span = 1;
    for (const Axis& axis : finest_first()) {
      if (axis.count == 1) continue;
      if (axis.stride < span) return true;
      span += axis.stride * (axis.count - 1);
    }
    return false;
  }

  /// Conservative too, but it knows that column slices of one array interleave without touching.
  bool overlaps(const Footprint& other) const {
    if (empty() || other.empty()) return false;
    const Range mine = bytes();
    const Range theirs = other.bytes();
    if (mine.intersect(theirs).empty()) return false;
    for (const Axis& axis : axes_) {
      const Index period = axis.count > 1 ? std::abs(axis.stride) * size_ : 0;
      if (period == 0) continue;
      const Index gap = ((theirs.begin - mine.begin) % period + period) % period;
      if (width(period) <= gap && gap + other.width(period) <= period) return false;
    }
    return true;
  }

 private:
  struct Axis {
    Index count;
    Index stride;
  };

  std::array<Axis, 3> finest_first() const {
    std::array<Axis, 3> axes = axes_;
    for (Axis& axis : axes) axis.stride = axis.count > 1 ? std::abs(axis.stride) : 0;
    std::ranges::sort(axes, {}, &Axis::stride);
    return axes;
  }

  Range bytes() const {
    Range range = {base_, base_ + size_};
    for (const Axis& axis : axes_) {
      (axis.stride < 0 ? range.begin : range.end) += axis.stride * (axis.count - 1) * size_;
    }
    return range;
  }

  /// How far it reaches from its lowest byte, counting modulo `period` bytes.
  Index width(Index period) const {
    Index total = size_;
    for (const Axis& axis : finest_first()) {
      if (axis.stride * size_ % period != 0) total += axis.stride * size_ * (axis.count - 1);
    }
    return total;
  }

  Index base_;
  Index size_;
  std::array<Axis, 3> axes_;
};

std::array<Footprint, 3> footprints(const View& view) {
  const Format format = view.format;
  const Index columns = view.shape.columns;
  return {{{view.data, view.shape, elements_per_row(format, columns), view.strides,
            element_size(format)},
           {view.scales, view.shape, scales_per_row(format, columns, view.group),
            view.scale_strides, scale_size(format)},
           {view.extras, view.shape,
            view.extras == nullptr ? 0 : extras_per_row(format, columns, view.group),
            view.extra_strides, extra_size(format)}}};
}

void check_blocks(Argument argument, const View& view) {
  const FormatTraits its = traits(view.format);
  if (!argument.is_weights) {
    argument.refuse(" cannot be ", view.format, ", which only pack, borrow and dequantize read");
  }
  if (view.shape.columns % its.block_values != 0) {
    argument.refuse(": a row of ", view.shape.columns, " values is not whole blocks of ",
                    view.format, ", which hold ", its.block_values);
  }
  if (view.strides.column != 1 && !has_no_values(view.shape)) {
    argument.refuse(": blocks of ", view.format, " need a column stride of 1, not ",
                    view.strides.column);
  }
}

}  // namespace

void check_shape(Argument argument, const Shape& shape) {
  if (shape.rank < 1 || shape.rank > 3)
    argument.refuse(" has rank ", shape.rank, ", not 1, 2 or 3");
  if ((shape.rank < 3 && shape.matrices != 1) || (shape.rank < 2 && shape.rows != 1)) {
    argument.refuse(" has rank ", shape.rank, ", but ", shape.matrices, " matrices of ", shape.rows,
                    " rows");
  }
  double values = 1;
  for (const Index size : {shape.matrices, shape.rows, shape.columns}) {
    if (size < 0) argument.refuse(" has the negative shape ", shape);
    values *= double(std::max<Index>(size, 1));
  }
  if (values > double(max_extent))
    argument.refuse(" has the shape ", shape, ", which is too large to exist");
}

void check_layout(Argument argument, const View& view) {
  if (to_string(view.format) == "invalid")
    argument.refuse(" has the unknown format ", int(view.format));
  check_shape(argument, view.shape);
  if (is_blocks(view.format)) check_blocks(argument, view);
  if (view.group < 0 || view.group > max_extent)
    argument.refuse(" has the group size ", view.group);
  if (view.group != 0 && !is_grouped(view.format) && view.group != scale_span(view.format)) {
    argument.refuse(" has the group size ", view.group, ", but is ", view.format,
                    " and not int8, int4, uint4 or fp8_e4m3");
  }
  if (is_int4(view.format) && view.group % mx_block != 0) {
    argument.refuse(" has the group size ", view.group, ", but ", view.format,
                    " needs a multiple of ", mx_block);
  }
  if (is_weights_only(view.format) && !argument.is_weights)
    argument.refuse(" cannot be ", view.format, ", which is only for weights");
}

void check_input(Argument argument, const View& view) {
  check_layout(argument, view);
  const auto [data, scales, extras] = footprints(view);
  if (data.is_null()) argument.refuse(" has the shape ", view.shape, ", but its data is null");
  if (scales.is_null()) argument.refuse(" is ", view.format, ", but its scales are null");
  if (view.format == Format::uint4 && !scales.empty() && view.extras == nullptr)
    argument.refuse(" is uint4, but its zero points are null");
  if (data.is_too_wide() || scales.is_too_wide() || extras.is_too_wide())
    argument.refuse(" has strides that reach beyond any memory");
}

void check_output(Argument argument, const View& view) {
  check_input(argument, view);
  const auto [data, scales, extras] = footprints(view);
  if (data.overlaps_itself() || scales.overlaps_itself() || extras.overlaps_itself()) {
    argument.refuse(" has strides that make its elements overlap");
  }
  if (data.overlaps(scales)) argument.refuse(" has data and scales that overlap");
  if (extras.overlaps(data) || extras.overlaps(scales))
    argument.refuse(" has extras that overlap its data or scales");
}

void check_floats(Argument argument, const View& view) {
  if (!is_float(view.format))
    argument.refuse(" must be float32, bfloat16 or float16, not ", view.format);
}

void check_same_shape(Argument argument, const Shape& shape, const Shape& expected) {
  Shape ranked = shape;
  ranked.rank = expected.rank;
  if (ranked != expected) argument.refuse(" has the shape ", shape, ", but must be ", expected);
}

bool same_view(const View& a, const View& b) {
  const auto same = [](Index count, Index first, Index second) {
    return count <= 1 || first == second;
  };
  return a.format == b.format && a.data == b.data && !is_quantized(a.format) &&
         same(a.shape.matrices, a.strides.matrix, b.strides.matrix) &&
         same(a.shape.rows, a.strides.row, b.strides.row) &&
         same(a.shape.columns, a.strides.column, b.strides.column);
}

void check_apart(Argument argument, const View& out, const char* other_name, const View& other) {
  for (const Footprint& written : footprints(out)) {
    for (const Footprint& read : footprints(other)) {
      if (written.overlaps(read)) argument.refuse(" overlaps ", other_name, " in memory");
    }
  }
}

}  // namespace tilefold::detail
