// The kernel for few rows, where the time goes into reading the weights. They go from memory to
// registers, 4-bit ones still packed, and are the wide operand of mma.m16n8k32.
//
// The fold leaves no scale inside the sum, so the order of K is free. Each lane therefore loads one
// whole block, and the four instructions of a step take four blocks a quarter at a time.
#pragma once

#include "cuda/kernels/product.hpp"

namespace tilefold::detail::gpu {

using NarrowSums = SumTile<16>;

template <Format F>
struct NarrowProduct {
  static constexpr int threads = Product::tile_threads;
  /// They split K between them.
  static constexpr int warps = threads / warp_size;
  static constexpr int step_blocks = k_padding / mx_block;
  /// The steps whose weights are requested before the first is used.
  static constexpr int depth = 2;

  struct Shared {
    NarrowSums sums[warps];
  };

  Product product;

  Index blocks() const {
    return product.tiles.max_count * divide_up(product.w.n, NarrowSums::width);
  }

  /// Tiles of rows vary fastest, so that those of one matrix find its weights in the cache.
  TILEFOLD_HD Index column_tile(Index block) const { return block / product.tiles.max_count; }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    const Index index = block.index % product.tiles.max_count;
    if (index >= product.tiles.count()) return;
    const RowTile tile = product.tiles[index];
    const Index column = column_tile(block.index) * NarrowSums::width;
    NarrowSums& total = shared.sums[0];

    typename Block::Mma mma[2];  // eight rows each
    block.each([&](int thread) {
      const bool fetches = thread < NarrowSums::width;
      const Factors factors = fetches ? product.factors(thread, tile, column) : Factors{};
      multiply(thread, tile, column, mma);
      if (fetches) total.put_factors(thread, factors);
    });
    block.each([&](int thread) {
      const int lane = thread % warp_size;
      TILEFOLD_UNROLLED
      for (int i = 0; i < 8; ++i) {
        const int row = i / 4 * 8 + lane % 4 * 2 + i % 2;
        shared.sums[thread / warp_size].at(row, lane / 4 + i / 2 % 2 * 8) =
            mma[i / 4].sum(thread, i % 4);
      }
    });
    block.each([&](int thread) {
      for (int i = thread; i < NarrowSums::height * NarrowSums::width; i += threads) {
        const int row = i / NarrowSums::width;
        const int within = i % NarrowSums::width;
        for (int warp = 1; warp < warps; ++warp) {
          total.at(row, within) += shared.sums[warp].at(row, within);
        }
      }
    });
    if (product.w.corrections != nullptr) {
      block.each([&](int thread) { product.correct(thread, tile, column, total); });
    }
    block.each([&](int thread) { product.finish<std::int32_t>(thread, tile, column, total); });
  }

 private:
  /// One block of the weights as it is stored.
  struct Stored {
    std::conditional_t<F == Format::mxfp4, Words, Int8Block> codes;
    int scale;
  };

  TILEFOLD_HD Stored fetch(Index row, int block) const {
    return {product.w.rows().template get<decltype(Stored::codes)>(row, block),
            F == Format::mxfp4 ? product.w.scale_byte(row, block) : 0};
  }

  TILEFOLD_HD static Int8Block integers(const Stored& stored, int window) {
    if constexpr (F == Format::mxfp4) {
      return expand(stored.codes, stored.scale - window);
    } else {
      return stored.codes;
    }
  }

  template <typename Mma>
  TILEFOLD_HD void multiply(int thread, RowTile tile, Index column, Mma (&mma)[2]) const {
    const Packed& w = product.w;
    const int g = thread % warp_size / 4;
    const int t = thread % 4;
    const int steps = int(divide_up(w.values.shape.columns, k_padding));
    Index rows[2];
    int windows[2];
    Index a_rows[2];
    TILEFOLD_UNROLLED
    for (int i = 0; i < 2; ++i) {
      rows[i] = tile.matrix * w.n + lesser(column + g + 8 * i, w.n - 1);
      windows[i] = F == Format::mxfp4 ? w.windows[rows[i]] : 0;
      a_rows[i] = g + 8 * i < tile.rows * product.planes ? product.a_row(tile, g + 8 * i) : -1;
    }
    TILEFOLD_ROLLED
    for (int first = thread / warp_size * depth; first < steps; first += warps * depth) {
      Stored stored[depth][2];
      TILEFOLD_UNROLLED
      for (int i = 0; i < 2 * depth; ++i) {
        stored[i / 2][i % 2] =
            fetch(rows[i % 2], lesser(first + i / 2, steps - 1) * step_blocks + t);
      }
      // A step past the end repeats the last weights, against activations of zero.
      TILEFOLD_UNROLLED
      for (int i = 0; i < depth; ++i) {
        step(thread, tile, a_rows, (first + i) * step_blocks + t,
             integers(stored[i][0], windows[0]), integers(stored[i][1], windows[1]), mma);
      }
    }
  }

  template <typename Mma>
  TILEFOLD_HD void step(int thread, RowTile tile, const Index (&a_rows)[2], int block,
                        const Int8Block& left, const Int8Block& right, Mma (&mma)[2]) const {
    const int rows = tile.rows * product.planes;
    TILEFOLD_UNROLLED
    for (int half = 0; half < 2; ++half) {
      if (8 * half >= rows) break;
      Int8Block x{};
      if (a_rows[half] >= 0 && block * mx_block < product.w.values.shape.columns) {
        x = product.a.template get<Int8Block>(a_rows[half], block);
      }
      TILEFOLD_UNROLLED
      for (int i = 0; i < 8; i += 2) {
        mma[half].add(thread, {{left.word(i), right.word(i), left.word(i + 1), right.word(i + 1)},
                               {x.word(i), x.word(i + 1)}});
      }
    }
  }
};

}  // namespace tilefold::detail::gpu
