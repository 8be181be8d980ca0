// Views of DLPack arrays, for the calls that a model makes hundreds of times for each token. They
// take the arrays as they are, where the other operators have Python make an Operand of each.
#pragma once

#include "binding.hpp"

namespace tilefold::python {

using HostArray = nb::ndarray<nb::ro, nb::device::cpu>;

/// NumPy has no bfloat16, so uint16 stands for it.
inline Format float_format(const HostArray& array) {
  using Code = nb::dlpack::dtype_code;
  const auto code = static_cast<Code>(array.dtype().code);
  const int bits = array.dtype().bits;
  if (code == Code::Float && bits == 32) return Format::float32;
  if (code == Code::Float && bits == 16) return Format::float16;
  if ((code == Code::Bfloat || code == Code::UInt) && bits == 16) return Format::bfloat16;
  detail::fail("an array is not float32, bfloat16 or float16");
}

/// Floats whose leading dimensions merge into rows. Python hands over only outputs that it may
/// write.
inline MutableView rows_of(const HostArray& array) {
  if (array.ndim() == 0) detail::fail("an array has no dimensions");
  const std::size_t last = array.ndim() - 1;
  MutableView view(float_format(array), {1, array.shape_ptr()[last]},
                   const_cast<void*>(array.data()));
  if (view.shape.columns > 1) view.strides.column = array.stride(last);
  for (std::size_t axis = last; axis-- > 0;) {
    const std::int64_t count = array.shape_ptr()[axis];
    if (count > 1 && view.shape.rows == 1) view.strides.row = array.stride(axis);
    if (count > 1 && array.size() > 0 && array.stride(axis) != view.strides.row * view.shape.rows) {
      detail::fail("an array's leading dimensions do not merge into rows");
    }
    view.shape.rows *= count;
  }
  return view;
}

inline std::optional<View> rows_of(const std::optional<HostArray>& array) {
  return array ? std::optional<View>(rows_of(*array)) : std::nullopt;
}

}  // namespace tilefold::python
