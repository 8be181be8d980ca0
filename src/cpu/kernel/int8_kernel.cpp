// int8 by int8. With a scale for each row, one int32 sum runs through all of K. Groups of a size
// that the scaled kernel lacks are summed one by one, and added up in float32.
#include "cpu/kernel/segment_walk.hpp"

namespace tilefold::detail {
namespace {

class Int8Kernel final : public SegmentWalk {
 public:
  Int8Kernel(Arena& arena, const Team& team, const Operation& op)
      : SegmentWalk(arena, team, op, "int8"),
        totals_(arena.take<float>(op.path.grouped() ? op.blocking.block_rows * panel_width : 0)) {}

 private:
  void end_segment(const RowTile& tile, const Piece& chunk, Index segment) override {
    const Index rows = tile.rows.size();
    if (segment == 0) std::fill_n(totals(tile), rows * panel_width, 0.0F);
    kernels_.sum.add_scaled_float(
        {sums(tile), true, rows, column_scales(*chunk.panel, segment), row_scales(tile, segment)},
        totals(tile));
  }

  ScaleJob finish(const RowTile& tile, const Panel& panel) override {
    return op_.path.grouped() ? result(tile, panel, totals(tile), false)
                              : result(tile, panel, sums(tile), true);
  }

  float* totals(const RowTile& tile) const { return totals_ + tile.rows.begin * panel_width; }

  float* totals_;
};

}  // namespace

KernelChoice int8_kernel(const Kernels& kernels) {
  return {kernels[Engine::int8].shape, make_kernel<Int8Kernel>};
}

}  // namespace tilefold::detail
