// A block of rows of A in the form that the tiles read, which a worker keeps while it walks along
// N.
//
// The rows are cut into tiles of nearly equal height, and K into chunks whose weights stay in
// cache. The words are stored in the order of their use: by chunk, then by tile, then as word rows.
#pragma once

#include "cpu/kernel/segments.hpp"
#include "cpu/operation.hpp"

namespace tilefold::detail {

/// The words in a block of int16.
inline constexpr Index value_words = mx_block * sizeof(std::int16_t) / sizeof(Word);

struct RowTile {
  /// Within the block.
  Range rows;
  /// Whether one sum can run through all the segments, as far as these rows are concerned.
  bool folded;
  /// A bit for each row that the float tiles cannot take.
  std::uint32_t extreme_rows;
  /// Sorted along K, and ended by `last_wide_word`. Null if there are none.
  const WideWord* wide;
  /// The values as word rows of int16, if the weights have corrections or the tile is widened.
  const Word* values;
  /// Whether it has so many wide words that the engine's widened tiles take it.
  bool widened = false;
};

/// Some blocks of K, the segments that touch them, and their staged copies.
struct Chunk {
  Range blocks;
  Range segments;
  Range staged;
  /// Words from the start of the block's.
  Index offset;
};

class StagedRows {
 public:
  StagedRows(Arena& arena, const Team& team, const Operation& op);

  void stage(Range rows, Range k);

  /// Whether the tiles should read an expanded copy of the weights.
  bool expands() const { return expands_; }
  const Segments& segments() const { return segments_; }
  std::span<const RowTile> tiles() const { return {tiles_, std::size_t(tile_count_)}; }
  std::span<const Chunk> chunks() const { return {chunks_, std::size_t(chunk_count_)}; }

  /// A tile's words from a staged block of a chunk on.
  Word* words(const Chunk& chunk, const RowTile& tile, Index staged) const {
    const Index blocks =
        tile.rows.begin * chunk.staged.size() + (staged - chunk.staged.begin) * tile.rows.size();
    return words_ + chunk.offset + blocks * engine_.shape.a_words;
  }

  /// These are indexed by the row within the block. The segment after the last is all of K.
  const std::int32_t* starts(Index segment) const {
    return starts_ + (engine_.weight_offset == 0 ? 0 : segment * capacity_);
  }
  const float* scales(Index segment) const {
    return scales_ + (scale_span_ == 0 ? 0 : segment * capacity_);
  }

  bool has_segment_scales() const { return scale_span_ > 0; }

  RowReader& reader() { return reader_; }

 private:
  bool try_to_stage(Range rows, Range k, bool in_blocks);
  void cut_chunks(Index rows);
  bool stage_row(Index source_row, Index row, RowTile& tile);
  template <typename T>
  const T* isolate_segments(const T* values);
  void keep_scales(const float* scales, Index row);
  void keep_precise_scales(const EncodedRow& encoded, Index row);
  void keep_starts(const std::int16_t* values, Index row);

  const Operation& op_;
  const Kernels& kernels_;
  const EngineKernels& engine_;
  RowReader reader_;
  Segments segments_;
  Index capacity_;
  /// How many values share a scale of A, or 0 for all.
  Index scale_span_;
  Index tile_count_ = 0;
  Index chunk_count_ = 0;
  bool expands_ = false;
  bool keeps_values_;

  // Rows on their way to being interleaved, `stride_` words apart.
  Index stride_;
  Word* isolated_;
  Word* row_words_;
  Word* row_high_;
  Word* row_values_;
  Word* high_;

  RowTile* tiles_;
  Chunk* chunks_;
  Word* words_;
  Word* values_;
  WideWord* wide_;
  std::int32_t* starts_;
  float* scales_;
};

}  // namespace tilefold::detail
