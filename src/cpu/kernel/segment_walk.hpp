// The walk along K that the int8, MX and float kernels share. It goes chunk by chunk, fetches
// ahead, expands the weights, and runs the tiles and the sparse passes. What becomes of the sums is
// left to the kernel.
#pragma once

#include "cpu/kernel/kernel.hpp"
#include "cpu/kernel/staged_rows.hpp"

namespace tilefold::detail {

/// The same factor for each column.
constexpr std::array<float, panel_width> filled(float factor) {
  std::array<float, panel_width> factors{};
  factors.fill(factor);
  return factors;
}

class SegmentWalk : public PanelKernel {
 public:
  void stage(Range rows, Range k) final;

 protected:
  Route multiply_panel(const Weights& w, Index matrix, Index panel_index,
                       TileConsumer consume) final;

  /// `name` is that of the Route.
  SegmentWalk(Arena& arena, const Team& team, const Operation& op, const char* name);
  ~SegmentWalk() = default;

  /// Before the tiles run on a chunk.
  virtual void begin_chunk(const Piece& piece);
  /// Whether each segment has its own sums. If not, one sum runs through all of K.
  virtual bool is_stepwise(const RowTile& tile, const Panel& panel) const;
  /// Takes the sums of a segment, which ended in `chunk`.
  virtual void end_segment(const RowTile& tile, const Piece& chunk, Index segment) = 0;
  /// Takes the last sums, if K is not empty.
  virtual ScaleJob finish(const RowTile& tile, const Panel& panel) = 0;

  Word* sums(const RowTile& tile) const { return sums_ + tile.rows.begin * panel_width; }
  /// A segment's scales: those of int8 weights, or the units of folded ones.
  const float* column_scales(const Panel& panel, Index segment) const;
  const float* row_scales(const RowTile& tile, Index segment) const {
    return a_.scales(segment) + tile.rows.begin;
  }
  /// Final sums, with the scales that either operand has for whole rows.
  ScaleJob result(const RowTile& tile, const Panel& panel, const void* totals, bool integers) const;

  /// Factors that change nothing.
  static constexpr auto ones = filled(1);

  const Operation& op_;
  const Kernels& kernels_;
  const EngineKernels& engine_;
  Range rows_;
  StagedRows a_;
  Word* expanded_;

 private:
  Fetch fetch_ahead(const Panel& panel, Range blocks) const;
  void fetch_notes(const Weights& w, Index matrix, Index index) const;
  /// Inline, or copying `fetch` through the stack waits for all the stores of the last tile.
  [[gnu::always_inline]] inline void add_chunk(const Chunk& chunk, Index tile_index,
                                               const Piece& piece, Fetch fetch);
  void add_segments(const Chunk& chunk, Index tile_index, const Piece& piece, Fetch fetch);
  void add_piece(const TileJob& job, Index tile_index, Index staged);
  void add_corrections(const RowTile& tile, const Panel& panel, Range blocks, Index staged);

  const char* name_;
  const Tuning& tuning_;
  const Tiles* tiles_ = nullptr;
  Word* sums_;
  /// For each tile, the first wide word not yet added.
  const WideWord** wide_;
};

}  // namespace tilefold::detail
