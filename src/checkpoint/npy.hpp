// NumPy's .npy: a short header that is a Python dictionary, and then the elements.
#pragma once

#include "checkpoint/stored_tensor.hpp"

namespace tilefold::detail {

/// A dense array in C order.
struct FloatArray {
  Dimensions shape;
  std::vector<float> values;
};

bool is_npy(Bytes file);

/// Reads float16, float32 or float64, of either byte order, in C or Fortran order.
FloatArray parse_npy(Bytes file);

/// What comes before the elements of a float32 array in C order.
std::string npy_header(const Dimensions& shape);

}  // namespace tilefold::detail
