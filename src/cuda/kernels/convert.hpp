// Everything that needs a whole row, in one pass over memory: gather, activation, residual or
// smoothing, and then a cast or any of the quantizers. One block takes one row.
#pragma once

#include <cmath>

#include "cuda/kernels/activation.hpp"
#include "cuda/kernels/integers.hpp"
#include "cuda/kernels/line.hpp"
#include "cuda/kernels/packed.hpp"

namespace tilefold::detail::gpu {

/// Rows of floats, as they are read. A view without data is left out.
struct RowSource {
  View values;
  /// For each row, the row of `values` that it reads.
  const std::int32_t* gather = nullptr;
  /// Rows from this number on are zero. A negative number makes them all NaN.
  const Index* valid_rows = nullptr;
  Activation activation = {};
  bool interleaved = false;
  View residual = {};
  View smooth_scales = {};

  /// Whether the rows are just those of `values`.
  bool is_plain() const {
    return gather == nullptr && valid_rows == nullptr && activation.kind == ActivationKind::none &&
           residual.data == nullptr && smooth_scales.data == nullptr;
  }

  TILEFOLD_HD Quad read(Index row, Index column) const {
    if (valid_rows != nullptr && row >= *valid_rows) return *valid_rows < 0 ? nan_quad() : Quad{};
    const Line line(values, gather != nullptr ? gather[row] : row);
    const bool gated = is_gated(activation.kind);
    const bool pairs = gated && interleaved;
    Quad x = line.plain(pairs ? 2 * column : column);
    Quad up{};
    if (gated) up = line.plain(pairs ? 2 * column + 4 : values.shape.columns / 2 + column);
    if (pairs) {
      const Quad gate{{x[0], x[2], up[0], up[2]}};
      up = {{x[1], x[3], up[1], up[3]}};
      x = gate;
    }
    TILEFOLD_UNROLLED
    for (int i = 0; i < 4; ++i) x[i] = activate(activation, x[i], up[i]);
    if (residual.data != nullptr) {
      const Quad terms = Line(residual, row).plain(column);
      TILEFOLD_UNROLLED
      for (int i = 0; i < 4; ++i) x[i] += terms[i];
    }
    if (smooth_scales.data != nullptr) {
      const Quad factors = Line(smooth_scales, 0).plain(column);
      TILEFOLD_UNROLLED
      for (int i = 0; i < 4; ++i) x[i] *= factors[i];
    }
    return x;
  }
};

/// Row `row` of `planes` is the low plane, and the high plane lies halfway to the next row.
TILEFOLD_HD void put_planes(const MutableView& planes, Index row, Index column,
                            const Pack<int, 4>& integers) {
  std::byte* low = static_cast<std::byte*>(planes.data) + row * planes.strides.row + column;
  store(low, map(integers, [](int q) { return std::uint8_t(q); }));
  store(low + planes.strides.row / 2,
        map(integers, [](int q) { return std::uint8_t((q + plane_weight / 2) >> 8); }));
}

TILEFOLD_HD std::uint32_t magnitude_bits(float x) { return bits_of(x) & ~sign_bit; }

TILEFOLD_HD float int8_scale(std::uint32_t top) {
  return top < infinity_bits ? float_of(top) / 127 : float_of(nan_bits);
}

TILEFOLD_HD int round_to_scale(float x, float scale, float limit) {
  return scale > 0 ? int(lesser(limit, greater(-limit, rintf(x / scale)))) : 0;
}

TILEFOLD_HD std::uint8_t encode_mx(const Minifloat& type, float x, int scale) {
  return scale == nan_scale ? 0 : type.encode(x * power_of_two(scale_bias - scale));
}

struct ConvertRows {
  static constexpr int threads = 256;
  /// A longer row is taken a piece at a time, and read again for each pass.
  static constexpr Index capacity = 8192;
  /// Up to this size, a group's scale is found by one thread.
  static constexpr Index max_small_group = 256;
  static constexpr Index max_small_groups = 1024;

  struct Shared {
    Quad quads[capacity / 4];
    std::uint32_t tops[max_small_groups];
    float noise[mx_block];
    BlockTotals totals;

    TILEFOLD_HD float value(Index i) const { return quads[i / 4][int(i % 4)]; }
  };

  RowSource source;
  MutableView out;
  ScaleRule rule = ScaleRule::floor;
  /// Whether `out` is two planes of `precise` integers. It then has room for the scale of each
  /// block, and each row that needs those gets a Flaw.
  bool precise = false;
  std::uint8_t* flaws = nullptr;

