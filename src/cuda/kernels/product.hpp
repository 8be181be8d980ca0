// What the two tensor-core kernels share: their arguments, and all that happens to a tile of sums
// once it is in shared memory.
#pragma once

#include "cuda/kernels/line.hpp"
#include "cuda/kernels/packed.hpp"
#include "cuda/kernels/tiles.hpp"
#include "plan/order.hpp"

namespace tilefold::detail::gpu {

/// The bits of int32 or float sums. Rows are padded, so that neighbours start in different banks.
template <int Height, int Width>
struct SumTile {
  static constexpr int height = Height;
  static constexpr int width = Width;

  alignas(Words) std::uint32_t at[Height][Width + 4];

  TILEFOLD_HD Words quad(int row, int column) const { return load<Words>(&at[row][column]); }
  /// It is kept in the padding.
  TILEFOLD_HD std::uint32_t& row_scale(int row) { return at[row][Width]; }
};

/// From sums to the output: scales, bias and cast.
struct Epilogue {
  /// Without data if there is none.
  View bias;
  /// Floats, or int32.
  MutableView out;

  /// The defaults change no value, not even the sign of a zero.
  struct Biases {
    Pack<std::int32_t, 4> raw = {};
    Quad floats = splat(-0.0F);
  };

  TILEFOLD_HD Biases biases(Index group, Index column) const {
    if (bias.data == nullptr) return {};
    const Quad values = Line(bias, bias.shape.rows == 1 ? 0 : group).plain(column);
    if (bias.format != Format::int32) return {.floats = values};
    return {.raw = map(values, [](float bits) { return std::int32_t(bits_of(bits)); })};
  }

  /// `sums` are integers or floats. Their scales are applied in the order given.
  template <typename Sum>
  TILEFOLD_HD Quad results(Pack<Sum, 4> sums, float before, const Quad& scales, float after,
                           const Biases& added) const {
    if constexpr (std::is_integral_v<Sum>) {
      TILEFOLD_UNROLLED
      for (int i = 0; i < 4; ++i) sums[i] += added.raw[i];
      if (out.format == Format::int32) {
        return map(sums, [](Sum sum) {
          return float_of(std::uint32_t(lesser<Sum>(INT32_MAX, greater<Sum>(INT32_MIN, sum))));
        });
      }
    }
    Quad values;
    TILEFOLD_UNROLLED
    for (int i = 0; i < 4; ++i) {
      values[i] = float(sums[i]) * before * scales[i] * after + added.floats[i];
    }
    return values;
  }
};

struct Product {
  /// The threads that share a tile of sums.
  static constexpr int tile_threads = 128;

  Tiles tiles;
  /// int8 or bfloat16, with `planes` consecutive rows for each row of the activations.
  Rows a;
  int planes = 1;
  Packed w;
  /// Either may be null. MX units are applied before the other operand's scale.
  const float* column_scales = nullptr;
  const float* row_scales = nullptr;
  Index row_scale_stride = 1;
  bool row_scales_first = false;
  Epilogue epilogue;

  /// From a tile's sums to the output. `team` has `each`, for the `tile_threads` that hold it.
  template <typename Sum, typename Team, typename Sums>
  TILEFOLD_HD void complete(Team& team, RowTile tile, Index first_column, Sums& sums) const {
    team.each([&](int thread) {
      if (thread < tile.rows) {
        const Index index = (tile.first_row + thread) * row_scale_stride;
        sums.row_scale(thread) = bits_of(row_scales != nullptr ? row_scales[index] : 1);
      }
      if (std::is_integral_v<Sum> && w.corrections != nullptr) {
        correct(thread, tile, first_column, sums);
      }
    });
    team.each([&](int thread) { finish<Sum>(thread, tile, first_column, sums); });
  }

