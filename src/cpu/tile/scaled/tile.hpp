// The three passes of a scaled tile (see cpu/scaled_tiles.hpp), and the staging that feeds them.
#pragma once

#include "cpu/tile/scaled/readers.hpp"
#include "cpu/tile/tile.hpp"
#include "cpu/vector/stage.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// What the scaled tiles need of a Dot, for one whose sums have 32 bits. `Removed` is what it
/// takes away from each code.
template <Dot D, Index Rows, Index Rate, int Removed = 0>
struct StepDot : D {
  /// The tallest tile, and its multiply-adds per cycle.
  static constexpr Index rows = Rows;
  static constexpr Index rate = Rate;
  static constexpr int removed = Removed;
  /// Whether the sums have 16 bits until `widen`, and whether they start from `centering`.
  static constexpr bool has_short_sums = false;
  static constexpr bool is_centered = false;
  /// Whether resident.hpp takes the place of the three passes.
  static constexpr bool is_resident = lanes == 16;

  static constexpr auto split = stage_digits;
  static constexpr Index wide_words = digit_words;
  static constexpr Index wide_limit = 0;
  /// The powers of two of the second and third digits.
  static constexpr std::array<int, 2> places = {8, 0};

  TILEFOLD_INLINE static U32 wide_products(U32 w, U32 digits, Index /*place*/) {
    return D::add(U32{}, D::weights(w), D::activations(digits)) << 8;
  }

  /// `total + sums * scales`, where the last two fit 16 bits.
  TILEFOLD_INLINE static U32 add_weighted(U32 total, U32 sums, U32 scales) {
    if constexpr (requires { D::add_pairs(total, sums, scales); }) {
      return D::add_pairs(total, sums, scales);
    } else {
      return total + sums * scales;
    }
  }
};

/// Where a step's terms are, in word rows. One that the tiles do not need is -1.
template <typename D, Coding C>
struct Terms {
  /// What the dense and the sparse pass leave out of the sum.
  static constexpr Index start = C.offset != D::removed ? 0 : -1;
  static constexpr Index centering = D::is_centered ? start + 1 : -1;
  /// The sum of the activations, as float32.
  static constexpr Index sum =
      C.totals == Totals::with_minimum ? std::max(start, centering) + 1 : -1;
  /// As `start`, for the low digits alone and in a Dot's own sums.
  static constexpr Index low_start =
      C.second == Coding::Second::integer_scale ? std::max(start, centering) + 1 : -1;
  static constexpr Index count = std::max({start, centering, sum, low_start}) + 1;
};

/// The power of two of the words in a step.
template <Coding C>
TILEFOLD_INLINE int word_shift(const Span& span) {
  return std::countr_zero(Word{C.words}) + (C.long_steps ? span.step_shift : 0);
}

