// Tokens as they travel: already in the form that the layer's first matmul would give them, so each
// is converted once, by its own rank. A token is one record, with its scales.
#pragma once

#include "cpu/source.hpp"
#include "cpu/team.hpp"
#include "tilefold/experts.hpp"

namespace tilefold::detail {

class TokenPool {
 public:
  TokenPool(Arena& arena, const Experts& layer, Index tokens);

  Index record_bytes() const { return record_bytes_; }
  std::byte* record(Index token) const { return records_ + token * record_bytes_; }

  /// Converts the floats `x` to the first records.
  void fill(Team& team, const View& x) const;

  /// The tokens that `row_map` names, as A.
  Source source(const Index* row_map) const;

 private:
  /// Unless the path is `precise`, whose records are EncodedRows.
  MutableView view() const;

  Path path_;
  ScaleRule scale_rule_;
  Shape shape_;
  Index scales_offset_;
  Index record_bytes_;
  std::byte* records_;
};

}  // namespace tilefold::detail
