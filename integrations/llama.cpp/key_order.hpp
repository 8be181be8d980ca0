// Attention adds up keys in order, but llama.cpp puts a token in whichever cell of its cache is
// free. After other requests, or once a sliding window has wrapped, the cells' order is an accident
// of the batches. So the plug-in notes each cell's position as it is written, and sorts by that.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "graph.hpp"

namespace tilefold::ggml {

/// Consecutive queries of one slice of a FLASH_ATTN_EXT node, and the keys that any of them sees.
struct KeySelection {
  std::int64_t slice;
  std::int64_t first_query;
  std::int64_t queries;
  /// Rows of the slice's cache, by position.
  std::vector<std::int32_t> rows;
  /// The float16 mask of `[queries, rows]`, or nothing if that is the node's from `first_column`
  /// on.
  std::vector<std::uint16_t> mask;
  std::int64_t first_column;
};

/// The slice of keys or values that a slice of queries reads.
inline std::int64_t slice_of(const ggml_tensor& cache, const ggml_tensor& attention,
                             std::int64_t slice) {
  return slice / (attention.src[0]->ne[3] / cache.ne[3]);
}

/// The inputs of a graph that give each of its tokens' cell and position. Both or neither are null.
struct NewTokens {
  const ggml_tensor* cells = nullptr;
  const ggml_tensor* positions = nullptr;

  /// Looks for them among the nodes before `attention`.
  static NewTokens find(const ggml_tensor& attention, std::span<ggml_tensor* const> earlier);
};

/// What is known of one layer's cache of keys.
class KeyOrder {
 public:
  /// Notes the tokens that have just been written, and cuts the queries into runs. Needs a mask.
  std::vector<KeySelection> select(const ggml_tensor& attention, const NewTokens& tokens);

 private:
  struct Cell {
    std::int32_t position = 0;
    /// Of the key. The host also writes cells outside any graph, as when it restores a prompt.
    std::size_t hash = 0;
  };

  void note(const ggml_tensor& keys, const NewTokens& tokens);
  void sort(const ggml_tensor& attention, std::int64_t slice,
            std::vector<std::int32_t>& columns) const;

  std::vector<Cell> cells_;
};

}  // namespace tilefold::ggml