/// `Bytes` is the instruction set's Dot for codes of 8 bits, which here adds up digits.
template <typename D, typename Bytes, Coding C>
WideDigits* stage_span(const Word* low, const Word* high, Index stride, Index rows,
                       const Span& span, Word* words, WideDigits* list) {
  using T = Terms<D, C>;
  WideDigits* const listed = list;
  const Index count = span.blocks.size() * digit_words;
  const int shift = word_shift<C>(span);
  interleave(low, stride, rows, count, words);

  I32 sums[max_span_steps];
  TILEFOLD_UNROLL
  for (Index step = 0; step < span_words / C.words; ++step) sums[step] = I32{};
  const Index high_count = span.blocks.size() * D::wide_words;
  for (Index row = 0; row < rows; ++row, high += stride) {
    for (Index first = 0; first < high_count; first += 64) {
      for (std::uint64_t bits = nonzero_words(high + first, high_count - first); bits != 0;
           bits &= bits - 1) {
        const Word i = first + std::countr_zero(bits);
        const Word word = i / D::wide_words * digit_words + i % digit_words;
        const Word place = i % D::wide_words / digit_words;
        *list++ = {high[i], std::uint16_t(((word >> shift) * rows + row) * panel_width),
                   std::uint8_t(word), std::uint8_t(place)};
        const auto digits = as<std::array<std::int8_t, 4>>(high[i]);
        sums[word >> shift][row] +=
            (digits[0] + digits[1] + digits[2] + digits[3]) * (1 << D::places[place]);
      }
    }
  }

  if constexpr (D::is_resident) sort_along_k(listed, list);

  const auto ones = Bytes::weights(splat((1 + Bytes::removed) * each_byte));
  Word* terms = words + count * rows;
  for (Index first = 0; first < count; first += Index{1} << shift, terms += T::count * rows) {
    U32 lows{};
    for (Index word = first; word < std::min(first + (Index{1} << shift), count); ++word) {
      lows = Bytes::add(lows, ones, Bytes::activations(load<U32>(words + word * rows)));
    }
    // A store runs on into the next terms, so these come in order. Those after the digits were
    // only read into lanes that belong to no row.
    const U32 all = lows + as<U32>(sums[first >> shift]);
    if constexpr (T::start >= 0) store(terms, all * Word(D::removed - C.offset));
    if constexpr (D::is_centered) {
      static_assert(!C.long_steps);
      store(terms + T::centering * rows, D::centering(words + first * rows, rows));
    }
    if constexpr (T::sum >= 0) store(terms + T::sum * rows, to_float(as<I32>(all)));
    if constexpr (T::low_start >= 0) {
      static_assert(D::removed == 0);
      store(terms + T::low_start * rows,
            lows * Word(-C.offset) & (D::has_short_sums ? 0xffff : ~0U));
    }
  }
  *list++ = {0, 0, span_words, 0};
  return list;
}

/// Spreads a job's fetching over the dense and the last pass, as their times are spread.
class SpanFetcher {
 public:
  static constexpr Index parts = 32;
  static constexpr Index dense_parts = 24;

  TILEFOLD_INLINE explicit SpanFetcher(const ScaledJob& job)
      : strands_(job.strand_fetch, job.strand_bytes), side_(job.side_fetch, 0) {}

  /// By so many parts of a block.
  TILEFOLD_INLINE void advance(Index count) {
    strands_.advance(count);
    side_.advance(count);
  }

 private:
  Fetcher<strands, parts> strands_;
  Fetcher<1, parts> side_;
};

