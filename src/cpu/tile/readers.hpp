// How tiles get at the weights. A Reader stands at a block of a piece, and hands out vectors of
// words, converting them in registers if it must. The same Reader feeds a tile directly when there
// are few rows, and fills the expanded copy that many rows share.
#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// `rows` is the number of word rows that it makes of a block. Rows count from where it stands.
template <typename R>
concept Reader = requires(R read, const Piece& piece, Index i) {
  R(piece);
  R::rows;
  read.seek(/*block of the piece=*/i);
  read.skip_four_rows();
  { read(/*row=*/i, /*column=*/i) } -> std::same_as<U32>;
};

/// Hands out the words of a panel as they are. It copies what it needs of the layout, because any
/// store could change the original as far as the compiler knows.
template <Format F>
class PlainReader {
 public:
  static constexpr Index rows = words_per_block(F);

  TILEFOLD_INLINE explicit PlainReader(const Piece& w)
      : layout_(*w.panel->layout), bytes_(w.panel->bytes), first_(w.blocks.begin) {
    layout_.block_bytes = rows / strands * word_row_bytes;
    if (!is_mx(F)) layout_.scale_gap = 0;
  }

  TILEFOLD_INLINE void seek(Index block) {
    words_ = bytes_ + layout_.block_offset(first_ + block);
    if (is_mx(F)) scales_ = bytes_ + layout_.scale_offset(first_ + block);
  }

  TILEFOLD_INLINE void skip_four_rows() { words_ += layout_.row_offset(4); }

  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    return load<U32>(address(row, column));
  }

  TILEFOLD_INLINE const std::byte* address(Index row, Index column) const {
    return words_ + layout_.row_offset(row) + column * sizeof(Word);
  }

  TILEFOLD_INLINE const std::uint8_t* scale_bytes(Index column) const {
    return reinterpret_cast<const std::uint8_t*>(scales_) + column;
  }

 protected:
  PanelLayout layout_;
  const std::byte* words_ = nullptr;

 private:
  const std::byte* bytes_;
  const std::byte* scales_ = nullptr;
  Index first_;
};

/// The base of a Reader of MXFP4, which makes two word rows of each that is stored.
class NibbleReader : public PlainReader<Format::mxfp4> {
 public:
  static constexpr Index rows = digit_words;

  TILEFOLD_INLINE explicit NibbleReader(const Piece& w) : PlainReader(w) {}
  TILEFOLD_INLINE void skip_four_rows() { words_ += layout_.row_offset(2); }

  /// The codes of a word row, in the low nibbles.
  TILEFOLD_INLINE U32 nibbles(Index row, Index column) const {
    return load<U32>(address(row >> 1, column)) >> Word(4 * (row & 1));
  }
};

/// Reads MXFP4 as int8 words, shifted if the panel is folded.
template <typename Expander>
class Mxfp4Reader : public NibbleReader {
 public:
  TILEFOLD_INLINE explicit Mxfp4Reader(const Piece& w)
      : NibbleReader(w), expand_(w.panel->notes->folded) {}

  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    return expand_(nibbles(row, column), expand_.shifts(scale_bytes(column)));
  }

 private:
  Expander expand_;
};

template <Index Rows>
class ExpandedReader {
 public:
  static constexpr Index rows = Rows;

  TILEFOLD_INLINE explicit ExpandedReader(const Piece& w) : first_(w.expanded) {}
  TILEFOLD_INLINE void seek(Index block) { words_ = first_ + block * Rows * panel_width; }
  TILEFOLD_INLINE void skip_four_rows() { words_ += 4 * panel_width; }

  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    return load<U32>(words_ + row * panel_width + column);
  }

 private:
  const Word* first_;
  const Word* words_ = nullptr;
};

/// Walks a Fetch along streams that lie `stride` bytes apart, in `Turns` turns for each block.
template <Index Streams, Index Turns = 1>
class Fetcher {
 public:
  TILEFOLD_INLINE Fetcher(const Fetch& fetch, Index stride)
      : at_(fetch.from), step_(fetch.rate), stride_(stride), asked_(at_ & -cache_line) {}

  TILEFOLD_INLINE void advance(Index turns = 1) {
    for (at_ += (step_ * turns + Turns - 1) / Turns; asked_ < at_; asked_ += cache_line) {
      TILEFOLD_UNROLL
      for (Index i = 0; i < Streams; ++i) prefetch(asked_ + i * stride_);
    }
  }

 private:
  std::uintptr_t at_;
  std::uintptr_t step_;
  std::uintptr_t stride_;
  std::uintptr_t asked_;
};

/// Writes out what a Reader makes of a piece.
template <Reader R>
void expand_with(const Piece& w, Word* out) {
  R read(w);
  for (Index block = 0, end = w.blocks.size(); block < end; ++block, out += R::rows * panel_width) {
    read.seek(block);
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
