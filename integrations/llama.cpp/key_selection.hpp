// A cache that several sequences share holds their tokens in any cells, and a mask hides the rest.
// To save time, queries are cut into runs that see much the same cells, and each run reads only
// those. No result depends on the cuts.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "graph.hpp"

namespace tilefold::ggml {

/// What the selections of an attention node depend on.
struct MaskedKeys {
  /// Float16 or float32 of `[keys, queries, 1, slices]`, whose slices may repeat.
  const ggml_tensor* mask = nullptr;
  /// If present, the row of the cache that each column of the mask stands for, in each slice.
  const ggml_tensor* cells = nullptr;
  std::int64_t keys = 0;
  std::int64_t queries = 0;
  std::int64_t slices = 0;

  friend bool operator==(const MaskedKeys&, const MaskedKeys&) = default;
};

/// Consecutive queries of one slice, and the keys that any of them sees.
struct KeySelection {
  std::int64_t slice;
  std::int64_t first_query;
  std::int64_t queries;
  std::int64_t first_column = 0;
  std::int64_t keys = 0;
  /// The rows of the cache, or nothing if they are those from `first_column` on.
  std::vector<std::int32_t> rows = {};
  /// A mask of `[queries, keys]`, or nothing if it is the node's own from `first_column` on.
  std::vector<std::byte> mask = {};
  /// Whether the mask is zero up to each query's place, with the last query at the last key, and
  /// hides the rest. Then no layer needs to read it.
  bool is_causal = false;
};

/// Remembers the selections of two masks, since layers with and without a window take turns.
class KeySelections {
 public:
  const std::vector<KeySelection>& of(const MaskedKeys& keys);

  /// For when the masks may have changed.
  void forget() { kept_[0].keys = kept_[1].keys = {}; }

 private:
  struct Kept {
    MaskedKeys keys;
    std::vector<KeySelection> runs;
  };

  /// The one that was used last comes first.
  std::array<Kept, 2> kept_;
  /// Scratch space, for masks of either type.
  std::vector<std::uint16_t> seen_halves_;
  std::vector<std::uint32_t> seen_floats_;
};

}  // namespace tilefold::ggml
