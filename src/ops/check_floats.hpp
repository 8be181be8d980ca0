// Checks for the operators whose operands are all floats of known shapes.
#pragma once

#include "ops/check.hpp"

namespace tilefold::detail {

inline void check_float_output(const char* op, const MutableView& out, const Shape& shape) {
  check_output({op, "out"}, out);
  check_floats({op, "out"}, out);
  check_same_shape({op, "out"}, out.shape, shape);
}

inline void check_float_input(Argument argument, const View& view, const Shape& shape,
                              const View& out) {
  check_input(argument, view);
  check_floats(argument, view);
  check_same_shape(argument, view.shape, shape);
  check_apart({argument.op, "out"}, out, argument.name, view);
}

}  // namespace tilefold::detail
