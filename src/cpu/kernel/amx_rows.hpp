// A block of rows of A in the form that the AMX tiles read.
//
// Every 16 rows have a tile of low digits. If few of their high digits are not zero, those go to
// the sparse pass. If many are, they make a second tile, whose sums are kept apart until the end.
#pragma once

#include "cpu/amx_tiles.hpp"
#include "cpu/operation.hpp"

namespace tilefold::detail {

struct DigitTile {
  /// Within the block.
  Index first_row;
  bool high;
  /// A register of the values that the sums start from, and then one of digits for each step.
  Word* words;
  /// Sorted by step, and ended by `last_wide_word`. Null if there are none.
  const WideWord* wide;
};

class StagedDigits {
 public:
  StagedDigits(Arena& arena, const Team& team, const Operation& op);

  /// Gives up at a row that is MXFP4 and does not fold. `k` is not empty.
  bool stage(Range rows, Range k);

  std::span<const DigitTile> tiles() const { return {tiles_, std::size_t(tile_count_)}; }
  Index steps() const { return divide_up(blocks_.size(), amx_step_blocks); }
  /// The scale of each row, or its unit if it is MXFP4.
  const float* scales() const { return scales_; }

  /// The corrections and the epilogue take the rows in bands, each as tall as a vector tile.
  Index bands() const { return divide_up(row_count_, band_rows_); }
  Range band(Index index) const { return Range{0, row_count_}.share(index, bands()); }
  /// The values of a band as word rows of int16, if the weights have corrections.
  Word* values(Range band) const;

 private:
  const std::int16_t* isolate(const std::int16_t* values, Range k);
  void keep_values(const std::int16_t* values, Index row);
  void place_high_digits(Index rows, Index wide_words);
  Word* words_of(Index tile) const { return words_ + tile * (1 + steps()) * amx_words; }

  const Operation& op_;
  const Kernels& kernels_;
  RowReader reader_;
  Index band_rows_;
  Index row_count_ = 0;
  Range blocks_;
  Index tile_count_ = 0;

  std::int16_t* isolated_;
  /// The band on its way to being interleaved, in rows `stride_` words apart.
  Index next_band_ = 0;
  Index stride_;
  Word* band_values_;

  DigitTile* tiles_;
  Word* words_;
  Word* values_;
  WideWord* wide_;
  WideWord* wide_end_ = nullptr;
  float* scales_;
};

}  // namespace tilefold::detail
