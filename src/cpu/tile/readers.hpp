// How tiles get at the weights. A Reader stands at the start of a block of a piece, and hands out
// vectors of words, converting them in registers if it must. The same Reader feeds a tile directly
// when there are few rows, and fills the expanded copy that many rows share.
#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// `rows` is the word rows that it makes of a block, and `bytes` how much of the panel that reads.
template <typename R>
concept Reader = requires(R read, const Piece& piece, Index i) {
  R(piece, /*block=*/i);
  R::rows + R::bytes;
  { read(/*row=*/i, /*column=*/i) } -> std::same_as<U32>;
  read.skip(/*an even number of rows=*/i);
};

/// The base of a Reader that makes `Rows` word rows of the `Stored` in a block.
template <Index Rows, Index Stored>
class WordReader {
 public:
  static constexpr Index rows = Rows;

  TILEFOLD_INLINE void skip(Index count) { words_ += count / (Rows / Stored) * panel_width; }

 protected:
  TILEFOLD_INLINE explicit WordReader(const Word* words) : words_(words) {}

  /// The stored words that `row` is made of.
  TILEFOLD_INLINE U32 stored(std::size_t row, Index column) const {
    return load<U32>(words_ + row / (Rows / Stored) * panel_width + column);
  }

 private:
  const Word* words_;
};

/// The words of block `block` of a piece, in a format without scale bytes.
template <Format F>
TILEFOLD_INLINE const Word* plain_words(const Piece& w, Index block) {
  return reinterpret_cast<const Word*>(w.panel->bytes) +
         (w.blocks.begin + block) * words_per_block(F) * panel_width;
}

template <Format F>
struct PlainReader : WordReader<words_per_block(F), words_per_block(F)> {
  static constexpr Index bytes = words_per_block(F) * word_row_bytes;

  TILEFOLD_INLINE PlainReader(const Piece& w, Index block)
      : PlainReader::WordReader(plain_words<F>(w, block)) {}

  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    return this->stored(row, column);
  }
};

template <Index Rows>
struct ExpandedReader : WordReader<Rows, Rows> {
  static constexpr Index bytes = 0;

  TILEFOLD_INLINE ExpandedReader(const Piece& w, Index block)
      : ExpandedReader::WordReader(w.expanded + block * Rows * panel_width) {}

  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    return this->stored(row, column);
  }
};

/// The base of a Reader of MXFP4.
class NibbleReader : public WordReader<8, 4> {
 public:
  static constexpr Index bytes = 4 * word_row_bytes + panel_width;

 protected:
  TILEFOLD_INLINE NibbleReader(const Piece& w, Index block)
      : WordReader(w.panel->words(w.blocks.begin + block)),
        scale_bytes_(w.panel->scale_bytes(w.blocks.begin + block)) {}

  /// The codes of a word row, in the low nibbles.
  TILEFOLD_INLINE U32 nibbles(Index row, Index column) const {
    return stored(row, column) >> Word(4 * (row & 1));
  }

  const std::uint8_t* scale_bytes_;
};

/// Reads MXFP4 as int8 words, shifted if the panel is folded.
template <typename Expander>
class Mxfp4Reader : public NibbleReader {
 public:
  TILEFOLD_INLINE Mxfp4Reader(const Piece& w, Index block)
      : NibbleReader(w, block), expand_(w.panel->notes->folded) {}

  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    return expand_(nibbles(row, column), expand_.shifts(scale_bytes_ + column));
  }

 private:
  Expander expand_;
};

/// Writes out what a Reader makes of a piece.
template <Reader R>
void expand_with(const Piece& w, Word* out) {
  for (Index block = 0; block < w.blocks.size(); ++block, out += R::rows * panel_width) {
    const R read(w, block);
    TILEFOLD_NO_UNROLL
    for (Index column = 0; column < panel_width; column += lanes) {
      // All of them are read before any is stored, so that the rows can share their loads.
      U32 words[R::rows];
      TILEFOLD_UNROLL
      for (Index row = 0; row < R::rows; ++row) words[row] = read(row, column);
      TILEFOLD_UNROLL
      for (Index row = 0; row < R::rows; ++row) store(out + row * panel_width + column, words[row]);
    }
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
