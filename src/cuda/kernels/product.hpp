// What the two tensor-core kernels share: their arguments, and all that happens to a tile of sums
// once it is in shared memory.
#pragma once

#include "cuda/kernels/line.hpp"
#include "cuda/kernels/packed.hpp"
#include "cuda/kernels/tiles.hpp"

namespace tilefold::detail::gpu {

/// What a tile of sums needs from memory for one of its rows and one of its columns.
struct Factors {
  float row_scale = 1;
  float column_scale = 1;
  float bias = 0;
};

/// The bits of int32 or float sums. Rows are padded, so that neighbours start in different banks,
/// and the padding holds the Factors.
template <int Size>
class SumTile {
 public:
  static constexpr int height = Size;
  static constexpr int width = Size;

  TILEFOLD_HD std::uint32_t& at(int row, int column) { return words_[place(row)][column]; }
  /// Of row `eights + row`, where `eights` is a multiple of 8.
  TILEFOLD_HD Words quad(int row, int column, int eights = 0) const {
    return load<Words>(&words_[eights + place(row)][column]);
  }

  TILEFOLD_HD void put_factors(int index, const Factors& factors) {
    words_[index / 4][Size + index % 4] = bits_of(factors.row_scale);
    words_[quads + index / 4][Size + index % 4] = bits_of(factors.column_scale);
    words_[2 * quads + index / 4][Size + index % 4] = bits_of(factors.bias);
  }

  TILEFOLD_HD float row_scale(int row) const { return float_of(words_[row / 4][Size + row % 4]); }
  // Each of these gives those of rows or columns `4 * quad` to `4 * quad + 3`.
  TILEFOLD_HD Quad row_scales(int quad) const { return padding(quad); }
  TILEFOLD_HD Quad column_scales(int quad) const { return padding(quads + quad); }
  TILEFOLD_HD Quad biases(int quad) const { return padding(2 * quads + quad); }

 private:
  static constexpr int quads = Size / 4;

  /// Half a warp stores eight sums in each of four rows. This puts those eight banks apart.
  TILEFOLD_HD static int place(int row) { return (row & ~7) | (row & 3) << 1 | (row >> 2 & 1); }

  TILEFOLD_HD Quad padding(int line) const { return load<Quad>(&words_[line][Size]); }

  alignas(Words) std::uint32_t words_[Size][Size + 4];
};

/// From sums to the output: scales, bias and cast.
struct Epilogue {
  /// Without data if there is none.
  View bias;
  /// Floats, or int32.
  MutableView out;

  /// A float, or the bits of an int32. Adding -0 changes no value, not even the sign of a zero.
  TILEFOLD_HD float bias_of(Index group, Index column) const {
    if (bias.data == nullptr) return -0.0F;
    return Line(bias, bias.shape.rows == 1 ? 0 : group).value(column);
  }

  /// `sums` are integers or floats. Their scales are applied in the order given.
  template <typename Sum>
  TILEFOLD_HD Quad results(Pack<Sum, 4> sums, float before, const Quad& scales, float after,
                           Quad biases) const {
    if constexpr (std::is_integral_v<Sum>) {
      if (bias.format == Format::int32) {
        TILEFOLD_UNROLLED
        for (int i = 0; i < 4; ++i) sums[i] += std::int32_t(bits_of(biases[i]));
        biases = splat(-0.0F);
      }
      if (out.format == Format::int32) {
        return map(sums, [](Sum sum) {
          return float_of(std::uint32_t(lesser<Sum>(INT32_MAX, greater<Sum>(INT32_MIN, sum))));
        });
      }
    }
    return scaled(sums, before, scales, after, biases);
  }

  /// The same where neither the bias nor the output is int32.
  template <typename Sum>
  TILEFOLD_HD static Quad scaled(const Pack<Sum, 4>& sums, float before, const Quad& scales,
                                 float after, const Quad& biases) {
    Quad values;
    TILEFOLD_UNROLLED
    for (int i = 0; i < 4; ++i) values[i] = float(sums[i]) * before * scales[i] * after + biases[i];
    return values;
  }
};

/// What the sums of each plane count for. If the compiler cannot see these, it takes one
/// instruction for each to reach 64 bits, and otherwise three for the two.
struct PlaneWeights {
  int low = 1;
  int high = plane_weight;
};

/// The sums of two planes as one. In int32, the total must fit though its terms need not.
template <typename Sum>
TILEFOLD_HD Pack<Sum, 4> join_planes(const Words& low, const Words& high,
                                     PlaneWeights weights = {}) {
  Pack<Sum, 4> sums;
  TILEFOLD_UNROLLED
  for (int i = 0; i < 4; ++i) {
    sums[i] = Sum(std::int64_t{std::int32_t(high[i])} * weights.high +
                  std::int64_t{std::int32_t(low[i])} * weights.low);
  }
  return sums;
}

template <typename Sum>
TILEFOLD_HD Pack<Sum, 4> as_sums(const Words& bits) {
  return map(bits, [](std::uint32_t word) { return std::bit_cast<Sum>(word); });
}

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
  /// For each row of the output, the row of the activations that it takes. Null means its own.
  /// Only the narrow kernel can follow it.
  const std::int32_t* gather = nullptr;

