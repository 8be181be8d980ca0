// A contiguous copy of one row of MX data, and the fold.
//
// Twice an E2M1 value is an integer. Shifting each block of a row by the distance of its scale
// from the row's smallest therefore turns the whole row into integers on one unit, with no loss,
// and an MXFP4 product into a plain integer product.
#pragma once

#include <cstdint>
#include <optional>

#include "formats/codec.hpp"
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

  /// The exact value at `k`.
  double value(Index k) const;

  /// Whether a scale is too large or too small for the values to be held as bfloat16.
  bool has_extreme_scale() const;

  /// The scale byte that an MXFP4 row folds onto, if no block lies more than `max_shift` above it.
  /// Blocks of zeros, whose scales mean nothing, are given that byte.
  std::optional<int> fold_base(int max_shift);

  bool is_zero(Index block) const;

 private:
  Format format_ = Format::mxfp4;
  Index blocks_ = 0;
  std::uint8_t* codes_ = nullptr;
  std::uint8_t* scales_ = nullptr;
};

/// The value of the integer 1 in an MXFP4 block with this scale byte.
constexpr float fold_unit(int byte) { return decode_scale(byte) * 0.5F; }

/// Whether a row whose nonzero blocks have these scale bytes folds onto `lowest`.
constexpr bool can_fold(int lowest, int highest, int max_shift) {
  // With both units within 2^48 of 1, an int32 sum times the two is a normal float32, so scaling
  // the rounded sum equals rounding the scaled sum.
  constexpr int max_unit_exponent = 47;
  return highest - lowest <= max_shift && lowest >= scale_bias - max_unit_exponent &&
         lowest <= scale_bias + max_unit_exponent;
}

}  // namespace tilefold::detail
