// The sums of docs/numerics.md as they are written, one to a thread, without the tensor cores. This
// takes what they cannot: group scales, wide floats, groups along K, and rows with a Flaw.
#pragma once

#include "cuda/kernels/product.hpp"
#include "plan/order.hpp"
#include "plan/path.hpp"

namespace tilefold::detail::gpu {

struct DirectSums {
  static constexpr int threads = Product::tile_threads;
  static constexpr Index width = 32;
  using Shared = NoSharedMemory;

  Path path;
  Tiles tiles;
  /// Aligned, as `Rows` are. `precise` integers are in two planes.
  View a;
  Packed w;
  Epilogue epilogue;
  /// Groups along K, or null for all of K.
  const Range* slices = nullptr;
  Index slice_count = 1;
  /// If not zero, only the results of rows and columns with this Flaw are computed.
  std::uint8_t repairs = 0;
  const std::uint8_t* a_flaws = nullptr;
  /// As in a Product.
  const std::int32_t* gather = nullptr;

  Index blocks() const { return slice_count * tiles.max_count * divide_up(w.n, width); }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared&) const {
    const Cell cell = row_major_order(block.index, divide_up(w.n, width));
    const Cell place = row_major_order(cell.row, tiles.max_count);  // slice and tile
    if (place.column >= tiles.count()) return;
    const Range columns = Range{0, w.n}.chunk(cell.column, width);
    block.each([&](int thread) { sum(thread, tiles[place.column], columns, place.row); });
  }

  /// One thread's share of a tile.
  TILEFOLD_HD void sum(int thread, RowTile tile, Range columns, Index slice = 0) const {
    const Range k = slices != nullptr ? slices[slice] : Range{0, a.shape.columns};
    TILEFOLD_ROLLED
    for (int i = thread; i < tile.rows * columns.size(); i += threads) {
      const Index row = tile.first_row + i % tile.rows;
      const Index m = gather != nullptr ? gather[row] : row;
      const Index n = columns.begin + i / tile.rows;
      const Index w_row = tile.matrix * w.n + n;
      if (repairs != 0 && !is_flawed(a_flaws, m, repairs) && !is_flawed(w.flaws, w_row, repairs))
        continue;
      const float bias = epilogue.bias_of(slice + tile.matrix, n);
      MutableLine(epilogue.out, slice * tiles.rows + row).put(n, 1, result(m, w_row, k, bias));
    }
  }

 private:
  TILEFOLD_HD static bool is_flawed(const std::uint8_t* flaws, Index row, std::uint8_t flaw) {
    return flaws != nullptr && (flaws[row] & flaw) != 0;
  }

  TILEFOLD_HD static bool has_row_scale(const View& view) {
    return view.format == Format::int8 && view.group == 0;
  }

  /// It is the first of the four.
  TILEFOLD_HD Quad result(Index m, Index w_row, Range k, float bias) const {
    const auto finish = [&]<typename Sum>(Sum sum, float first_scale, float second_scale) {
      return epilogue.results<Sum>({{sum}}, 1, {{first_scale}}, second_scale, {{bias}});
    };
    if (k.empty()) return finish(std::int64_t{0}, 1, 1);
    const Line a_line(a, m);
    const Line w_line(w.values, w_row);
    const bool massive = path.precise && is_flawed(a_flaws, m, Flaw::unfolded);
    const float a_scale = has_row_scale(a) && !massive ? a_line.scale(0) : 1;
    const float w_scale = has_row_scale(w.values) ? w_line.scale(0) : 1;
    if (path.on_integers() && path.segment() == 0 && !massive) {
      return finish(integer_sum(m, w_row, k), w_scale, a_scale);
    }
    const bool in_float32 = path.on_integers() && !path.exact_mx() && !massive;
    double total = 0;
    TILEFOLD_ROLLED
    for (Range piece{0, k.begin}; piece.end < k.end;) {
      piece = {piece.end, piece_end(piece.end, k.end, massive)};
      const double sum = path.on_integers() ? double(integer_sum(m, w_row, piece)) * unit()
                                            : float_sum(a_line, w_line, piece);
      const float own_w = has_row_scale(w.values) && !in_float32 ? 1 : w_line.scale(piece.begin);
      const float own_a = massive ? a_line.scale_at(piece.begin / mx_block)
                          : has_row_scale(a) && !in_float32 ? 1
                                                            : a_line.scale(piece.begin);
      total = in_float32 ? float(total) + float(sum) * own_w * own_a : total + sum * own_w * own_a;
    }
    return finish(float(total), in_float32 ? 1 : w_scale, in_float32 ? 1 : a_scale);
  }

  /// Where the next scale of either operand starts, or `end`.
  TILEFOLD_HD Index piece_end(Index begin, Index end, bool massive) const {
    const auto cut = [&](const View& view, Index group) {
      const Index span = is_mx(view.format) ? mx_block : group;
      if (span > 0 && span < end) end = lesser(end, Index{int(begin) / int(span) + 1} * span);
    };
    cut(a, massive ? mx_block : path.a_group);
    cut(w.values, path.w_group);
    return end;
  }

  /// MXFP4 elements are doubled to make integers.
  TILEFOLD_HD double unit() const {
    return (is_mx(a.format) ? 0.5 : 1) * (is_mx(w.values.format) ? 0.5 : 1);
  }

  TILEFOLD_HD std::int64_t integer_sum(Index m, Index w_row, Range k) const {
    const int planes = path.precise ? 2 : 1;
    const Rows rows{a.data, a.strides.row / planes};
    std::int64_t sum = 0;
    TILEFOLD_ROLLED
    for (Index i = k.begin / mx_block; i * mx_block < k.end; ++i) {
      const Int8Block weights = keep_only(w.rows().block(w.values.format, w_row, i), i, k);
      sum += dot(rows.block(a.format, m * planes, i), weights);
      if (path.precise) sum += dot(rows.get<Int8Block>(2 * m + 1, i), weights) * plane_weight;
    }
    return sum;
  }

  TILEFOLD_HD static double float_sum(const Line& a_line, const Line& w_line, Range k) {
    double sum = 0;
    TILEFOLD_ROLLED
    for (Index first = round_down(k.begin, 4); first < k.end; first += 4) {
      const Quad x = a_line.elements(first);
      const Quad y = w_line.elements(first);
      TILEFOLD_UNROLLED
      for (int i = 0; i < 4; ++i) {
        if (k.begin <= first + i && first + i < k.end) sum += double{x[i]} * y[i];
      }
    }
    return sum;
  }
};

}  // namespace tilefold::detail::gpu
