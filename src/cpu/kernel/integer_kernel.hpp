// Packed int8 or MXFP4 by integers, on the vector tiles. One int32 sum runs through all of K if
// each row and each column has one scale, or folds. Otherwise the sum of each segment is scaled and
// added to a total, which is float32 for int8 in groups and float64 on the other paths.
#pragma once

#include "cpu/kernel/segment_walk.hpp"

namespace tilefold::detail {

class IntegerKernel : public SegmentWalk {
 public:
  IntegerKernel(Arena& arena, const Team& team, const Operation& op);

 protected:
  /// Applies the units of folded operands, and leaves the scales of int8 to the epilogue.
  ScaleJob finish_whole(const RowTile& tile, const Panel& panel);

 private:
  void begin_chunk(const Piece& piece) final;
  bool is_stepwise(const RowTile& tile, const Panel& panel) const final;
  void end_segment(const RowTile& tile, const Piece& chunk, Index segment) final;
  ScaleJob finish(const RowTile& tile, const Panel& panel) final;

  bool has_block_units(const Panel& panel) const {
    return op_.path.engine == Engine::mxfp4 && !panel.notes->folded;
  }

  const bool adds_doubles_;
  double* doubles_;
  /// Of each block of the chunk, if the weights are MXFP4 and not folded.
  float* block_units_;
};

}  // namespace tilefold::detail
