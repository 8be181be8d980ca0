// A tensor in a file, whatever the container. Once a reader has returned it, its shape is within
// the limits and, if its type is known, agrees with its bytes.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/mapped_file.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::detail {

static_assert(std::endian::native == std::endian::little, "the files are little-endian");

using Dimensions = std::vector<std::int64_t>;

/// As in "[4, 2880]".
std::string to_text(const Dimensions& dimensions);

/// The product of the dimensions. Throws if they or the name are beyond the limits.
std::int64_t count_elements(std::string_view name, const Dimensions& dimensions);

/// The format of "F32", "BF16" and "F16".
std::optional<Format> float_format(std::string_view dtype);

[[noreturn]] void fail_truncated(std::size_t has, std::uint64_t needs);

/// A dense array in C order.
struct FloatArray {
  Dimensions shape;
  std::vector<float> values;
};

struct StoredTensor {
  std::string name;
  std::string dtype;
  Dimensions shape;
  Bytes bytes;
  /// Null if the bytes are the caller's.
  const MappedFile* file = nullptr;

  std::int64_t elements() const { return count_elements(name, shape); }
  /// As in "'lm_head.weight' (BF16 [8, 4])".
  std::string label() const;
  /// Converts the elements from `first` on. The type is F64 or has a `float_format`.
  void read_floats(std::int64_t first, std::span<float> out) const;
  /// All the elements. Throws unless they are floats.
  FloatArray to_floats() const;
  /// Whether every element is zero, whatever the type.
  bool is_zero() const;
  void release(Bytes part) const {
    if (file != nullptr) file->release(part);
  }
};

}  // namespace tilefold::detail
