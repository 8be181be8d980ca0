// Kernels that turn quantized rows into what the tensor cores read. One block takes one row.
#pragma once

#include "cuda/kernels/convert.hpp"
#include "cuda/kernels/packed.hpp"
#include "formats/mx_row.hpp"

namespace tilefold::detail::gpu {

/// The rows of some matrices of the weights: consecutive ones, or those that `ids` names.
struct MatrixRows {
  Index first_row = 0;
  Index n = 1;
  /// For each matrix, whether any group uses it. Null means all.
  const std::uint8_t* used = nullptr;
  /// Those that are not below `matrices` are skipped.
  const std::int32_t* ids = nullptr;
  Index matrices = 0;

  /// Negative for one that is skipped.
  TILEFOLD_HD Index operator[](Index row) const {
    if (ids != nullptr) return ids[row / n] < matrices ? ids[row / n] * n + row % n : -1;
    return used == nullptr || used[row / n] != 0 ? first_row + row : -1;
  }
};

/// The blocks of MXFP4 weights that lie within their windows, as int8.
struct ExpandWeights {
  static constexpr int threads = 128;
  using Shared = NoSharedMemory;

  Packed w;
  MatrixRows which;
  MutableView out;

  Index blocks() const { return out.shape.rows; }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared&) const {
    const Index row = which[block.index];
    if (row < 0) return;
    std::byte* to = static_cast<std::byte*>(out.data) + block.index * out.strides.row;
    block.each([&](int thread) {
      for (Index i = thread; i * mx_block < out.shape.columns; i += threads) {
        const int shift = w.scale_byte(row, i) - w.windows[row];
        store(to + i * mx_block, expand(w.rows().get<Words>(row, i), shift));
      }
    });
  }
};

/// Quantized values as floats.
struct DecodeRows {
  static constexpr int threads = ConvertRows::threads;
  using Shared = NoSharedMemory;

  View in;
  MutableView out;
  /// Whether int8 scales are applied. Those of the MX formats always are.
  bool int8_scales = true;
  MatrixRows which = {};
  /// If present, gets the Flaw of each row for the bfloat16 path.
  std::uint8_t* flaws = nullptr;

  Index blocks() const { return out.shape.matrices * out.shape.rows; }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared&) const {
    const Index row = which[block.index];
    if (row < 0) return;
    const Line from(in, row);
    const MutableLine to(out, block.index);
    const std::uint32_t flaw = block.max([&](int thread) {
      bool found = false;
      TILEFOLD_ROLLED
      for (Index column = 4 * thread; column < in.shape.columns; column += 4 * threads) {
        const Index count = in.shape.columns - column;
        Quad x = from.elements(column);
        if (is_mx(in.format)) {
          const std::uint8_t byte = from.scale_byte(column);
          found |= !is_ordinary_scale(byte) && (x[0] != 0 || x[1] != 0 || x[2] != 0 || x[3] != 0);
          x = map(x, [scale = decode_scale(byte)](float element) { return element * scale; });
        } else if (int8_scales) {
          TILEFOLD_UNROLLED
          for (int i = 0; i < 4; ++i) x[i] *= from.scale(column + (i < count ? i : 0));
        }
        to.put(column, count, x);
      }
      return found ? std::uint32_t{Flaw::extreme} : 0;
    });
    if (flaws == nullptr) return;
    block.each([&](int thread) {
      if (thread == 0) flaws[block.index] = flaw;
    });
  }
};

/// MXFP4 activations, folded onto one scale for each row, as two planes of int8.
struct FoldRows {
  static constexpr int threads = ConvertRows::threads;
  static constexpr int max_shift = 11;
  static_assert(12 << max_shift <= max_wide_value);
  using Shared = NoSharedMemory;

  /// Aligned, as `Rows` are.
  View in;
  MutableView planes;
  std::uint8_t* flaws = nullptr;

  Index blocks() const { return in.shape.rows; }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared&) const {
    const Index row = block.index;
    const Line line(in, row);
    const auto integers = [&](Index i) {
      return keep_only(Rows{in.data, in.strides.row}.block(in.format, row, i), i,
                       {0, in.shape.columns});
    };
    const auto largest = [&](auto key) {
      return int(block.max([&](int thread) {
        std::uint32_t own = 0;
        for (Index i = thread; i * mx_block < in.shape.columns; i += threads) {
          const Int8Block values = integers(i);
          const std::uint32_t byte = line.scale_byte(i * mx_block);
          if (byte == nan_scale || dot(values, values) != 0) own = greater(own, key(byte));
        }
        return own;
      }));
    };
    int highest = largest([](std::uint32_t byte) { return byte; });
    int lowest = nan_scale - largest([](std::uint32_t byte) { return nan_scale - byte; });
    if (lowest > highest) lowest = highest = scale_bias;  // a row of zeros
    const bool folds = can_fold(lowest, highest, max_shift);
    block.each([&](int thread) {
      if (thread == 0) {
        flaws[row] = folds ? 0 : Flaw::unfolded;
        MutableLine(planes, row).put_scale(0, fold_unit(lowest));
      }
      for (Index column = 4 * thread; column < in.shape.columns; column += 4 * threads) {
        const int shift = line.scale_byte(column) - lowest;
        const float factor = folds && unsigned(shift) <= max_shift ? power_of_two(shift + 1) : 0;
        put_planes(planes, row, column,
                   map(line.elements(column), [=](float x) { return int(x * factor); }));
      }
    });
  }
};

/// Copies the codes of quantized rows that are not aligned.
struct CopyCodes {
  static constexpr int threads = 256;
  using Shared = NoSharedMemory;

  View in;
  MutableView out;

  Index blocks() const { return in.shape.rows; }

  template <typename Block>
  TILEFOLD_HD void operator()(Block& block, Shared&) const {
    const Index size = elements_per_row(in.format, in.shape.columns);
    block.each([&](int thread) {
      for (Index i = 4 * thread; i < size; i += 4 * threads) {
        const ByteQuad codes = Line(in, block.index).read<std::uint8_t, 4>(i, size - i);
        MutableLine(out, block.index).write(i, 4, codes);
      }
    });
  }
};

}  // namespace tilefold::detail::gpu
