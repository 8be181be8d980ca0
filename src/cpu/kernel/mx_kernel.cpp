// Integers, where either operand is MXFP4. If both fold, one int32 sum runs through all of K. If
// not, each block's sum is scaled and added up in float64, which gives the same bits. The
// scaled kernel does that faster, and takes the panels of weights that do not fold.
#include <utility>

#include "cpu/kernel/segment_walk.hpp"

namespace tilefold::detail {
namespace {

class MxKernel final : public SegmentWalk {
 public:
  MxKernel(Arena& arena, const Team& team, const Operation& op)
      : SegmentWalk(arena, team, op, "mx"),
        totals_(arena.take<double>(op.blocking.block_rows * panel_width)) {
    const Index longest = std::max(op.blocking.expanded_chunk, op.blocking.packed_chunk);
    const Index blocks = is_mx(op.path.w) ? divide_up(op.size.k, mx_block) : 0;
    block_units_ = arena.take<float>(std::min(longest, blocks) * panel_width);
  }

 private:
  bool has_block_units(const Panel& panel) const {
    return op_.path.engine == Engine::mxfp4 && !panel.notes->folded;
  }

  void begin_chunk(const Piece& piece) override {
    SegmentWalk::begin_chunk(piece);
    if (has_block_units(*piece.panel)) kernels_.sum.decode_scales(piece, block_units_);
  }

  bool is_stepwise(const RowTile& tile, const Panel& panel) const override {
    return op_.path.grouped() || !tile.folded || has_block_units(panel);
  }

  void end_segment(const RowTile& tile, const Piece& chunk, Index segment) override {
    ScaleJob job = {sums(tile), true, tile.rows.size(), ones.data(),
                    op_.path.a_scale_follows() ? ones.data() : row_scales(tile, segment)};
    if (has_block_units(*chunk.panel)) {
      const Index block = a_.segments().range(segment).begin / mx_block;
      job.column_scales = block_units_ + (block - chunk.blocks.begin) * panel_width;
    } else if (!op_.path.w_scale_follows()) {
      job.column_scales = column_scales(*chunk.panel, segment);
    }
    if (segment == 0) std::fill_n(totals(tile), job.rows * panel_width, 0.0);
    kernels_.sum.add_scaled_double(job, totals(tile));
  }

  ScaleJob finish(const RowTile& tile, const Panel& panel) override {
    auto* floats = reinterpret_cast<float*>(sums(tile));
    if (is_stepwise(tile, panel)) {
      kernels_.sum.round_to_float(totals(tile), tile.rows.size(), floats);
    } else if (op_.path.a == Format::int8 && op_.options->steps.empty()) {
      // Unless a Step looks at the sums, the units may as well be the weights' scales.
      ScaleJob job = result(tile, panel, floats, true);
      job.column_scales = panel.scales();
      return job;
    } else {
      const ScaleJob units = {
          floats, true, tile.rows.size(), op_.path.w == Format::mxfp4 ? panel.scales() : nullptr,
          op_.path.a == Format::mxfp4 ? row_scales(tile, a_.segments().count()) : nullptr};
      kernels_.epilogue.dequantize(units, nullptr, floats);
    }
    return result(tile, panel, floats, false);
  }

  double* totals(const RowTile& tile) const { return totals_ + tile.rows.begin * panel_width; }

  double* totals_;
  /// Of each block of the chunk, if the weights are MXFP4 and not folded.
  float* block_units_;
};

/// Gives each panel to one of two kernels, which stages the rows when it first needs them.
class ByPanel final : public MatmulKernel {
 public:
  ByPanel(Arena& arena, const Team& team, const Operation& op)
      : kernels_{scaled_kernel(team.kernels(), op.path, op.w->stored).make(arena, team, op),
                 make_kernel<MxKernel>(arena, team, op)} {}

  void stage(Range rows, Range k) override {
    rows_ = rows;
    k_ = k;
    staged_ = {};
  }

  Route multiply(const Weights& w, Index matrix, Index panel, Consumer consume) override {
    const std::size_t which = w.notes[w.index(matrix, panel)].folded ? 1 : 0;
    if (!std::exchange(staged_[which], true)) kernels_[which]->stage(rows_, k_);
    return kernels_[which]->multiply(w, matrix, panel, consume);
  }

 private:
  std::array<MatmulKernel*, 2> kernels_;
  std::array<bool, 2> staged_{};
  Range rows_;
  Range k_;
};

}  // namespace

KernelChoice mx_kernel(const Kernels& kernels, const Path& path) {
  const bool by_panel = path.engine == Engine::mxfp4 && path.segment() == mx_block;
  return {kernels[path.engine].shape, by_panel ? make_kernel<ByPanel> : make_kernel<MxKernel>};
}

}  // namespace tilefold::detail
