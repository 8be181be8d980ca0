// Checks of single arguments. They read formats, shapes and addresses but never data, so they serve
// every back end. `op` and `name` are what an error calls the operator and the argument.
#pragma once

#include <string_view>

#include "support/arithmetic.hpp"
#include "support/fail.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::detail {

/// No view spans more bytes or values than this, so sums and small multiples of sizes cannot
/// overflow.
inline constexpr Index max_extent = Index{1} << 48;

struct Argument {
  const char* op;
  const char* name;
  /// Whether it may be of a format that is only for weights.
  bool is_weights = false;

  template <typename... Parts>
  [[noreturn]] void refuse(const Parts&... parts) const {
    fail(op, ": ", name, parts...);
  }
};

template <typename Enum>
void check_enum(Argument argument, Enum value) {
  if (to_string(value) == "invalid") argument.refuse(" has the unknown value ", int(value));
}

inline bool has_no_values(const Shape& shape) {
  return shape.matrices == 0 || shape.rows == 0 || shape.columns == 0;
}

void check_shape(Argument argument, const Shape& shape);

/// The format, shape and group.
void check_layout(Argument argument, const View& view);

/// The same, and the pointers and strides.
void check_input(Argument argument, const View& view);

/// The same, and that no two elements share an address.
void check_output(Argument argument, const View& view);

void check_floats(Argument argument, const View& view);

/// That a view has this shape. Leading dimensions of 1 do not matter.
void check_same_shape(Argument argument, const Shape& shape, const Shape& expected);

bool same_view(const View& a, const View& b);

/// That writing the checked view `out` cannot change the checked view `other`.
void check_apart(Argument argument, const View& out, const char* other_name, const View& other);

}  // namespace tilefold::detail
