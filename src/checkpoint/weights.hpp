// The weights of one linear module. Quantization tools differ in what they call the tensors and in
// little else, so the scheme is told from the types and shapes of the weight and its scale.
#pragma once

#include "checkpoint/store.hpp"

namespace tilefold::detail {

/// What follows the name of a module in the name of its weights. The empty one must come last.
inline constexpr std::string_view weight_suffixes[] = {".weight", ".weight_packed", "_blocks",
                                                       ".blocks", ".qweight",       ""};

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
  /// and releases the pages read. Floats go to any format, and the rest only to their own.
  void read(std::int64_t matrix, std::int64_t first, const MutableView& out, ScaleRule rule,
            const Context& context) const;
  /// How many rows are worth reading at a time.
  std::int64_t rows_per_chunk() const;
};

/// Throws if the weights are missing or inconsistent, or in a scheme that is not supported.
StoredWeights find_weights(const Store& store, const std::string& module);

/// Checks the `group` that floats are to be quantized with.
void check_group_option(std::string_view caller, std::optional<Format> format, std::int64_t group);

/// All the matrices, in the format that they have.
Tensor read_all(const StoredWeights& weights);

}  // namespace tilefold::detail
