// The scaled tile for 32 registers of 16 lanes, which hold a step's sums and the totals at once.
// It takes each step through all three passes before the next, since a store of 512 bits costs as
// much as several products, and it always reads the weights as they are packed.
#pragma once

#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// With `Folds`, the scales are NVFP4's integers and the totals are int32, as in folded.hpp.
template <typename D, typename Reader, bool Folds = false>
struct ResidentTile {
  static constexpr Coding coding = Reader::coding;
  using T = Terms<D, coding>;

  template <Index Rows>
  static void multiply(const ScaledJob& job) {
    constexpr Index vectors = 2 * Rows <= D::rows ? 2 : 1;
    const Reader read(job);
    SpanFetcher fetcher(job);
    TILEFOLD_NO_UNROLL
    for (Index column = 0; column < panel_width; column += vectors * lanes) {
      add_steps<Rows, vectors>(job, read, fetcher, column);
    }
  }

 private:
  template <Index Rows, Index Vectors>
  TILEFOLD_INLINE static void add_steps(const ScaledJob& job, const Reader& read,
                                        SpanFetcher& fetcher, Index column) {
    using Registers = Sums<D, Rows, Vectors>;
    const Index blocks = job.span.blocks.size();
    const Index step_blocks = coding.long_steps ? Index{1} << job.span.step_shift : 1;
    const Word* const terms = job.a.words + blocks * digit_words * Rows;
    const WideDigits* wide = job.a.wide;
    Registers totals;
    totals.load_from(reinterpret_cast<const Word*>(job.before) + column);
    Index step = 0;
    for (Index first_block = 0; first_block < blocks; first_block += step_blocks) {
      const Index end =
          coding.long_steps ? std::min(first_block + step_blocks, blocks) : first_block + 1;
      TILEFOLD_UNROLL
      for (Index first = 0; first < digit_words; first += coding.words, ++step) {
        const Word* const own_terms = terms + step * T::count * Rows;
        Registers sums;
        start(sums, read, own_terms, step, column);
        Index block = first_block;
        do {
          if (first == 0) fetcher.advance(SpanFetcher::parts * Vectors / panel_vectors);
          const auto codes = [&](Index row, Index at)
                                 TILEFOLD_LAMBDA { return read.codes(block, row, at); };
          TILEFOLD_UNROLL
          for (Index row = first; row < first + coding.words; ++row) {
            sums.add(job.a.words + block * digit_words * Rows, codes, row, column);
          }
        } while (++block < end);
        for (; wide->word < (end - 1) * digit_words + first + coding.words; ++wide) {
          if constexpr (Folds) {
            add_wide(totals, read, *wide, step, column);
          } else {
            add_wide(sums, read, *wide, step, column);
          }
        }
        if (Folds || coding.words == digit_words ||
            (step >= job.span.steps.begin && step < job.span.steps.end)) {
          scale(totals, sums, job, read, own_terms, step, column);
        }
      }
    }
    totals.store_to(reinterpret_cast<Word*>(job.totals) + column);
  }

  template <Index Rows, Index Vectors>
  TILEFOLD_INLINE static void start(Sums<D, Rows, Vectors>& sums, const Reader& read,
                                    const Word* terms, Index step, Index column) {
    constexpr Index term = Folds ? T::low_start : T::start;
    static constexpr Word zeros[Rows] = {};
    sums.fill(term >= 0 ? terms + term * Rows : zeros);
    if constexpr (coding.second == Coding::Second::zero_point) {
      TILEFOLD_UNROLL
      for (Index v = 0; v < Vectors; ++v) {
        const U32 points = as<U32>(read.factor(step, 1, column + v * lanes));
        TILEFOLD_UNROLL
        for (Index row = 0; row < Rows; ++row) sums.sums[row * Vectors + v] *= points;
      }
    }
  }

  template <Index Rows, Index Vectors>
  TILEFOLD_INLINE static void add_wide(Sums<D, Rows, Vectors>& sums, const Reader& read,
                                       const WideDigits& wide, Index step, Index column) {
    const U32 digits = splat(wide.digits);
    const Index word = wide.word;
    U32 products[Vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) {
      products[v] =
          D::wide_products(read.codes(word >> 3, word & 7, column + v * lanes), digits, 0);
      if constexpr (Folds) {
        products[v] -= D::wide_products(splat(coding.offset * each_byte), digits, 0);
        products[v] *= as<U32>(read.factor(step, 1, column + v * lanes));
      }
    }
    sums.add_to_row(wide.first_sum / panel_width - step * Rows, products);
  }

  template <Index Rows, Index Vectors>
  TILEFOLD_INLINE static void scale(Sums<D, Rows, Vectors>& totals,
                                    const Sums<D, Rows, Vectors>& sums, const ScaledJob& job,
                                    const Reader& read, const Word* terms, Index step,
                                    Index column) {
    constexpr bool has_minimum = coding.totals == Totals::with_minimum;
    const float* const row_scales = job.row_scales + step * job.row_scale_stride;
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) {
      const F32 factor = read.factor(step, Folds ? 1 : 0, column + v * lanes);
      const F32 minimum = has_minimum ? read.factor(step, 1, column + v * lanes) : F32{};
      TILEFOLD_UNROLL
      for (Index row = 0; row < Rows; ++row) {
        U32& bits = totals.sums[row * Vectors + v];
        const U32 sum = sums.sums[row * Vectors + v];
        if constexpr (Folds) {
          bits = D::add_weighted(bits, sum, as<U32>(factor));
        } else if constexpr (coding.totals == Totals::int8_groups) {
          bits = as<U32>(as<F32>(bits) + to_float(as<I32>(sum)) * factor * row_scales[row]);
        } else {
          bits = add_product(bits, to_float(as<I32>(sum)), factor);
          if (has_minimum)
            bits = add_product(bits, minimum, as<F32>(splat(terms[T::sum * Rows + row])));
        }
      }
    }
  }

  TILEFOLD_INLINE static U32 add_product(U32 total, F32 x, F32 y) {
    return as<U32>(fused_multiply_add(x, y, as<F32>(total)));
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
