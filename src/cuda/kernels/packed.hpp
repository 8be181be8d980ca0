// Packed weights as kernels see them.
//
// The codes and scales are those of the source, row by row, with each row padded with zeros. An
// MXFP4 row is also folded (see formats/mx_row.hpp) onto its smallest scale. The tensor cores take
// the blocks within the four consecutive scales that hold the most, its window. Each other block is
// a correction, which is added to the int32 sums afterwards, so that no weight is ever rounded.
#pragma once

#include "cuda/kernels/integers.hpp"

namespace tilefold::detail::gpu {

/// Rows are padded to a multiple of this many values.
inline constexpr Index k_padding = 128;

/// `sum = (sum << lift) + (dot product of the block << shift)`. The first correction of a row lifts
/// the sum from the window's scale to the row's smallest.
struct alignas(8) Correction {
  std::int32_t row;
  std::uint16_t block;
  std::uint8_t shift;
  std::uint8_t lift;
};

/// Why the tensor cores cannot take a row. DirectSums computes such rows over again.
enum Flaw : std::uint8_t {
  unfolded = 1,  ///< On the integer path: it has scales that no one unit can serve.
  extreme = 2,   ///< On the bfloat16 path: its values are beyond that type.
};

struct Packed {
  /// `[E * N, K]`.
  View values;
  Index n = 0;
  /// From one row to the next, in bytes.
  Index pitch = 0;
  /// For each row of an MX format, its Flaws.
  const std::uint8_t* flaws = nullptr;
  /// For each row of MXFP4: the value of the integer 1, the first scale byte of the window, and
  /// where its corrections start. There may be no corrections at all.
  const float* units = nullptr;
  const std::uint8_t* windows = nullptr;
  const Index* first_corrections = nullptr;
  const Correction* corrections = nullptr;

  TILEFOLD_HD Rows rows() const { return {values.data, pitch, values.shape.rows}; }

  TILEFOLD_HD int scale_byte(Index row, Index block) const {
    return static_cast<const std::uint8_t*>(values.scales)[row * values.scale_strides.row + block];
  }
};

}  // namespace tilefold::detail::gpu
