// The walk over a batch of panels that the scaled and the decoded kernel share. It decides which
// columns meet in a vector, cuts K into pieces that stay in cache, fetches ahead, and hands the
// totals to the epilogue.
//
// Weights that lie in rows, as a GGUF file has them, are read through one *pass* after another. A
// pass takes one row for each lane. Those are not neighbours: each lane walks its own run of
// consecutive rows, because a core draws far more bandwidth from many long streams than from one.
//
//   rows of the batch    0 1 2 3 | 4 5 6 7 | 8 9 10 11 | ...
//   lane                    0    |    1    |     2     | ...
//   pass                 0 1 2 3 | 0 1 2 3 | 0 1  2  3 | ...
#pragma once

#include "cpu/kernel/staged_rows.hpp"
#include "cpu/scaled_tiles.hpp"

namespace tilefold::detail {

class ColumnWalk : public MatmulKernel {
 public:
  Route multiply(const Weights& w, Index matrix, Range panels, Consumer consume) final;

 protected:
  /// How the rows that are staged want to be walked.
  struct Plan {
    Range rows;
    Range k;
    /// Those of `k`, from the start of a span on.
    Range blocks;
    /// The blocks in a chunk, and the bytes that each takes in all the staged rows.
    Index chunk = 0;
    Index staged_bytes = 0;
    /// The rows of a panel's totals, with any that pad the last tile.
    Index height = 0;
    /// If there is one, it takes the place of `expand` and `add_chunk`.
    DirectTile direct = nullptr;
    /// The share of the fetching that `add_chunk` does, as a number of rows.
    Index fetching_rows = 0;
  };

  /// `form` is the largest that the kernel will ask for.
  ColumnWalk(Arena& arena, const Team& team, const Operation& op, const RowForm& form);
  ~ColumnWalk() = default;

  /// Stages the rows, and plans their walk in chunks of `chunk` blocks.
  void prepare(Range rows, const RowForm& form, const Summing& summing, Index chunk,
               DirectTile direct);
  /// A tile's words from a block of K on.
  const Word* words(const RowTile& tile, Index block) const {
    return a_.words(tile, block - plan_.blocks.begin);
  }

  /// Before and after the products of a batch.
  virtual void begin_batch() {}
  virtual Route end_batch() = 0;
  /// Reads some columns into the chunk, from its block `block` and its column `column` on.
  virtual void expand(const Columns& from, Index block, Index column, Streams& streams) = 0;
  /// Adds the products of the chunk to `[rows][32]` totals. `streams.rate` is for one row and
  /// block.
  virtual void add_chunk(Range blocks, float* totals, Streams& streams) = 0;

  const Operation& op_;
  const Kernels& kernels_;
  const ScaledTable& table_;
  StagedRows a_;
  Plan plan_;

 private:
  /// Consecutive rows of the weights, and the passes that take them.
  struct Run {
    Range rows;
    Index first_pass;
    Index passes;
  };

  /// The rows that one pass reads.
  struct Pass {
    const std::byte* bytes;
    Index stride;
    /// The lanes that have a row, and the blocks that all the lanes can read where they lie.
    Index lanes;
    Index safe_blocks;
  };

  void cut_runs(const Weights& w, Range panels);
  void add_run(Range rows, Index passes, Index pitch);
  Pass pass(const View& rows, Index index) const;
  template <typename Use>
  void for_each_piece(const Pass& pass, Range blocks, const Use& use) const;
  Index k_block() const;
  Streams streams(const Weights& w) const;
  void walk_directly(const Weights& w, Index matrix, Range panels);
  void multiply_rows(const View& rows, Index panel, Range blocks, Streams streams);
  void multiply_panel(const Panel& panel, Index index, Range blocks, Streams streams);
  void finish_rows(const View& rows, const ColumnOrder& order, Range panels, Consumer consume);
  void finish_panels(const Weights& w, Index matrix, Range panels, Consumer consume);

  float* totals(Index panel) const { return totals_ + panel * panel_floats_; }

  const bool fetches_;
  const bool avoids_aliasing_;
  /// A reader of rows takes so many blocks at a time, which have so many bytes.
  const Index unit_blocks_;
  const Index unit_bytes_;
  const Index row_bytes_;

  /// The batch. The gate and the up of paired columns have runs of their own.
  std::array<Run, 4> runs_{};
  Index run_count_ = 0;
  /// How many rows further on a batch like this one would start.
  Index next_batch_ = 0;
  Index panel_count_ = 0;
  Index panel_floats_ = 0;

  float* totals_;
  /// A few rows of totals in the order of their columns, and then one panel of those.
  float* lines_;
  float* tile_;
  /// One unit of each lane's row, where reading it in place could leave the tensor.
  std::byte* copies_;
};

}  // namespace tilefold::detail
