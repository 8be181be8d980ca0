// A block of rows of A in the form that some tiles read, which a worker keeps while it walks along
// N. Every kernel stages its rows here, and differs only in the RowForm that it asks for.
//
//   read      the row becomes int16 or floats, with zeros outside the slice of K
//   split     those become words, and high digits if 8 bits do not hold them
//   arrange   the words of a tile's rows are interleaved
//   list      the few words of high digits that are not zero are listed for the sparse pass
#pragma once

#include "cpu/kernel/segments.hpp"
#include "cpu/operation.hpp"
#include "support/fetch.hpp"

namespace tilefold::detail {

/// The words in a block of int16.
inline constexpr Index value_words = mx_block * sizeof(std::int16_t) / sizeof(Word);

struct RowTile {
  /// Within the block.
  Range rows;
  /// With any rows of zeros that pad it.
  Index height;
  Word* words;
  /// For each row of the block, the scale that follows its sum through all of K.
  const float* scales;
  /// Whether one sum can run through all the segments, as far as these rows are concerned.
  bool folded = true;
  /// A bit for each row that the float tiles cannot take.
  std::uint32_t extreme_rows = 0;
  /// Sorted along K, and ended by `last_wide_word`. Null if there are none.
  const WideWord* wide = nullptr;
  /// Whether it has too many wide words to list. It then has `high` digits or `values` instead.
  bool widened = false;
  const Word* high = nullptr;
  /// The values as word rows of int16, if the weights have corrections or the tile is widened.
  const Word* values = nullptr;
};

/// How a kernel sums along K.
struct Summing {
  Range k;
  /// The size of its Segments.
  Index segment = 0;
  /// How many values share a scale of A that the kernel applies, or 0 for the whole row.
  Index scale_span = 0;
  /// Whether floats come with their scales applied instead.
  bool takes_values = false;
};

class StagedRows {
 public:
  /// Has room for any form and summing that need no more than these.
  StagedRows(Arena& arena, const Team& team, const Operation& op, const RowForm& form,
             const Summing& summing);

  /// Gives up at a row that has a scale for each block, if the summing has no place for those.
  bool stage(Range rows, const RowForm& form, const Summing& summing);

  Range rows() const { return rows_; }
  const Segments& segments() const { return segments_; }
  std::span<const RowTile> tiles() const { return {tiles_, std::size_t(tile_count_)}; }
  /// Those that are staged, with the form's padding at either end.
  Range blocks() const { return blocks_; }

  /// A tile's words from a staged block on.
  const Word* words(const RowTile& tile, Index staged) const {
    return tile.words + staged * tile.height * form_.tile_words;
  }

  /// Asks for the start of the same piece of the next tile. It lies too far away for the processor
  /// to foresee.
  void fetch_next(const RowTile& tile, Index staged) const {
    constexpr Index count = 4 * cache_line / sizeof(Word);
    if (&tile != &tiles().back()) fetch_lines(addresses_of(words((&tile)[1], staged), count));
  }

  /// These are indexed by the row within the block. The segment after the last is all of K.
  const std::int32_t* starts(Index segment) const {
    return starts_ + (form_.weight_offset == 0 ? 0 : segment * capacity_);
  }
  const float* scales(Index segment) const {
    return scales_ + (has_segment_scales() ? segment * capacity_ : 0);
  }

  bool has_segment_scales() const { return summing_.scale_span > 0 && form_.scaled == nullptr; }

  RowReader& reader() { return reader_; }

 private:
  void adopt(const RowForm& form, const Summing& summing);
  bool stage_tile(RowTile& tile);
  bool split_integers(Index row, RowTile& tile);
  void split_floats(Index row, RowTile& tile);
  void arrange(const RowTile& tile);
  void list_wide(RowTile& tile);
  template <typename T>
  const T* isolate(const T* values);
  void keep_scales(const float* scales, Index row);
  void keep_precise_scales(const EncodedRow& encoded, Index row);
  void keep_step_scales(const float* scales, float* to) const;
  void keep_starts(const std::int16_t* values, Index row);

  const Operation& op_;
  const Kernels& kernels_;
  RowReader reader_;
  RowForm form_{};
  Summing summing_;
  Segments segments_{{}, 0};
  Range blocks_;
  Range rows_;
  Index capacity_;
  Index tile_count_ = 0;
  bool keeps_values_;

  // The rows of one tile on their way to being arranged, `stride_` words apart.
  Index stride_;
  Word* isolated_;
  Word* row_words_;
  Word* row_high_;
  Word* row_values_;
  float* row_scales_;

  RowTile* tiles_;
  std::int32_t* starts_;
  float* scales_;
  Word* words_;
  Word* values_;
  Word* high_;
  WideWord* wide_;
  // What the tiles so far have kept of those two.
  Word* high_end_ = nullptr;
  WideWord* wide_end_ = nullptr;
};

}  // namespace tilefold::detail
