#include "cpu/kernel/integer_kernel.hpp"

namespace tilefold::detail {

IntegerKernel::IntegerKernel(Arena& arena, const Team& team, const Operation& op)
    : SegmentWalk(arena, team, op, team.kernels()[op.path.engine].shape,
                  op.path.exact_mx() ? "mx" : "int8"),
      adds_doubles_(op.path.exact_mx() || op.path.precise),
      doubles_(arena.take<double>(adds_doubles_ ? op.blocking.block_rows * panel_width : 0)) {
  const Index longest = std::max(op.blocking.expanded_chunk, op.blocking.packed_chunk);
  const Index blocks = is_mx(op.path.w) ? divide_up(op.size.k, mx_block) : 0;
  block_units_ = arena.take<float>(std::min(longest, blocks) * panel_width);
}

void IntegerKernel::begin_chunk(const Piece& piece) {
  SegmentWalk::begin_chunk(piece);
  if (has_block_units(*piece.panel)) kernels_.sum.decode_scales(piece, block_units_);
}

bool IntegerKernel::is_stepwise(const RowTile& tile, const Panel& panel) const {
  return op_.path.grouped() || !tile.folded || has_block_units(panel);
}

void IntegerKernel::end_segment(const RowTile& tile, const Piece& chunk, Index segment) {
  const bool has_row_scales = a_.has_segment_scales() || !op_.path.a_scale_follows();
  ScaleJob job = {sums(tile), true, tile.rows.size(), ones.data(),
                  has_row_scales ? row_scales(tile, segment) : ones.data()};
  if (has_block_units(*chunk.panel)) {
    const Index block = a_.segments().range(segment).begin / mx_block;
    job.column_scales = block_units_ + (block - chunk.blocks.begin) * panel_width;
  } else if (!op_.path.w_scale_follows()) {
    job.column_scales = column_scales(*chunk.panel, segment);
  }
  if (!adds_doubles_) return add_to_totals(job, tile, segment);
  double* const totals = doubles_ + tile.rows.begin * panel_width;
  if (segment == 0) std::fill_n(totals, job.rows * panel_width, 0.0);
  kernels_.sum.add_scaled_double(job, totals);
}

ScaleJob IntegerKernel::finish(const RowTile& tile, const Panel& panel) {
  if (!is_stepwise(tile, panel)) return finish_whole(tile, panel);
  if (!adds_doubles_) return result(tile, panel, totals(tile), false);
  auto* const floats = reinterpret_cast<float*>(sums(tile));
  kernels_.sum.round_to_float(doubles_ + tile.rows.begin * panel_width, tile.rows.size(), floats);
  return result(tile, panel, floats, false);
}

ScaleJob IntegerKernel::finish_whole(const RowTile& tile, const Panel& panel) {
  const Path& path = op_.path;
  ScaleJob job = result(tile, panel, sums(tile), true);
  if (!path.exact_mx()) return job;
  if (path.a == Format::int8 && op_.options->steps.empty()) {
    // Unless a Step looks at the sums, the units may as well be the weights' scales.
    job.column_scales = panel.scales();
    return job;
  }
  kernels_.epilogue.dequantize(
      {job.sums, true, job.rows, path.w == Format::mxfp4 ? panel.scales() : nullptr,
       path.a == Format::mxfp4 ? tile.scales + tile.rows.begin : nullptr},
      nullptr, reinterpret_cast<float*>(sums(tile)));
  job.integers = false;
  return job;
}

KernelChoice integer_kernel(const Kernels& kernels, const Path& path) {
  return {kernels[path.engine].shape, make_kernel<IntegerKernel>};
}

}  // namespace tilefold::detail
