// Packed weights as bfloat16 or float32. Expanding the weights applies all their scales but those
// of int8 and fp8_e4m3, whose groups are summed one by one. The few results that involve Inf, NaN
// or an extreme scale are computed again in float64.
#include <bit>
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/kernel/segment_walk.hpp"

namespace tilefold::detail {
namespace {

class FloatKernel final : public SegmentWalk {
 public:
  FloatKernel(Arena& arena, const Team& team, const Operation& op)
      : SegmentWalk(arena, team, op, op.kernel.shape,
                    op.path.engine == Engine::bfloat16 ? "bfloat16" : "float32"),
        exact_(arena.take<double>((std::min(op.blocking.block_rows, engine_.shape.rows) + 1) *
                                  op.size.k)),
        block_(arena.take<float>(mx_block * panel_width)) {
    exact_rows_.fill(-1);
  }

 private:
  const float* group_scales(const Panel& panel, Index segment) {
    return op_.path.w_group > 0 ? column_scales(panel, segment) : ones.data();
  }

  void end_segment(const RowTile& tile, const Piece& chunk, Index segment) override {
    add_to_totals({sums(tile), false, tile.rows.size(), group_scales(*chunk.panel, segment),
                   op_.path.a_group > 0 ? row_scales(tile, segment) : ones.data()},
                  tile, segment);
  }

  ScaleJob finish(const RowTile& tile, const Panel& panel) override {
    float* floats = op_.path.grouped() ? totals(tile) : reinterpret_cast<float*>(sums(tile));
    redo_extremes(tile, panel, floats);
    if (op_.path.w == Format::fp8_e4m3) {
      static constexpr auto units = filled(1 / e4m3_as_float16);
      kernels_.epilogue.dequantize({floats, false, tile.rows.size(), units.data(), nullptr},
                                   nullptr, floats);
    }
    return result(tile, panel, floats, false);
  }

  /// The exact values of row `row` of a tile, which stay while the next panels need them.
  const double* exact_row(const RowTile& tile, Index row) {
    double* const values = exact_ + (row + 1) * op_.size.k;
    const Index index = a_.rows().begin + tile.rows.begin + row;
    if (std::exchange(exact_rows_[row], index) != index) {
      a_.reader().exact_values(op_.a, op_.a.row(index), values);
    }
    return values;
  }

  /// A block of weights as `[32][32]` float32, without the scales of int8. It is exact but for the
  /// extreme columns of the formats that `unpack_column` takes.
  const float* read_block(const Panel& panel, Index block) const {
    const Range blocks = {block, block + 1};
    if (op_.path.w != Format::float32) {
      kernels_[Engine::float32].expand({&panel, blocks, nullptr}, reinterpret_cast<Word*>(block_));
    } else {
      for (Index k = 0; k < mx_block; ++k) {
        std::memcpy(block_ + k * panel_width, panel.words(block, k), word_row_bytes);
      }
    }
    return block_;
  }

  /// A segment's sum with the scales of any groups.
  double scaled(double sum, const RowTile& tile, Index row, const float* columns, Index column,
                Index segment) const {
    sum *= columns[column];
    return op_.path.a_group > 0 ? sum * row_scales(tile, segment)[row] : sum;
  }

  /// All the columns of the tile's rows that have a bit in `rows`.
  void redo_rows(const RowTile& tile, const Panel& panel, std::uint32_t rows, float* results) {
    using Row = std::array<double, panel_width>;
    const auto for_each_row = [&](const auto& visit) {
      for (std::uint32_t left = rows; left != 0; left &= left - 1) visit(std::countr_zero(left));
    };
    std::array<Row, max_tile_rows> totals;
    std::array<Row, max_tile_rows> sums;
    for_each_row([&](Index row) { totals[row] = {}; });
    for (Index segment = 0; segment < a_.segments().count(); ++segment) {
      const Range k = a_.segments().range(segment);
      for_each_row([&](Index row) { sums[row] = {}; });
      for (Index block = blocks_of(k).begin; block < blocks_of(k).end; ++block) {
        const Range part = k.intersect({block * mx_block, (block + 1) * mx_block});
        const float* w = read_block(panel, block) + part.begin % mx_block * panel_width;
        for_each_row([&](Index row) {
          kernels_.sum.add_exact(exact_row(tile, row) + part.begin, w, part.size(),
                                 sums[row].data());
        });
      }
      const float* columns = group_scales(panel, segment);
      for_each_row([&](Index row) {
        for (Index column = 0; column < panel_width; ++column) {
          totals[row][column] += scaled(sums[row][column], tile, row, columns, column, segment);
        }
      });
    }
    for_each_row([&](Index row) { std::ranges::copy(totals[row], results + row * panel_width); });
  }

  /// One column, which float32 may not hold.
  void redo_column(const RowTile& tile, const Panel& panel, Index column, float* results) {
    const Index end = a_.segments().k().end;
    unpack_column(panel, column, end, exact_);
    for (Index row = 0; row < tile.rows.size(); ++row) {
      double total = 0;
      for (Index segment = 0; segment < a_.segments().count(); ++segment) {
        const Range k = a_.segments().range(segment);
        const double sum = std::inner_product(exact_ + k.begin, exact_ + k.end,
                                              exact_row(tile, row) + k.begin, 0.0);
        total += scaled(sum, tile, row, group_scales(panel, segment), column, segment);
      }
      results[row * panel_width + column] = static_cast<float>(total);
    }
  }

  void redo_extremes(const RowTile& tile, const Panel& panel, float* results) {
    if (tile.extreme_rows != 0) redo_rows(tile, panel, tile.extreme_rows, results);
    for (std::uint32_t left = panel.notes->extreme_columns; left != 0; left &= left - 1) {
      redo_column(tile, panel, std::countr_zero(left), results);
    }
  }

  /// A column of weights, and then a tile's rows of A, whose numbers follow.
  double* exact_;
  std::array<Index, max_tile_rows> exact_rows_{};
  float* block_;
};

}  // namespace

KernelChoice float_kernel(const Kernels& kernels, const Path& path) {
  const EngineKernels& engine = kernels[path.engine];
  KernelChoice choice = {engine.shape, make_kernel<FloatKernel>};
  if (is_fp8(path.w)) {
    choice.shape.direct_format = path.w;
    choice.shape.direct_rows = engine.fp8_rows;
  }
  return choice;
}

}  // namespace tilefold::detail
