// The kernel for many rows, apart from its main loop, which is CUTLASS's. See
// cuda/hopper/wide_product.cu.
#pragma once

#include "cuda/kernels/product.hpp"
#include "plan/order.hpp"

namespace tilefold::detail::gpu {

struct WideProduct {
  using Sums = SumTile<128>;
  /// The blocks of a cluster take neighbouring columns, and share the loads of their rows.
  static constexpr int cluster = 2;
  /// Of the sliding window, in tiles: about square in bytes for one wave of clusters.
  static constexpr Index window = 12;
  /// Keeps the bytes from one row of the output to the next within int32.
  static constexpr Index max_row_stride = INT32_MAX / sizeof(float);

  Product product;
  /// int8 if `integers`, and otherwise bfloat16: the weights from `first_matrix` on.
  Rows b;
  Index first_matrix = 0;
  bool integers = true;
  /// Whether the unrolled epilogue applies, as `suits_unrolled` says.
  bool unrolled = false;

  /// It stores four floats at once, and adds no int32 bias.
  static bool suits_unrolled(const Epilogue& epilogue) {
    const MutableView& out = epilogue.out;
    return is_float(out.format) && epilogue.bias.format != Format::int32 &&
           out.strides.column == 1 && out.shape.columns % 4 == 0 && out.strides.row % 4 == 0 &&
           -max_row_stride <= out.strides.row && out.strides.row <= max_row_stride &&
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
    return (at.tile.matrix - first_matrix) * product.w.n + at.first_column;
  }

  /// From a tile's sums and factors to the output. `team` has `each`, for the threads that hold it.
  template <typename Sum, typename Team>
  TILEFOLD_HD void complete(Team& team, const Place& at, Sums& sums) const {
    if (std::is_integral_v<Sum> && product.w.corrections != nullptr) {
      team.each([&](int thread) { product.correct(thread, at.tile, at.first_column, sums); });
    }
    team.each([&](int thread) {
      if (!unrolled) return product.finish<Sum>(thread, at.tile, at.first_column, sums);
      with_float_format(product.epilogue.out.format, [&]<Format F>() {
        if constexpr (std::is_integral_v<Sum>) {
          using Wide = std::int64_t;
          if (product.row_scales_first) return finish<Wide, F, 2, true>(thread, at, sums);
          if (product.planes == 2) {
            // A row of `precise` integers is light enough for its sums with int8 to fit int32.
            if (product.w.corrections == nullptr) return finish<Sum, F, 2, false>(thread, at, sums);
            return finish<Wide, F, 2, false>(thread, at, sums);
          }
        }
        finish<Sum, F, 1, false>(thread, at, sums);
      });
    });
  }

 private:
  /// With a short K, this must take less time than the other warp group's main loop, and so nothing
  /// in its loop branches. A warp takes eight whole rows at a time.
  template <typename Sum, Format F, int Planes, bool RowScalesFirst>
  TILEFOLD_HD void finish(int thread, const Place& at, const Sums& sums) const {
    constexpr int batch = 8;
    constexpr int warps = Product::tile_threads / warp_size;
    constexpr int size = element_size(F);
    static_assert(Sums::width == 4 * warp_size);
    const MutableView& out = product.epilogue.out;
    const int quad = int(unsigned(thread) % warp_size);
    const Index column = at.first_column + 4 * quad;
    if (column >= product.w.n) return;
    const int warp = int(unsigned(thread) / warp_size);
    const int pitch = int(out.strides.row) * size;
    std::byte* to = static_cast<std::byte*>(out.data) + column * size;
    const Quad scales = sums.column_scales(quad);
    const Quad biases = sums.biases(quad);
    TILEFOLD_ROLLED
    for (int part = warp; part * batch < at.tile.rows; part += warps) {
      const int first = part * batch;
      const Quad of_rows[] = {sums.row_scales(2 * part), sums.row_scales(2 * part + 1)};
      Words held[Planes * batch];
      TILEFOLD_UNROLLED
      for (int i = 0; i < Planes * batch; ++i) held[i] = sums.quad(i, 4 * quad, Planes * first);
      const auto sums_of = [&](int i) {
        if constexpr (Planes == 2) {
          return join_planes<Sum>(held[2 * i], held[2 * i + 1]);
        } else {
          return as_sums<Sum>(held[i]);
        }
      };
      std::byte* first_row = row_address(to, at.tile.first_row + first, pitch);
      TILEFOLD_UNROLLED
      for (int i = 0; i < batch; ++i) {
        const float of_row = of_rows[i / 4][i % 4];
        const Quad results = Epilogue::scaled(sums_of(i), RowScalesFirst ? of_row : 1, scales,
                                              RowScalesFirst ? 1 : of_row, biases);
        store_if(i < at.tile.rows - first, first_row, i, pitch, rounded<F>(results));
      }
    }
  }
};

void launch(const WideProduct& kernel, cuda::Stream stream);

}  // namespace tilefold::detail::gpu
