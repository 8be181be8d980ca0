// NumPy's .npy: a short header that is a Python dictionary, and then the elements.
#pragma once

#include <memory>

#include "checkpoint/stored_tensor.hpp"

namespace tilefold::detail {

bool is_npy(Bytes file);

/// An array as little-endian elements in C order, with its type named as in safetensors.
struct NpyTensor {
  StoredTensor tensor;
  /// What `tensor` points to if the file's bytes had to be rearranged. Otherwise it is the file.
  std::unique_ptr<std::byte[]> storage;
};

/// Reads floats, integers and booleans, of either byte order, in C or Fortran order. Two bytes of
/// no type are BF16, which is how NumPy saves ml_dtypes' bfloat16.
NpyTensor parse_npy_tensor(Bytes file);

/// The same for floats only, which are converted.
FloatArray parse_npy(Bytes file);

/// What comes before the elements of a float32 array in C order.
std::string npy_header(const Dimensions& shape);

}  // namespace tilefold::detail