  Index blocks() const { return out.shape.matrices * out.shape.rows; }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared& shared) const {
    const Range all{0, out.shape.columns};
    const Index group = is_mx(out.format) ? mx_block : out.format == Format::int8 ? out.group : 0;
    if (!is_quantized(out.format)) return cast(block, shared);
    bool is_small = group > 0 && group <= max_small_group;
    TILEFOLD_ROLLED
    for (Index i = 0; !is_small && i < scales_per_row(out.format, all.end, group); ++i) {
      is_small = !quantize_group(block, shared, i,
                                 group > 0 && group < all.end ? all.chunk(i, group) : all);
    }
    if (is_small) quantize_small_groups(block, shared, precise ? mx_block : group);
  }

 private:
  /// Brings `piece` into shared memory, with zeros up to the end of its last block.
  TILEFOLD_HD_CALL void fill(int thread, Index row, Range piece, Shared& shared) const {
    TILEFOLD_ROLLED
    for (Index i = 4 * thread; i < round_up(piece.size(), mx_block); i += 4 * threads) {
      const Index count = piece.size() - i;
      shared.quads[i / 4] =
          count > 0 ? first_items(source.read(row, piece.begin + i), count) : Quad{};
    }
  }

  /// Calls `use(piece)` with each piece of `columns` in shared memory.
  template <typename Block, typename Use>
  TILEFOLD_HD void for_pieces(Block& block, Shared& shared, Range columns, Index step, bool present,
                              const Use& use) const {
    TILEFOLD_ROLLED
    for (Index begin = columns.begin; begin < columns.end; begin += step) {
      const Range piece{begin, lesser(begin + step, columns.end)};
      if (!present) block.each([&](int thread) { fill(thread, block.index, piece, shared); });
      use(piece);
    }
  }

  /// Calls `use(column, count, quad)` with each quad of a piece.
  template <typename Block, typename Use>
  TILEFOLD_HD static void for_quads(Block& block, Shared& shared, Range piece, const Use& use) {
    block.each([&](int thread) {
      TILEFOLD_ROLLED
      for (Index i = 4 * thread; i < piece.size(); i += 4 * threads) {
        use(piece.begin + i, piece.size() - i, shared.quads[i / 4]);
      }
    });
  }

  /// Each thread starts at a different place in its group, and so in a different bank.
  template <typename Block>
  TILEFOLD_HD static void find_tops(Block& block, Shared& shared, Range piece, int group) {
    block.each([&](int thread) {
      for (int first = thread * group; first < piece.size(); first += threads * group) {
        const int size = lesser(group, int(piece.size()) - first);
        std::uint32_t top = 0;
        for (int left = size, i = thread % size; left > 0; --left, i = i + 1 < size ? i + 1 : 0) {
          top = greater(top, magnitude_bits(shared.value(first + i)));
        }
        shared.tops[first / group] = top;
      }
    });
  }

  template <typename Block>
  TILEFOLD_HD void cast(Block& block, Shared& shared) const {
    const MutableLine line(out, block.index);
    for_pieces(block, shared, {0, out.shape.columns}, capacity, false, [&](Range piece) {
      for_quads(block, shared, piece,
                [&](Index column, Index count, const Quad& x) { line.put(column, count, x); });
    });
  }

  template <typename Block>
  TILEFOLD_HD void quantize_small_groups(Block& block, Shared& shared, int group) const {
    const MutableLine line(out, block.index);
    const Minifloat type = element_type(out.format);
    const Index step = lesser(capacity / group, max_small_groups) * group;
    for_pieces(block, shared, {0, out.shape.columns}, step, false, [&](Range piece) {
      find_tops(block, shared, piece, group);
      block.each([&](int thread) {
        for (int i = thread; i * group < piece.size(); i += threads) {
          const Index index = piece.begin / group + i;
          if (is_mx(out.format)) {
            line.put_scale(index, choose_scale(shared.tops[i], type, rule));
          } else {
            line.put_scale(index, int8_scale(shared.tops[i]));
          }
        }
      });
      for_quads(block, shared, piece, [&](Index column, Index count, const Quad& x) {
        const int first = int(column - piece.begin);
        if (is_mx(out.format)) {
          const int scale = choose_scale(shared.tops[first / mx_block], type, rule);
          return line.put_codes(column, count,
                                map(x, [&](float value) { return encode_mx(type, value, scale); }));
        }
        if (precise) {
          const float scale = int8_scale(shared.tops[first / mx_block]);
          return put_planes(out, block.index, column,
                            map(x, [=](float v) { return round_to_scale(v, scale, 127); }));
        }
        ByteQuad codes{};
        TILEFOLD_UNROLLED
        for (int i = 0; i < 4; ++i) {
          if (i >= count) continue;
          codes[i] = round_to_scale(x[i], int8_scale(shared.tops[(first + i) / group]), 127);
        }
        line.put_codes(column, count, codes);
      });
    });
  }

