// The sparse passes, which add what the 8-bit tiles had to leave out. All sums wrap, and the true
// totals fit int32, so their order does not matter.
#pragma once

#include "cpu/tile/readers.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <typename Tile>
const WideWord* add_wide(const WideWord* words, Index first, const Piece& w, std::int32_t* sums) {
  constexpr Word block_words = Tile::wide_words;
  // Where the blocks follow each other with no gap, any word can be read from the first.
  constexpr bool gapless = std::is_same_v<typename Tile::Weights, ExpandedReader<block_words>>;
  typename Tile::Weights read(w);
  read.seek(0);
  for (const Index end = (first + w.blocks.size()) * block_words; words->word < end; ++words) {
    Index word = words->word - first * block_words;
    if (!gapless) {
      read.seek(Word(word) / block_words);
      word = Word(word) % block_words;
    }
    const U32 digits = splat(words->digits);
    std::int32_t* const row = sums + Index{words->row} * panel_width;
    U32 products[panel_vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_vectors; ++v) {
      products[v] = Tile::wide_products(digits, read, word, v * lanes);
    }
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_vectors; ++v)
      store(row + v * lanes, load<U32>(row + v * lanes) + products[v]);
  }
  return words;
}

/// A correction belongs to one column, so its products lie across the rows. A few are added one by
/// one. Many are collected by column and transposed once.
inline void add_corrections(const Correction* corrections, Index count, Index first, const Word* a,
                            Index rows, std::int32_t* sums) {
  constexpr Index transposition_cost = 128;
  for (Index top = 0; top < rows; top += lanes, sums += lanes * panel_width) {
    const Index height = std::min(lanes, rows - top);
    const auto products = [&](const Correction& correction) {
      const Word k = correction.k - first;
      const U32 pairs = load<U32>(a + k / 2 * rows + top);
      return as<U32>(as<I32>(pairs << (16 - k % 2 * 16)) >> 16) * Word(correction.value);
    };
    if (count * height < transposition_cost) {
      for (Index i = 0; i < count; ++i) {
        const U32 column = products(corrections[i]);
        Word* to = reinterpret_cast<Word*>(sums) + corrections[i].column;
        for (Index row = 0; row < height; ++row) to[row * panel_width] += column[row];
      }
      continue;
    }
    U32 columns[panel_width];
    TILEFOLD_UNROLL
    for (U32& column : columns) column = U32{};
    for (Index i = 0; i < count; ++i) columns[corrections[i].column] += products(corrections[i]);
    for (Index column = 0; column < panel_width; column += lanes) {
      transpose(columns + column);
      for (Index row = 0; row < height; ++row) {
        std::int32_t* to = sums + row * panel_width + column;
        store(to, load<U32>(to) + columns[column + row]);
      }
    }
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