 private:
  /// Adds the blocks of MXFP4 weights that lie outside their windows. Each sum has one thread.
  template <typename Sums>
  TILEFOLD_HD void correct(int thread, RowTile tile, Index first_column, Sums& sums) const {
    constexpr int share = Sums::width * Sums::height / tile_threads;
    constexpr int batch = std::min(share, 4);  // whose loads are in flight together
    const int row = thread % Sums::height;
    const Index begin = first_column + thread / Sums::height * share;
    if (row >= tile.rows * planes || begin >= w.n) return;
    const Index first_row = tile.matrix * w.n;
    const Index end = w.first_corrections[first_row + lesser(begin + share, w.n)];
    TILEFOLD_ROLLED
    for (Index first = w.first_corrections[first_row + begin]; first < end; first += batch) {
      Correction corrections[batch];
      std::uint32_t parts[batch];
      TILEFOLD_UNROLLED
      for (int i = 0; i < batch; ++i) {
        const Correction& it = corrections[i] = w.corrections[lesser(first + i, end - 1)];
        parts[i] = dot(a.get<Int8Block>(Index{tile.first_row} * planes + row, it.block),
                       w.rows().block(Format::mxfp4, it.row, it.block));
      }
      TILEFOLD_UNROLLED
      for (int i = 0; i < batch; ++i) {
        std::uint32_t& sum = sums.at[row][corrections[i].row - first_row - first_column];
        if (first + i < end)
          sum = (sum << corrections[i].lift) + (parts[i] << corrections[i].shift);
      }
    }
  }

  /// A thread keeps to four columns, and so loads their scales and biases once.
  template <typename Sum, typename Sums>
  TILEFOLD_HD void finish(int thread, RowTile tile, Index first_column, Sums& sums) const {
    constexpr int across = Sums::width / 4;
    const int within = thread % across * 4;
    const Index column = first_column + within;
    const Index count = w.n - column;
    if (count <= 0) return;
    const Epilogue::Biases biases = epilogue.biases(tile.matrix, column);
    Quad scales = splat(1);
    TILEFOLD_UNROLLED
    for (int i = 0; i < 4; ++i) {
      if (column_scales == nullptr || i >= count) continue;
      scales[i] = column_scales[tile.matrix * w.n + column + i];
    }
    TILEFOLD_ROLLED
    for (int row = thread / across; row < tile.rows; row += tile_threads / across) {
      const float of_row = float_of(sums.row_scale(row));
      const Words low = sums.quad(row * planes, within);
      const Words high = planes == 2 ? sums.quad(2 * row + 1, within) : Words{};
      const Quad results = epilogue.results(join<Sum>(low, high), row_scales_first ? of_row : 1,
                                            scales, row_scales_first ? 1 : of_row, biases);
      MutableLine(epilogue.out, tile.first_row + row).put(column, count, results);
    }
  }

  template <typename Sum>
  TILEFOLD_HD static auto join(const Words& low, const Words& high) {
    if constexpr (std::is_integral_v<Sum>) {
      Pack<std::int64_t, 4> sums;
      TILEFOLD_UNROLLED
      for (int i = 0; i < 4; ++i) {
        sums[i] = std::int64_t{std::int32_t(high[i])} * plane_weight + std::int32_t(low[i]);
      }
      return sums;
    } else {
      return map(low, [](std::uint32_t bits) { return float_of(bits); });
    }
  }
};

/// The kernel for many rows, whose main loop is CUTLASS's. See cuda/hopper/wide_product.cu.
struct WideProduct {
  using Sums = SumTile<128, 128>;
  /// The blocks of a cluster take neighbouring columns, and share the loads of their rows.
  static constexpr int cluster = 2;
  /// Of the sliding window, in tiles: about square in bytes for one wave of clusters.
  static constexpr Index window = 12;

  Product product;
  /// int8 if `integers`, and otherwise bfloat16: the weights from `first_matrix` on.
  Rows b;
  Index first_matrix = 0;
  bool integers = true;

  struct Place {
    RowTile tile;
    Index first_column;
  };

  TILEFOLD_HD Index cluster_columns() const {
    return divide_up(product.w.n, cluster * Sums::width);
  }

  /// Where block `rank` of a cluster works in turn `turn`, of `tile_count * cluster_columns()`.
  TILEFOLD_HD Place place(Index turn, Index tile_count, int rank) const {
    const Cell cell = window_order(turn, tile_count, cluster_columns(), window);
    return {product.tiles[cell.row], (cell.column * cluster + rank) * Sums::width};
  }

  /// The first rows of `a` and `b` for a tile. What lies past the tile's own rows and columns
  /// belongs to other groups, or reads as zero, and its sums are dropped.
  TILEFOLD_HD Index a_row(const Place& at) const {
    return Index{at.tile.first_row} * product.planes;
  }
  TILEFOLD_HD Index b_row(const Place& at) const {
    return (at.tile.matrix - first_matrix) * product.w.n + at.first_column;
  }
};

void launch(const WideProduct& kernel, cuda::Stream stream);

}  // namespace tilefold::detail::gpu