  /// A whole row, or a large group, on one scale. Returns false if a `precise` row needs blocks.
  template <typename Block>
  TILEFOLD_HD bool quantize_group(Block& block, Shared& shared, Index index, Range columns) const {
    const MutableLine line(out, block.index);
    std::uint32_t top = 0;
    for_pieces(block, shared, columns, capacity, false, [&](Range piece) {
      top = greater(top, block.max([&](int thread) {
        std::uint32_t own = 0;
        for (Index i = thread; i < piece.size(); i += threads) {
          own = greater(own, magnitude_bits(shared.value(i)));
        }
        return own;
      }));
    });
    const bool wide = precise && can_be_precise(float_of(top));
    const float scale = wide ? scale_of_row(block, shared, float_of(top)) : int8_scale(top);
    const float limit = wide ? max_wide_value : 127;
    const bool massive = wide && scale == 0;
    block.each([&](int thread) {
      if (thread == 0) line.put_scale(index, scale);
      if (thread == 0 && precise) flaws[block.index] = massive ? Flaw::unfolded : 0;
    });
    if (massive) return false;
    for_pieces(block, shared, columns, capacity, columns.size() <= capacity, [&](Range piece) {
      for_quads(block, shared, piece, [&](Index column, Index count, const Quad& x) {
        const auto integers = map(x, [=](float v) { return round_to_scale(v, scale, limit); });
        if (precise) return put_planes(out, block.index, column, integers);
        line.put_codes(column, count, map(integers, [](int q) { return std::uint8_t(q); }));
      });
    });
    return true;
  }

  /// The definition fixes the order of these sums: one warp has the noise, and one thread the
  /// totals.
  template <typename Block>
  TILEFOLD_HD float scale_of_row(Block& block, Shared& shared, float top) const {
    const Index k = out.shape.columns;
    const float reciprocal = 1 / top;
    for_pieces(block, shared, {0, k}, capacity, k <= capacity, [&](Range piece) {
      find_tops(block, shared, piece, mx_block);
      const int blocks = int(divide_up(piece.size(), mx_block));
      block.each([&](int thread) {
        if (thread > mx_block) return;
        if (thread == mx_block) {
          BlockTotals totals = piece.begin == 0 ? BlockTotals{} : shared.totals;
          for (int i = 0; i < blocks; ++i) totals.add(float_of(shared.tops[i]), reciprocal);
          shared.totals = totals;
          return;
        }
        float sum = piece.begin == 0 ? 0 : shared.noise[thread];
        for (int i = 0; i < blocks; ++i) {
          const float size = float_of(magnitude_bits(shared.value(i * mx_block + thread)));
          const float error = lesser(size, typical_error(float_of(shared.tops[i]))) * reciprocal;
          sum += error * error;
        }
        shared.noise[thread] = sum;
      });
    });
    float noise = 0;
    for (const float part : shared.noise) noise += part;
    return precise_scale(top, noise, sqrtf(squared_step(noise, k)), shared.totals, k);
  }
};

/// Zeroes the rows of a plain `out` that no group covers. After a bad list, all floats become NaN.
struct ClearRows {
  static constexpr int threads = 256;
  using Shared = NoSharedMemory;

  MutableView out;
  const Index* valid_rows;

  TILEFOLD_HD Index rows() const { return out.shape.matrices * out.shape.rows; }
  TILEFOLD_HD Index blocks() const { return lesser<Index>(rows(), 256); }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared&) const {
    block.each([&](int thread) {
      const Quad filler = *valid_rows < 0 && out.format != Format::int32 ? nan_quad() : Quad{};
      for (Index row = greater<Index>(*valid_rows, 0) + block.index; row < rows();
           row += blocks()) {
        for (Index column = 4 * thread; column < out.shape.columns; column += 4 * threads) {
          MutableLine(out, row).put(column, out.shape.columns - column, filler);
        }
      }
    });
  }
};

}  // namespace tilefold::detail::gpu
