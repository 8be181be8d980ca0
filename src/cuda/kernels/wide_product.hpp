// The kernel for many rows, apart from its main loop, which is CUTLASS's. See
// cuda/hopper/wide_product.cu.
#pragma once

#include "cuda/kernels/few_slots.hpp"
#include "plan/order.hpp"

namespace tilefold::detail::gpu {

struct WideProduct {
  using Sums = SumTile<128>;
  /// The blocks of a cluster take neighbouring columns, and share the loads of their rows.
  static constexpr int cluster = 2;
  /// Of the sliding window, in tiles: about square in bytes for one wave of clusters.
  static constexpr Index window = 12;

  Product product;
  /// int8 if `integers`, and otherwise bfloat16: the weights from `first_matrix` on.
  Rows b;
  Index first_matrix = 0;
  bool integers = true;
  /// Whether `b` has a matrix for each row of the activations instead, each row being a tile.
  bool b_by_rows = false;
  /// For bfloat16 alone. Few rows of integers go to the narrow kernel.
  Sequel sequel = {};
  bool unrolled = suits_unrolled(product.epilogue);
  /// A row of `precise` integers is light enough for its sums with int8 to fit int32.
  bool sums_need_64_bits =
      product.row_scales_first || (product.planes == 2 && product.w.corrections != nullptr);
  PlaneWeights weights = {};

  /// The unrolled epilogue stores four floats at once, and adds no int32 bias.
  static bool suits_unrolled(const Epilogue& epilogue) {
    const MutableView& out = epilogue.out;
    return is_float(out.format) && epilogue.bias.format != Format::int32 &&
           out.strides.column == 1 && out.shape.columns % 4 == 0 && out.strides.row % 4 == 0 &&
           is_aligned(out.data, 4 * element_size(out.format));
  }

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
    const Index matrix = b_by_rows ? at.tile.first_row : at.tile.matrix - first_matrix;
    return matrix * product.w.n + at.first_column;
  }

  /// What one thread stores in the unrolled epilogue: in some consecutive rows, four columns of the
  /// tile's left half and four of its right, so that one address serves two stores.
  struct Share {
    std::byte* to;
    /// Those that each half has from there on.
    int rows[2];
    /// Where their scales start.
    int row_quad;
  };

  /// Like the Factors, this is asked for before the main loop, while the thread would only wait.
  TILEFOLD_HD Share share(int thread, const Place& at) const {
    const MutableView& out = product.epilogue.out;
    const int first = thread / across * (product.planes == 2 ? thread_rows / 2 : thread_rows);
    const Index column = at.first_column + 4 * (thread % across);
    const int rows = at.tile.rows - first;
    if (!unrolled || column >= product.w.n || rows <= 0) return {};
    const Index offset = (at.tile.first_row + first) * out.strides.row + column;
    return {static_cast<std::byte*>(out.data) + offset * (out.format == Format::float32 ? 4 : 2),
            {rows, column + 4 * across < product.w.n ? rows : 0},
            first / 4};
  }

  /// From a tile's sums and factors to the output. `team` has `each`, for the threads that hold it,
  /// and `share_of` gives a thread's Share.
  template <typename Sum, typename Team, typename Shares>
  TILEFOLD_HD void complete(Team& team, const Place& at, Sums& sums, const Shares& share_of) const {
    if (std::is_integral_v<Sum> && product.w.corrections != nullptr) {
      team.each([&](int thread) { product.correct(thread, at.tile, at.first_column, sums); });
    }
    team.each([&](int thread) {
      if (!unrolled) return product.finish<Sum>(thread, at.tile, at.first_column, sums);
      const Share own = share_of(thread);
      if (own.rows[0] == 0) return;
      with_float_format(product.epilogue.out.format, [&]<Format F>() {
        if constexpr (std::is_integral_v<Sum>) {
          if (sums_need_64_bits) {
            if (product.row_scales_first)
              return finish<std::int64_t, F, 2, true>(thread, own, sums);
            return finish<std::int64_t, F, 2, false>(thread, own, sums);
          }
          if (product.planes == 2) return finish<Sum, F, 2, false>(thread, own, sums);
        }
        finish<Sum, F, 1, false>(thread, own, sums);
      });
    });
    if constexpr (!std::is_integral_v<Sum>) {
      const Range columns{at.first_column, lesser(at.first_column + Sums::width, product.w.n)};
      if (columns.begin >= columns.end) return;
      sequel.sum_directly(team, at.tile, columns);
      sequel.combine_if_last(team, product.tiles, columns.begin, sums);
    }
  }

 private:
  /// The threads that share a row, and the rows of sums that each takes.
  static constexpr int across = Sums::width / 8;
  static constexpr int thread_rows = Sums::height / (Product::tile_threads / across);

  /// With a short K, this must take less time than the other warp group's main loop, and so it is
  /// straight code.
  template <typename Sum, Format F, int Planes, bool RowScalesFirst>
  TILEFOLD_HD void finish(int thread, const Share& own, const Sums& sums) const {
    constexpr int rows = thread_rows / Planes;
    constexpr int size = element_size(F);
    const int part = int(unsigned(thread) / across);
    const Index pitch = product.epilogue.out.strides.row * size;
    TILEFOLD_UNROLLED
    for (int i = 0; i < 2 * rows; ++i) {
      const int row = i / 2;
      const int half = i % 2;
      const int quad = int(unsigned(thread) % across) + half * across;
      const auto plane = [&](int p) {
        return sums.quad(Planes * row + p, 4 * quad, part * thread_rows);
      };
      const auto joined = [&] {
        if constexpr (Planes == 2) {
          return join_planes<Sum>(plane(0), plane(1), sizeof(Sum) == 8 ? weights : PlaneWeights{});
        } else {
          return as_sums<Sum>(plane(0));
        }
      };
      const float of_row = sums.row_scales(own.row_quad + row / 4)[row % 4];
      const Quad results =
          Epilogue::scaled(joined(), RowScalesFirst ? of_row : 1, sums.column_scales(quad),
                           RowScalesFirst ? 1 : of_row, sums.biases(quad));
      store_if(row < own.rows[half], own.to + row * pitch + half * 4 * across * size,
               rounded<F>(results));
    }
  }
};

void launch(const WideProduct& kernel, cuda::Stream stream);

}  // namespace tilefold::detail::gpu
