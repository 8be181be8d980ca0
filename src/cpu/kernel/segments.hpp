// K, cut where the scales change.
//
// A segment is a run of K whose products share their scales, so it is summed before they apply.
// Tiles only move by whole blocks of 32. A segment that starts or ends within a block therefore
// gets its own copy of that block of A, with zeros outside the segment. Staged blocks are numbered
// through all those copies.
#pragma once

#include "formats/weights.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold::detail {

class Segments {
 public:
  /// Cuts `k` at every multiple of `size`, or nowhere if that is 0.
  constexpr Segments(Range k, Index size)
      : k_(k),
        size_(size == 0 || size > max_size ? max_size : size),
        first_(k.begin / size_),
        count_(k.empty() ? 0 : at(k.end - 1) + 1),
        slot_(size_ % mx_block == 0
                  ? 0
                  : divide_up(size_, mx_block) + (mx_block % size_ != 0 ? 1 : 0)) {}

  constexpr Range k() const { return k_; }
  constexpr Index count() const { return count_; }
  /// The segments that have values in some blocks.
  constexpr Range touching(Range blocks) const {
    const Range within = k_.intersect({blocks.begin * mx_block, blocks.end * mx_block});
    return {at(within.begin), at(within.end - 1) + 1};
  }

  constexpr Range range(Index segment) const {
    return k_.intersect({(first_ + segment) * size_, (first_ + segment + 1) * size_});
  }

  /// Whether the staged blocks are simply the blocks of `k`.
  constexpr bool aligned() const { return slot_ == 0; }

  /// Where a segment has its copy of block `block`.
  constexpr Index staged(Index segment, Index block) const {
    if (aligned()) return block - k_.begin / mx_block;
    return segment * slot_ + block - range(segment).begin / mx_block;
  }

  constexpr Index staged_blocks() const {
    return aligned() ? blocks_of(k_).size() : count() * slot_;
  }

 private:
  static constexpr Index max_size = max_k + 1;

  constexpr Index at(Index k) const { return k / size_ - first_; }

  Range k_;
  Index size_;
  Index first_;
  Index count_;
  Index slot_;
};

}  // namespace tilefold::detail
