// The tile of NVFP4 whose scales are integers. One int32 total runs through all of K, so a step's
// sums go straight from registers to it, and the sparse pass applies the scales itself.
#pragma once

#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <typename D, typename Reader>
struct FoldedTile {
  static constexpr Coding coding = Reader::coding;
  using T = Terms<D, coding>;

  template <Index Rows>
  static void multiply(const ScaledJob& job) {
    const Reader read(job);
    auto* const totals = reinterpret_cast<Word*>(job.totals);
    if (job.before != job.totals) {
      TILEFOLD_UNROLL
      for (Index i = 0; i < Rows * panel_width; i += lanes) store(totals + i, U32{});
    }
    add_steps<Rows>(job, read, totals);
    add_wide(job, read, Rows, totals);
  }

 private:
  template <Index Rows>
  TILEFOLD_INLINE static void add_steps(const ScaledJob& job, const Reader& read, Word* totals) {
    constexpr Index vectors = tile_vectors(Rows);
    constexpr bool is_crowded = (Rows + 2) * vectors + 3 > vector_registers;
    using Partial = Sums<D, Rows, vectors>;
    SpanFetcher fetcher(job);
    const Index blocks = job.span.blocks.size();
    const Word* a = job.a.words;
    const Word* terms = a + blocks * digit_words * Rows;
    for (Index block = 0; block < blocks; ++block, a += digit_words * Rows) {
      fetcher.advance(SpanFetcher::parts);
      const auto codes = [&](Index row, Index at)
                             TILEFOLD_LAMBDA { return read.codes(block, row, at); };
      TILEFOLD_UNROLL
      for (Index step = 0; step < 2; ++step, terms += T::count * Rows) {
        TILEFOLD_NO_UNROLL
        for (Index column = 0; column < panel_width; column += vectors * lanes) {
          forget_memory();
          Partial partial;
          partial.fill(terms + T::low_start * Rows);
          TILEFOLD_UNROLL
          for (Index row = 0; row < coding.words; ++row) {
            if (Reader::unpacks && (is_crowded || row % 2 == 0)) forget_memory();
            partial.add(a, codes, step * coding.words + row, column);
          }
          U32 scales[vectors];
          TILEFOLD_UNROLL
          for (Index v = 0; v < vectors; ++v) {
            scales[v] = as<U32>(read.factor(2 * block + step, 1, column + v * lanes));
          }
          TILEFOLD_UNROLL
          for (Index i = 0; i < Rows * vectors; ++i) {
            Word* const total = totals + column + Partial::offset(i);
            store(total, D::add_weighted(load<U32>(total), partial.sums[i], scales[i % vectors]));
          }
        }
      }
    }
  }

  TILEFOLD_INLINE static void add_wide(const ScaledJob& job, const Reader& read, Word rows,
                                       Word* totals) {
    for (const WideDigits* wide = job.a.wide; wide->word < span_words; ++wide) {
      const U32 digits = splat(wide->digits);
      const Word word = wide->word;
      const Word step = word / coding.words;
      const Index place = wide->place;
      Word* const row = totals + (wide->first_sum - step * rows * panel_width);
      const U32 excess = D::wide_products(splat(coding.offset * each_byte), digits, place);
      TILEFOLD_UNROLL
      for (Index column = 0; column < panel_width; column += lanes) {
        const U32 sums =
            D::wide_products(read.codes(word >> 3, word & 7, column), digits, place) - excess;
        const U32 scales = as<U32>(read.factor(step, 1, column)) & 0xffff;
        store(row + column, load<U32>(row + column) + sums * scales);
      }
    }
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
