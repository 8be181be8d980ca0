// Integers, where either operand is MXFP4 or the rows are `precise`. If both fold, one int32 sum
// runs through all of K. If not, each block's sum is scaled and added up in float64, which gives
// the same bits.
#include "cpu/kernel/segment_walk.hpp"

namespace tilefold::detail {
namespace {

class MxKernel final : public SegmentWalk {
 public:
  MxKernel(Arena& arena, const Team& team, const Operation& op)
      : SegmentWalk(arena, team, op, op.path.exact_mx() ? "mx" : "int8"),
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
                    a_.has_segment_scales() ? row_scales(tile, segment) : ones.data()};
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

}  // namespace

KernelChoice mx_kernel(const Kernels& kernels, const Path& path) {
  return {kernels[path.engine].shape, make_kernel<MxKernel>};
}

}  // namespace tilefold::detail
