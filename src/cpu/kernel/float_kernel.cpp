// Any operands as bfloat16 or float32. Expanding the weights applies all their scales but those of
// int8, whose groups are summed one by one. The few results that involve Inf, NaN or an extreme
// scale are computed again in float64.
#include <numeric>

#include "cpu/kernel/segment_walk.hpp"
#include "cpu/scaled_tiles.hpp"

namespace tilefold::detail {
namespace {

class FloatKernel final : public SegmentWalk {
 public:
  FloatKernel(Arena& arena, const Team& team, const Operation& op)
      : SegmentWalk(arena, team, op, op.path.engine == Engine::bfloat16 ? "bfloat16" : "float32"),
        decode_(is_blocks(op.path.w) ? kernels_.scaled->of(op.path.w).decode : nullptr),
        totals_(arena.take<float>(op.path.grouped() ? op.blocking.block_rows * panel_width : 0)),
        exact_(arena.take<double>((std::min(op.blocking.block_rows, engine_.shape.rows) + 1) *
                                  op.size.k)),
        block_(arena.take<float>(decode_ == nullptr ? 0 : mx_block * panel_width)) {}

 private:
  void begin_chunk(const Piece& piece) override {
    if (decode_ == nullptr) return SegmentWalk::begin_chunk(piece);
    decode_(*piece.panel, piece.blocks, reinterpret_cast<float*>(expanded_));
  }

  void end_segment(const RowTile& tile, const Piece& chunk, Index segment) override {
    const Path& path = op_.path;
    const Index rows = tile.rows.size();
    if (segment == 0) std::fill_n(totals(tile), rows * panel_width, 0.0F);
    kernels_.sum.add_scaled_float(
        {sums(tile), false, rows,
         path.w_group > 0 ? column_scales(*chunk.panel, segment) : ones.data(),
         path.a_group > 0 ? row_scales(tile, segment) : ones.data()},
        totals(tile));
  }

  ScaleJob finish(const RowTile& tile, const Panel& panel) override {
    float* floats = op_.path.grouped() ? totals(tile) : reinterpret_cast<float*>(sums(tile));
    if (tile.extreme_rows != 0 || panel.notes->extreme_columns != 0) {
      redo_extremes(tile, panel, floats);
    }
    return result(tile, panel, floats, false);
  }

  /// The exact values of a column, from 0 to `k`, without the scales of int8.
  void read_column(const Panel& panel, Index column, Index k, double* values) const {
    if (decode_ == nullptr) return unpack_column(panel, column, k, values);
    for (Index i = 0; i < k; ++i) {
      if (i % mx_block == 0) decode_(panel, {i / mx_block, i / mx_block + 1}, block_);
      values[i] = block_[i % mx_block * panel_width + column];
    }
  }

  void redo_extremes(const RowTile& tile, const Panel& panel, float* results) {
    const Segments& segments = a_.segments();
    const Index k = op_.size.k;
    const Index rows = tile.rows.size();
    double* const w = exact_ + rows * k;
    for (Index row = 0; row < rows; ++row) {
      a_.reader().exact_values(op_.a, op_.a.row(rows_.begin + tile.rows.begin + row),
                               exact_ + row * k);
    }
    for (Index column = 0; column < panel_width; ++column) {
      const std::uint32_t redone =
          (panel.notes->extreme_columns >> column & 1) != 0 ? ~0U : tile.extreme_rows;
      if (redone != 0) read_column(panel, column, segments.k().end, w);
      for (Index row = 0; row < rows; ++row) {
        if ((redone >> row & 1) == 0) continue;
        double total = 0;
        for (Index segment = 0; segment < segments.count(); ++segment) {
          const Range range = segments.range(segment);
          double sum = std::inner_product(w + range.begin, w + range.end,
                                          exact_ + row * k + range.begin, 0.0);
          if (op_.path.w_group > 0) sum *= column_scales(panel, segment)[column];
          if (op_.path.a_group > 0) sum *= row_scales(tile, segment)[row];
          total += sum;
        }
        results[row * panel_width + column] = static_cast<float>(total);
      }
    }
  }

  float* totals(const RowTile& tile) const { return totals_ + tile.rows.begin * panel_width; }

  /// Null unless the weights are blocks with their own scales.
  decltype(ScaledTiles::decode) decode_;
  float* totals_;
  double* exact_;
  float* block_;
};

}  // namespace

KernelChoice float_kernel(const Kernels& kernels, const Path& path) {
  return {kernels[path.engine].shape, make_kernel<FloatKernel>};
}

}  // namespace tilefold::detail
