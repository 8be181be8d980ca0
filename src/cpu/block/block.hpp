// Walks K for one block of rows and one panel: fetches ahead, expands the weights, and applies the
// scales that change along the way.
#pragma once

#include "cpu/block/staged_rows.hpp"

namespace tilefold::detail {

class Block {
 public:
  /// Gets the finished sums of a few rows of A, with the scales that are still to apply.
  using Consumer = FunctionRef<void(Range rows, const ScaleJob& sums)>;

  Block(Arena& arena, const Team& team, const Operation& op);

  /// Keeps what it has staged if it is the same, unless the tuning says otherwise.
  void stage(Range rows, Range k);

  void multiply(Index matrix, Index panel_index, Consumer consume);

 private:
  bool is_stepwise(const RowTile& tile, const Panel& panel) const;
  bool has_block_scales(const Panel& panel) const;
  Fetch fetch_ahead(const Panel& panel, Range blocks) const;
  void fetch_notes(Index matrix, Index index) const;
  void add_chunk(const Chunk& chunk, Index tile_index, const Piece& piece, Fetch fetch);
  void add_piece(const TileJob& job, Index tile_index, Index staged);
  void add_corrections(const RowTile& tile, const Panel& panel, Range blocks, Index staged);
  void add_to_total(const RowTile& tile, Index segment, const float* weight_scales);
  const float* column_scales(const Panel& panel, Index segment) const;
  ScaleJob finish(const RowTile& tile, const Panel& panel);
  void redo_extremes(const RowTile& tile, const Panel& panel, float* sums);

  Word* sums(const RowTile& tile) const { return sums_ + tile.rows.begin * panel_width; }
  template <typename T>
  T* total(const RowTile& tile) const {
    return reinterpret_cast<T*>(totals_ + tile.rows.begin * panel_width);
  }

  const Operation& op_;
  const Tuning& tuning_;
  const Kernels& kernels_;
  const EngineKernels& engine_;
  const Tiles* tiles_ = nullptr;
  Range rows_;
  StagedRows a_;

  Word* expanded_;
  Word* sums_;
  /// Of the scaled segments so far: float64 on the exact MX path, and otherwise float32.
  double* totals_;
  /// For each tile, the first wide word not yet added.
  const WideWord** wide_;
  /// The units of each block of the chunk, if MXFP4 weights are not folded.
  float* block_scales_;
  double* exact_;
};

}  // namespace tilefold::detail
