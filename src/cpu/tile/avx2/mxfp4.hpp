// MXFP4 weights without VNNI. The values are so small that half a block of their products fits 16
// bits, so one `vpmaddwd` serves a whole block, and applies its shift too. That is 9
// multiplications for 256 products, where int8 needs 16.
//
// The weights are raised by 12 to be unsigned. Both operands have a ninth word in each block: for
// the weights it is 2^shift, and for the activations the start of the two 16-bit sums, which takes
// the 12 away again.
#pragma once

#include "cpu/tile/avx2/dots.hpp"
#include "cpu/tile/table.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// What raising the weights adds to the products of a word of activations.
TILEFOLD_INLINE U16 excess(U32 a) { return multiply_pairs(splat(0x01010101U * raised_e2m1[0]), a); }

class RaisingReader : public NibbleReader {
 public:
  static constexpr Index rows = digit_words + 1;

  TILEFOLD_INLINE explicit RaisingReader(const Piece& w)
      : NibbleReader(w), expander_(w.panel->notes->folded) {}

  TILEFOLD_INLINE U32 operator()(Index row, Index column) const {
    if (row < digit_words) return look_up(raised_e2m1, nibbles(row, column) & 0x0f0f0f0fU);
    return splat(0x00010001U) << expander_.shifts(scale_bytes(column)).count;
  }

 private:
  ShiftingExpander expander_;
};

template <Reader R>
struct BlockTile {
  using Weights = R;
  static constexpr Index wide_words = digit_words;

  template <Index Rows>
  static void multiply(const TileJob& job) {
    constexpr Index vectors = tile_vectors(Rows);
    using Halves = Sums<PairDot, Rows, vectors>;
    Word* const totals = static_cast<Word*>(job.sums);
    if (job.start != nullptr) {
      TILEFOLD_UNROLL
      for (Index i = 0; i < Rows * panel_width; i += lanes) store(totals + i, U32{});
    }
    Fetcher<strands> fetcher(job.fetch, job.w.panel->layout->strand_bytes);
    R read(job.w);
    const Word* a = job.a;
    for (Index block = 0, end = job.w.blocks.size(); block < end; ++block, a += R::rows * Rows) {
      read.seek(block);
      fetcher.advance();
      TILEFOLD_NO_UNROLL
      for (Index column = 0; column < panel_width; column += vectors * lanes) {
        forget_memory();
        Halves halves;
        halves.fill(a + digit_words * Rows);
        TILEFOLD_UNROLL
        for (Index row = 0; row < digit_words; ++row) halves.add(a, read, row, column);
        U32 factors[vectors];
        TILEFOLD_UNROLL
        for (Index v = 0; v < vectors; ++v) factors[v] = read(digit_words, column + v * lanes);
        TILEFOLD_UNROLL
        for (Index i = 0; i < Rows * vectors; ++i) {
          Word* const total = totals + column + Halves::offset(i);
          store(total, load<U32>(total) + add_pairs(halves.sums[i], factors[i % vectors]));
        }
      }
    }
  }

  TILEFOLD_INLINE static U32 wide_products(U32 a, const R& read, Word word, Index column) {
    const U16 halves = multiply_pairs(read(word, column), a) - excess(a);
    return add_pairs(halves, read(digit_words, column)) << 8;
  }
};

inline bool split_blocks(const void* values, Index blocks, Word* words, Word* high) {
  const bool is_wide = split_digits(values, blocks, words, high);
  for (Index block = blocks - 1; block >= 0; --block) {
    const U32 digits = load<U32>(words + block * digit_words);
    U16 start = -excess(digits);
    start += as<U16>(_mm256_shuffle_epi32(as<__m256i>(start), 0x4e));
    start += as<U16>(_mm256_shuffle_epi32(as<__m256i>(start), 0xb1));
    start += as<U16>(_mm256_permute4x64_epi64(as<__m256i>(start), 0x4e));
    store(words + block * RaisingReader::rows, digits);
    words[block * RaisingReader::rows + digit_words] = as<U32>(start)[0];
  }
  return is_wide;
}

inline constexpr EngineKernels block_mxfp4_engine = {
    .shape = {.rows = 6,
              .rate = 56,
              .a_words = RaisingReader::rows,
              .expanded_words = RaisingReader::rows,
              .direct_format = Format::mxfp4,
              .direct_rows = 12},
    .form = {.split = split_blocks,
             .block_words = RaisingReader::rows,
             .rows = 6,
             .wide_words = digit_words},
    .expand = expand_with<RaisingReader>,
    .packed = make_tiles<BlockTile<RaisingReader>, 6, true>(),
    .expanded = make_tiles<BlockTile<ExpandedReader<RaisingReader::rows>>, 6, true>()};

}  // namespace tilefold::detail::TILEFOLD_ISA
