// The weights of one linear module. Quantization tools differ in what they call the tensors and in
// little else, so the scheme is told from the types and shapes of the weight and its scale.
#pragma once

#include "checkpoint/store.hpp"

namespace tilefold::detail {

/// What follows the name of a module in the name of its weights. The empty one must come last.
inline constexpr std::string_view weight_suffixes[] = {
    ".weight", ".weight_packed", "_packed", "_blocks", ".blocks", ".qweight", ""};

/// `[N, K]`, or `[E, N, K]` if the module stacks its experts.
struct StoredWeights {
  const StoredTensor* data = nullptr;
  /// Null for floats, and for GGUF's blocks, which hold their own.
  const StoredTensor* scales = nullptr;
  Format format = Format::float32;
  Shape shape;
  std::int64_t group = 0;
  /// Whether each matrix lies in the file as `[K, N]`. Floats only.
  bool transposed = false;

  std::int64_t size_bytes() const;
  void transpose();

  /// Fills `out`, contiguous rows of K values, from the rows of one matrix that start at `first`,
  /// and releases the pages read. Floats go to any format, and the rest only to their own, or to
  /// that of an `unpacked_tensor`.
  void read(std::int64_t matrix, std::int64_t first, const MutableView& out, ScaleRule rule,
            const Context& context) const;
  /// How many rows are worth reading at a time.
  std::int64_t rows_per_chunk() const;
};

/// Throws if the weights are missing or inconsistent, or in a scheme that is not supported.
StoredWeights find_weights(const Store& store, const std::string& module);

/// The tensors that `find_weights` has used for a module, or knows to be of no concern.
std::vector<const StoredTensor*> tensors_of(const Store& store, const std::string& module,
                                            const StoredWeights& weights);

/// Like `find_weights`, but throws too if the module has any other tensor than those and a bias.
StoredWeights find_weights_alone(const Store& store, const std::string& module);

/// Checks the `format` and `group` that floats are to be quantized with.
void check_format_options(std::string_view caller, std::optional<Format> format,
                          std::int64_t group);

/// Throws unless the two can be rows of one matrix.
void check_same_format(const StoredWeights& one, const StoredWeights& other);

/// Room for one matrix of `shape` with rows like those of `stored`, in the format that it is to
/// have.
Tensor matrix_for(const StoredWeights& stored, const Shape& shape, std::optional<Format> format,
                  std::int64_t group);

/// Room for such rows as callers get them: as they are stored, but Q8_0 as int8 and ggml's MXFP4 as
/// mxfp4.
Tensor unpacked_tensor(const StoredWeights& stored, const Shape& shape);

/// All the matrices, in an `unpacked_tensor`.
Tensor read_all(const StoredWeights& weights);

}  // namespace tilefold::detail