/// The dense pass.
template <typename D, Index Rows, typename Reader>
TILEFOLD_INLINE void sum_steps(const ScaledJob& job, const Reader& read, SpanFetcher& fetcher) {
  constexpr Coding coding = Reader::coding;
  constexpr Index vectors = tile_vectors(Rows);
  using T = Terms<D, coding>;
  // Then a stored word is loaded again for each word of codes that it holds.
  constexpr bool is_crowded = (Rows + 2) * vectors + 3 > vector_registers;
  using Partial = Sums<D, Rows, vectors>;
  const Index blocks = job.span.blocks.size();
  const int step_shift = coding.long_steps ? job.span.step_shift : 0;
  const Index last_in_step = (Index{1} << step_shift) - 1;
  const Word* a = job.a.words;
  const Word* terms = a + blocks * digit_words * Rows;
  Word* sums = job.sums;
  for (Index block = 0; block < blocks; ++block, a += digit_words * Rows) {
    fetcher.advance(SpanFetcher::dense_parts);
    const bool continues = (block & last_in_step) != 0;
    TILEFOLD_UNROLL
    for (Index first = 0; first < digit_words; first += coding.words) {
      TILEFOLD_NO_UNROLL
      for (Index column = 0; column < panel_width; column += vectors * lanes) {
        const auto codes = [&](Index row, Index at)
                               TILEFOLD_LAMBDA { return read.codes(block, row, at); };
        Partial partial;
        // Calls `take` with each sum's number, and with what its step starts from.
        const auto for_each_start = [&](const auto& take) TILEFOLD_LAMBDA {
          constexpr bool has_zeros = coding.second == Coding::Second::zero_point;
          U32 zeros[vectors];
          TILEFOLD_UNROLL
          for (Index v = 0; v < (has_zeros ? vectors : 0); ++v) {
            zeros[v] = as<U32>(read.factor(block >> step_shift, 1, column + v * lanes));
          }
          TILEFOLD_UNROLL
          for (Index i = 0; i < Rows * vectors; ++i) {
            const U32 start = T::start >= 0 ? splat(terms[i / vectors]) : U32{};
            take(i, has_zeros ? start * zeros[i % vectors] : start);
          }
        };
        forget_memory();
        if constexpr (D::is_centered) {
          partial.fill(terms + T::centering * Rows);
        } else if constexpr (D::has_short_sums) {
          partial.template add<true>(a, codes, first, column);
        } else if (continues) {
          partial.load_from(sums + column);
        } else {
          for_each_start([&](Index i, U32 start) TILEFOLD_LAMBDA { partial.sums[i] = start; });
        }
        TILEFOLD_UNROLL
        for (Index row = D::has_short_sums && !D::is_centered ? 1 : 0; row < coding.words; ++row) {
          if (Reader::unpacks && (is_crowded || row % 2 == 0)) forget_memory();
          partial.add(a, codes, first + row, column);
        }
        if constexpr (D::has_short_sums) {
          const auto finish = [&](Index i, U32 start) TILEFOLD_LAMBDA {
            store(sums + column + Partial::offset(i), D::widen(partial.sums[i]) + start);
          };
          if (continues) {
            TILEFOLD_UNROLL
            for (Index i = 0; i < Rows * vectors; ++i)
              finish(i, load<U32>(sums + column + Partial::offset(i)));
          } else {
            for_each_start(finish);
          }
        } else {
          partial.store_to(sums + column);
        }
      }
      if ((block & last_in_step) == last_in_step) {
        terms += T::count * Rows;
        sums += Rows * panel_width;
      }
    }
  }
}

/// The sparse pass.
template <typename D, typename Reader>
TILEFOLD_INLINE void add_wide_digits(const ScaledJob& job, const Reader& read) {
  Word* const sums = job.sums;
  for (const WideDigits* wide = job.a.wide; wide->word < span_words; ++wide) {
    const U32 digits = splat(wide->digits);
    const Index word = wide->word;
    const Index place = wide->place;
    Word* const row = sums + wide->first_sum;
    U32 products[panel_vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_vectors; ++v) {
      products[v] = D::wide_products(read.codes(word >> 3, word & 7, v * lanes), digits, place);
    }
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_vectors; ++v) {
      store(row + v * lanes, load<U32>(row + v * lanes) + products[v]);
    }
  }
}

