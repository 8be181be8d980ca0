// The weights of one linear module, whatever tool has quantized them. The scheme is told from the
// types and shapes of the tensors, and from the settings where those leave a doubt.
#pragma once

#include <functional>

#include "checkpoint/store.hpp"

namespace tilefold::detail {

/// What follows the name of a module in the name of its weights. The empty one must come last.
inline constexpr std::string_view weight_suffixes[] = {
    ".weight", ".weight_packed", "_packed", "_blocks", ".blocks", ".qweight", ""};

/// Some rows of one matrix.
struct RowSpan {
  std::int64_t matrix = 0;
  std::int64_t first = 0;
  std::int64_t count = 0;
};

/// `[N, K]`, or `[E, N, K]` if the module stacks its experts.
struct StoredWeights {
  /// Fills a contiguous view with those rows.
  using Reader = std::function<void(const RowSpan&, const MutableView&)>;

  const StoredTensor* data = nullptr;
  Format format = Format::float32;
  Shape shape;
  std::int64_t group = 0;
  /// Empty for floats.
  Reader reader = {};
  /// Those that make up the weights, `data` first.
  std::vector<const StoredTensor*> tensors = {};
  /// Static scales for activations. Tilefold's own are more accurate.
  std::vector<const StoredTensor*> ignored = {};
  /// Whether each matrix lies in the file as `[K, N]`. A `reader` has allowed for that.
  bool transposed = false;

  bool has(const StoredTensor* tensor) const;
  std::int64_t size_bytes() const;
  /// Floats only.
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

/// Like `find_weights`, but throws too if the module has a tensor that has no part, but for a bias.
StoredWeights find_weights_alone(const Store& store, const std::string& module);

/// Checks the `format` and `group` that floats are to be quantized with.
void check_format_options(std::string_view caller, std::optional<Format> format,
                          std::int64_t group);

/// The group that floats get when `group` is asked for: 0 means a row, or 128 in int4 and uint4.
std::int64_t group_or_default(Format format, std::int64_t group);

/// Throws unless the two can be rows of one matrix.
void check_same_format(const StoredWeights& one, const StoredWeights& other);

/// Room for one matrix of `shape` with rows like those of `stored`, in the format that it is to
/// have.
Tensor matrix_for(const StoredWeights& stored, const Shape& shape, std::optional<Format> format,
                  std::int64_t group);

/// Room for such rows as callers get them: as they are stored, but in the format that ggml's type
/// packs to.
Tensor unpacked_tensor(const StoredWeights& stored, const Shape& shape);

/// All the matrices, in an `unpacked_tensor`.
Tensor read_all(const StoredWeights& weights);

}  // namespace tilefold::detail
