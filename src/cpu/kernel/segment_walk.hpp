// The walk along K that the integer and float kernels share. It goes chunk by chunk, fetches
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
  void stage(Range rows, Range k) override;

 protected:
  Route multiply_panel(const Weights& w, Index matrix, Index panel_index,
                       TileConsumer consume) override;

  /// `shape` is that of the vector tiles, and `name` that of the Route.
  SegmentWalk(Arena& arena, const Team& team, const Operation& op, const TileShape& shape,
              const char* name);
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
  /// Of a grouped path, to which `add_to_totals` adds the scaled sums of each segment.
  float* totals(const RowTile& tile) const { return totals_ + tile.rows.begin * panel_width; }
  void add_to_totals(const ScaleJob& job, const RowTile& tile, Index segment);
  /// `staged` is the copy of the first of `blocks`.
  void add_corrections(const RowTile& tile, const Panel& panel, Range blocks, Index staged);

  /// One of `shares` equal parts of the chunk that follows `blocks`. With none, it only runs far
  /// enough ahead to cover the latency.
  Fetch fetch_ahead(const Panel& panel, Range blocks, Index shares) const;
  void fetch_notes(const Weights& w, Index matrix, Index index) const;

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
  StagedRows a_;

 private:
  /// Inline, or copying `fetch` through the stack waits for all the stores of the last tile.
  [[gnu::always_inline]] inline void add_chunk(Index tile_index, const Piece& piece, Fetch fetch);
  void add_segments(Index tile_index, const Piece& piece, Fetch fetch);
  void add_piece(const TileJob& job, Index tile_index, Index staged);

  const TileShape& shape_;
  const char* name_;
  const Tuning& tuning_;
  const Tiles* tiles_ = nullptr;
  bool expands_ = false;
  Index chunk_count_ = 0;
  Word* expanded_;
  Word* sums_;
  float* totals_;
  /// For each tile, the first wide word not yet added.
  const WideWord** wide_;
};

}  // namespace tilefold::detail