/// The last pass.
template <typename D, Index Rows, typename Reader>
TILEFOLD_INLINE void scale_steps(const ScaledJob& job, const Reader& read, SpanFetcher& fetcher) {
  constexpr Coding coding = Reader::coding;
  constexpr Index vectors = tile_vectors(Rows);
  constexpr auto offset = Sums<D, Rows, vectors>::offset;
  using T = Terms<D, coding>;
  const Range steps = job.span.steps;
  if (steps.empty()) __builtin_unreachable();
  constexpr Index turns_per_block = panel_vectors / vectors * digit_words / coding.words;
  const Word* const terms = job.a.words + job.span.blocks.size() * digit_words * Rows;
  TILEFOLD_NO_UNROLL
  for (Index column = 0; column < panel_width; column += vectors * lanes) {
    const float* const before = job.before + column;
    float* const memory = job.totals + column;
    F32 totals[Rows * vectors];
    TILEFOLD_UNROLL
    for (Index i = 0; i < Rows * vectors; ++i) totals[i] = load<F32>(before + offset(i));
    TILEFOLD_NO_UNROLL
    for (Index step = steps.begin; step < steps.end; ++step) {
      fetcher.advance((SpanFetcher::parts - SpanFetcher::dense_parts) / turns_per_block);
      const Word* const sums = job.sums + step * Rows * panel_width + column;
      F32 factors[vectors];
      TILEFOLD_UNROLL
      for (Index v = 0; v < vectors; ++v) factors[v] = read.factor(step, 0, column + v * lanes);
      TILEFOLD_UNROLL
      for (Index i = 0; i < Rows * vectors; ++i) {
        const F32 sum = to_float(load<I32>(sums + offset(i)));
        if constexpr (coding.totals == Totals::int8_groups) {
          totals[i] += sum * factors[i % vectors] *
                       job.row_scales[step * job.row_scale_stride + i / vectors];
        } else {
          totals[i] = fused_multiply_add(sum, factors[i % vectors], totals[i]);
        }
      }
      if constexpr (coding.totals == Totals::with_minimum) {
        TILEFOLD_UNROLL
        for (Index v = 0; v < vectors; ++v) factors[v] = read.factor(step, 1, column + v * lanes);
        TILEFOLD_UNROLL
        for (Index i = 0; i < Rows * vectors; ++i) {
          const F32 sum = as<F32>(splat(terms[(step * T::count + T::sum) * Rows + i / vectors]));
          totals[i] = fused_multiply_add(sum, factors[i % vectors], totals[i]);
        }
      }
    }
    TILEFOLD_UNROLL
    for (Index i = 0; i < Rows * vectors; ++i) store(memory + offset(i), totals[i]);
  }
}

/// The last pass in float64. One of the scales is a power of two, so the products are exact.
template <Index Rows, typename Reader>
TILEFOLD_INLINE void scale_steps_exactly(const ScaledJob& job, const Reader& read,
                                         SpanFetcher& fetcher) {
  constexpr Index half = lanes / 2;
  const auto offset = [](Index i) { return i / 2 * panel_width + i % 2 * half; };
  const Range steps = job.span.steps;
  TILEFOLD_NO_UNROLL
  for (Index column = 0; column < panel_width; column += lanes) {
    F64 totals[2 * Rows];
    TILEFOLD_UNROLL
    for (Index i = 0; i < 2 * Rows; ++i)
      totals[i] = load<F64>(job.before + 2 * (column + offset(i)));
    TILEFOLD_NO_UNROLL
    for (Index step = steps.begin; step < steps.end; ++step) {
      fetcher.advance((SpanFetcher::parts - SpanFetcher::dense_parts) / panel_vectors);
      const auto* sums =
          reinterpret_cast<const std::int32_t*>(job.sums) + step * Rows * panel_width;
      float units[lanes];
      store(units, read.factor(step, 0, column));
      const F64 factors[2] = {load_doubles(units), load_doubles(units + half)};
      TILEFOLD_UNROLL
      for (Index i = 0; i < 2 * Rows; ++i) {
        const F64 row_scale = job.exact_row_scales[step * job.row_scale_stride + i / 2] - F64{};
        totals[i] = multiply_add(load_doubles(sums + column + offset(i)) * factors[i % 2],
                                 row_scale, totals[i]);
      }
    }
    TILEFOLD_UNROLL
    for (Index i = 0; i < 2 * Rows; ++i) store(job.totals + 2 * (column + offset(i)), totals[i]);
  }
}

template <typename D, typename Reader>
struct StepwiseTile {
  template <Index Rows>
  static void multiply(const ScaledJob& job) {
    const Reader read(job);
    SpanFetcher fetcher(job);
    sum_steps<D, Rows>(job, read, fetcher);
    add_wide_digits<D>(job, read);
    if constexpr (Reader::coding.totals == Totals::float64) {
      scale_steps_exactly<Rows>(job, read, fetcher);
    } else {
      scale_steps<D, Rows>(job, read, fetcher);
    }
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