  /// The row of `a` that gives row `row` of a tile's sums.
  TILEFOLD_HD Index a_row(RowTile tile, int row) const {
    return planes == 1 ? source_row(tile, row) : 2 * source_row(tile, row / 2) + row % 2;
  }

  /// Of row and column `index` of a tile. A kernel asks before it multiplies, to hide the wait.
  TILEFOLD_HD Factors factors(int index, RowTile tile, Index first_column) const {
    Factors found;
    if (row_scales != nullptr && index < tile.rows) {
      found.row_scale = row_scales[source_row(tile, index) * row_scale_stride];
    }
    if (const Index column = first_column + index; column < w.n) {
      if (column_scales != nullptr) found.column_scale = column_scales[tile.matrix * w.n + column];
      found.bias = epilogue.bias_of(tile.matrix, column);
    }
    return found;
  }

  /// Adds the blocks of MXFP4 weights that lie outside their windows. Each sum has one thread.
  template <typename Sums>
  TILEFOLD_HD void correct(int thread, RowTile tile, Index first_column, Sums& sums) const {
    constexpr int share = Sums::width * Sums::height / tile_threads;
    constexpr int batch = std::min(share, 4);  // whose loads are in flight together
    const int row = thread % Sums::height;
    const Index begin = first_column + thread / Sums::height * share;
    if (row >= tile.rows * planes || begin >= w.n) return;
    const Index own_row = a_row(tile, row);
    const Index first_row = tile.matrix * w.n;
    const Index end = w.first_corrections[first_row + lesser(begin + share, w.n)];
    TILEFOLD_ROLLED
    for (Index first = w.first_corrections[first_row + begin]; first < end; first += batch) {
      Correction corrections[batch];
      std::uint32_t parts[batch];
      TILEFOLD_UNROLLED
      for (int i = 0; i < batch; ++i) {
        const Correction& it = corrections[i] = w.corrections[lesser(first + i, end - 1)];
        parts[i] = dot(a.get<Int8Block>(own_row, it.block),
                       w.rows().block(Format::mxfp4, it.row, it.block));
      }
      TILEFOLD_UNROLLED
      for (int i = 0; i < batch; ++i) {
        std::uint32_t& sum = sums.at(row, int(corrections[i].row - first_row - first_column));
        if (first + i < end)
          sum = (sum << corrections[i].lift) + (parts[i] << corrections[i].shift);
      }
    }
  }

  /// From a tile's sums to an output of any format and layout. A thread keeps to four columns.
  template <typename Sum, typename Sums>
  TILEFOLD_HD void finish(int thread, RowTile tile, Index first_column, const Sums& sums) const {
    constexpr int across = Sums::width / 4;
    const int quad = thread % across;
    const Index column = first_column + 4 * quad;
    if (column >= w.n) return;
    const auto sums_of = [&](int row) {
      const Words low = sums.quad(row * planes, 4 * quad);
      if constexpr (std::is_integral_v<Sum>) {
        return join_planes<std::int64_t>(low,
                                         planes == 2 ? sums.quad(2 * row + 1, 4 * quad) : Words{});
      } else {
        return as_sums<Sum>(low);
      }
    };
    TILEFOLD_ROLLED
    for (int row = thread / across; row < tile.rows; row += tile_threads / across) {
      const float of_row = sums.row_scale(row);
      const Quad results =
          epilogue.results(sums_of(row), row_scales_first ? of_row : 1, sums.column_scales(quad),
                           row_scales_first ? 1 : of_row, sums.biases(quad));
      MutableLine(epilogue.out, tile.first_row + row).put(column, w.n - column, results);
    }
  }

 private:
  TILEFOLD_HD Index source_row(RowTile tile, int row) const {
    return gather != nullptr ? gather[tile.first_row + row] : tile.first_row + row;
  }
};

}  // namespace tilefold::detail::gpu
