// What the readers of the quantization schemes share. A reader checks a module's tensors against
// each other, and returns StoredWeights that know how to copy rows out of them.
#pragma once

#include "checkpoint/weights.hpp"

namespace tilefold::detail {

using Suffixes = std::initializer_list<std::string_view>;

/// A module whose scheme is being told. It keeps account of the tensors that the reader has used.
class StoredModule {
 public:
  StoredModule(const Store& store, const std::string& name, const StoredTensor& its_data)
      : config(store.config), data(its_data), store_(store), name_(name), taken_{&its_data} {}

  /// The first tensor that the module has of these, or null.
  const StoredTensor* take(Suffixes suffixes);
  /// The same, but throws "its `what` missing", as with "scales are".
  const StoredTensor& need(Suffixes suffixes, std::string_view what);

  /// The weights of another module under the same parent, or null.
  const StoredTensor* sibling(std::string_view leaf) const;
  std::string_view leaf() const { return std::string_view(name_).substr(name_.rfind('.') + 1); }
  /// If the module is several matrices, one below the other, the first row of each. Otherwise
  /// empty.
  Dimensions parts(std::int64_t rows) const;

  /// The weights, with the tensors taken so far.
  StoredWeights weights(Format format, const Shape& shape, std::int64_t group,
                        StoredWeights::Reader reader) const;

  [[noreturn]] void refuse(std::string_view scheme) const;
  [[noreturn]] void fail_missing(std::string_view what, Suffixes suffixes) const;
  [[noreturn]] void fail_misfit(const StoredTensor& tensor, std::string_view what) const;

  const Config& config;
  const StoredTensor& data;

 private:
  const Store& store_;
  const std::string& name_;
  std::vector<const StoredTensor*> taken_;
};

/// `sizes` as a matrix or a stack, or else an error that names `tensor`.
Shape shape_of(const StoredTensor& tensor, const Dimensions& sizes);

/// Whether the tensor is `[N, columns]`, or `[E, N, columns]` for a stack. A last 1 may be left
/// out.
bool has_shape(const Dimensions& sizes, const Shape& shape, std::int64_t columns);

/// A tensor that holds the same number of bytes for each row of the weights.
struct RowBytes {
  const StoredTensor* tensor = nullptr;
  /// Of the weights.
  Shape shape;
  /// Unless 0, each matrix is transposed, in elements of so many bytes: 1 or 4.
  std::int64_t turned = 0;

  /// Copies the first `size` bytes of each of the rows, and releases the pages read.
  void copy(const RowSpan& rows, void* out, std::int64_t size) const;
  /// The same, into the data of `out`.
  void copy(const RowSpan& rows, const MutableView& out) const;
};

/// A tensor with one value for each block of the weights.
struct Grid {
  const StoredTensor* tensor = nullptr;
  /// The rows that share a value, and the columns as a View's `group`.
  std::int64_t height = 1;
  std::int64_t group = 0;
  /// The blocks in a row.
  std::int64_t columns = 1;
  Strides strides = {0, 0, 0};
  /// If the blocks start afresh in each part of a fused matrix, the first row of each.
  Dimensions parts = {};

  /// Which row of blocks holds this row of the weights.
  std::int64_t block_row(std::int64_t row) const;
  std::int64_t index(std::int64_t matrix, std::int64_t row, std::int64_t column) const {
    return matrix * strides.matrix + block_row(row) * strides.row + column * strides.column;
  }
  /// Writes `columns` floats for each of the rows. The tensor holds floats or E8M0 bytes.
  void read(const RowSpan& rows, void* out) const;
};

/// The grid in which `sizes` are those of blocks that the settings name, if there is one. Without
/// settings, any will do whose meaning is plain.
std::optional<Grid> find_grid(const std::set<ScaleBlock>& stated, const StoredTensor& tensor,
                              Dimensions sizes, const Shape& shape, const Dimensions& parts = {});
/// The grid of a module's scales, or else an error that names them. `turned` means that the scales
/// of each matrix are transposed.
Grid grid_of_scales(const StoredModule& module, const StoredTensor& scales, const Shape& shape,
                    bool turned = false);

/// `sizes`, with the last two swapped if `turned`.
Dimensions turn(Dimensions sizes, bool turned);

/// Whether integers in groups lie as `[K, N]`, as in AWQ and Quark.
inline bool has_turned_groups(const Config& config) {
  return config.layout == Layout::awq || config.quant_method == "quark";
}

/// A scale for each matrix, or for each part of a fused one. Throws unless all are positive and
/// finite.
class GlobalScales {
 public:
  /// Without a tensor, they are 1.
  GlobalScales(const StoredModule& module, const StoredTensor* tensor, const Shape& shape,
               bool divides);
  float at(std::int64_t matrix, std::int64_t row) const;
  /// Fills the extras of NVFP4.
  void read(const RowSpan& rows, const MutableView& out) const;

 private:
  Grid grid_;
  std::vector<float> factors_ = {1};
};

/// Takes zero points of any type that are all zero, and refuses others.
void take_zero_offsets(StoredModule& module);

// The readers. Each has `scales` of a type that suits it.

/// One byte for each weight.
StoredWeights int8_weights(StoredModule& module, const StoredTensor& scales);
StoredWeights fp8_weights(StoredModule& module, const StoredTensor& scales);
/// Two E2M1 values to a byte.
StoredWeights mxfp4_weights(StoredModule& module, const StoredTensor& scales);
StoredWeights nvfp4_weights(StoredModule& module, const StoredTensor& scales);
/// Integers in int32 words: compressed-tensors' pack-quantized, the `qweight` of GPTQ and AWQ, and
/// Quark's.
StoredWeights packed_weights(StoredModule& module, const StoredTensor& scales);
StoredWeights qweight_weights(StoredModule& module, const StoredTensor& scales);
StoredWeights quark_weights(StoredModule& module, const StoredTensor& scales);
/// ggml's blocks.
StoredWeights gguf_weights(StoredModule& module);

}  // namespace tilefold::detail
