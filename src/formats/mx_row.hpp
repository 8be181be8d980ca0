// A contiguous copy of one row of MX data, and the fold.
//
// Twice an E2M1 value is an integer. Shifting each block of a row by the distance of its scale
// from the row's smallest therefore turns the whole row into integers on one unit, with no loss,
// and an MXFP4 product into a plain integer product.
#pragma once

#include <cstdint>
#include <optional>

#include "support/arena.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::detail {

class MxRow {
 public:
  MxRow() = default;
  MxRow(Arena& arena, Format format, Index columns);

  /// Copies a row, and pads its last block with zeros.
  void load(const View& view, Index row);

  Index blocks() const { return blocks_; }
  Index block_bytes() const { return format_ == Format::mxfp4 ? mx_block / 2 : mx_block; }
  std::uint8_t* codes() const { return codes_; }
  std::uint8_t* scales() const { return scales_; }

  /// Whether a scale is too large or too small for the values to be held as bfloat16.
  bool has_extreme_scale() const;

  /// The scale byte that an MXFP4 row folds onto, if no block lies more than `max_shift` above it.
  /// Blocks of zeros, whose scales mean nothing, are given that byte.
  std::optional<int> fold_base(int max_shift);

 private:
  bool is_zero(Index block) const;

  Format format_ = Format::mxfp4;
  Index blocks_ = 0;
  std::uint8_t* codes_ = nullptr;
  std::uint8_t* scales_ = nullptr;
};

/// The value of the integer 1 in an MXFP4 block with this scale byte.
float fold_unit(int byte);

}  // namespace tilefold::detail
