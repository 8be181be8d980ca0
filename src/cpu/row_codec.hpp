// Moves one row at a time between floats and a view of any format, strides and alignment.
#pragma once

#include "cpu/kernels.hpp"
#include "formats/mx_row.hpp"
#include "support/arena.hpp"

namespace tilefold::detail {

/// The elements in a scratch row of `columns` values: whole blocks, and room for a stray vector.
constexpr Index padded(Index columns) { return round_up(columns, mx_block) + 2 * max_lanes; }

/// Converts a row of floats, or the codes of int8, to `to`. Needs no scratch.
void load_floats(const Kernels& kernels, const View& view, Index row, float* to);

/// Converts to a row of floats. `from` is read up to a whole vector.
void store_floats(const Kernels& kernels, const float* from, const MutableView& view, Index row);

/// What to fetch while working on `row`: the next row, if it is contiguous.
Fetch next_row(const View& view, Index row);

class RowCodec {
 public:
  /// For rows of `columns` values, whose quantized format, if any, is `format`.
  RowCodec(Arena& arena, const Kernels& kernels, Index columns, Format format);

  /// A scratch row, which the functions below use.
  float* floats() const { return floats_; }
  MxRow& mx() { return mx_; }

  /// A row of floats. It is the view's own memory if possible, and otherwise `floats()`.
  FloatRow read(const View& view, Index row);

  /// The values of a row of any format, in `floats()`, padded with zeros to whole blocks.
  float* dequantize(const View& view, Index row);

  /// Casts or quantizes to a row of `out`.
  void write(FloatRow x, const MutableView& out, Index row, ScaleRule rule, Fetch fetch = {});

 private:
  const float* in_scratch(FloatRow x);
  void write_int8(FloatRow x, const MutableView& out, Index row, Fetch fetch);
  void write_mx(FloatRow x, const MutableView& out, Index row, ScaleRule rule, Fetch fetch);

  const Kernels& kernels_;
  Index columns_;
  float* floats_;
  std::int8_t* codes_;
  float* scales_;
  MxRow mx_;
};

}  // namespace tilefold::detail
