// The arithmetic of a step, and the tile that applies it to expanded weights.
#pragma once

#include "cpu/tile/blocks/lanes.hpp"
#include "cpu/tile/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// What the scaled tiles need of a Dot whose sums have 32 bits. `Removed` is what it takes away
/// from each code.
template <Dot D, Index Words, Index Rate, int Removed = 0>
struct StepDot : D {
  static constexpr StepForm form = {.words = Words, .removed = Removed};
  /// The tallest tile, and its multiply-adds per cycle.
  static constexpr Index rows = scaled_tile_rows;
  static constexpr Index rate = Rate;

  /// Word `i` of the weights, as it meets word `i` of the staged activations.
  template <typename Codes>
  TILEFOLD_INLINE static U32 code_word(const Codes& codes, Index i) {
    return codes(i);
  }
  /// What a sum starts from, and its value at the end. `start` points to the row's start, and its
  /// next term is `height` words on.
  TILEFOLD_INLINE static U32 begin(const Word* start, Index /*height*/) { return splat(*start); }
  TILEFOLD_INLINE static U32 end(U32 sum, const Word* /*start*/) { return sum; }
};

/// Moves the streams on by their rate.
TILEFOLD_INLINE void advance(Streams& streams) {
  for (streams.owed += streams.rate; streams.owed > 0; streams.owed -= cache_line * Streams::unit) {
    std::uintptr_t address = streams.next;
    TILEFOLD_NO_UNROLL
    for (Index i = 0; i < streams.count; i += 4, address += 4 * streams.stride) {
      TILEFOLD_UNROLL
      for (Index j = 0; j < 4; ++j) prefetch_to_l2(address + j * streams.stride);
    }
    streams.next += cache_line;
  }
}

/// A step's sum, which started from `sum_bias` if it is biased, times the weights' scale.
template <Scaling S>
TILEFOLD_INLINE F32 scaled_sum(U32 sum, F32 scale) {
  if constexpr (S == Scaling::biased)
    return fused_multiply_add(as<F32>(sum), scale, scale * -sum_bias);
  return to_float(as<I32>(sum)) * scale;
}

template <Scaling S>
TILEFOLD_INLINE F32 add_step(F32 total, F32 product, F32 row_scale) {
  if constexpr (S == Scaling::unfused) return total + product * row_scale;
  return fused_multiply_add(product, row_scale, total);
}

/// Multiplies one step of `Rows` staged rows by `Vectors` vectors of columns. `codes(v, i)` and
/// `scale(v)` give the weights, and `add(row, v, product, row_scale)` gets each result.
template <typename D, Scaling S, Index Rows, Index Vectors, typename Codes, typename Scale,
          typename Add>
TILEFOLD_INLINE void multiply_step(const Word* a, const Codes& codes, const Scale& scale,
                                   const Add& add) {
  constexpr Index words = D::form.words;
  const Word* const scales = a + Rows * words;
  const Word* const starts = scales + Rows;
  typename D::Sum sums[Rows][Vectors];
  TILEFOLD_UNROLL
  for (Index i = 0; i < Rows * Vectors; ++i) {
    sums[i / Vectors][i % Vectors] = D::begin(starts + i / Vectors, Rows);
  }
  repeat<words>([&](auto word) TILEFOLD_LAMBDA {
    constexpr Index i = word();
    decltype(D::weights(U32{})) w[Vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) {
      w[v] = D::weights(D::code_word([&](Index j) TILEFOLD_LAMBDA { return codes(v, j); }, i));
    }
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      const Word* const own = a + row * words;
      TILEFOLD_UNROLL
      for (Index v = 0; v < Vectors; ++v) {
        auto& sum = sums[row][v];
        if constexpr (LaneDot<D>) {
          sum = D::template add_lane<i % 4>(sum, w[v], load<U32>(own + i / 4 * 4));
        } else if constexpr (TwoStageDot<D>) {
          const auto products = D::multiply(w[v], splat(own[i]));
          sum = i == 0 && D::form.center == 0 ? products : D::accumulate(sum, products);
        } else if constexpr (Vectors == 1 && lanes == 16) {
          sum = D::add_broadcast(sum, w[v], own[i]);
        } else {
          sum = D::add(sum, w[v], D::activations(splat(own[i])));
        }
      }
    }
  });
  TILEFOLD_UNROLL
  for (Index i = 0; i < Rows * Vectors; ++i) {
    const Index row = i / Vectors;
    const Index v = i % Vectors;
    add(row, v, scaled_sum<S>(D::end(sums[row][v], starts + row), scale(v)),
        as<F32>(splat(scales[row])));
  }
}

/// A few rows by two vectors of columns at a time. With 32 registers of 16 lanes the totals stay in
/// registers too.
template <typename D, Index Step, Scaling S, Index Rows>
void multiply_expanded(const ScaledJob& job) {
  constexpr bool is_resident = lanes == 16;
  Streams streams = *job.streams;
  TILEFOLD_NO_UNROLL
  for (Index column = 0; column < panel_width; column += 2 * lanes) {
    float* const memory = job.totals + column;
    const auto place = [&](Index i)
                           TILEFOLD_LAMBDA { return memory + i / 2 * panel_width + i % 2 * lanes; };
    F32 totals[2 * Rows];
    TILEFOLD_UNROLL
    for (Index i = 0; i < (is_resident ? 2 * Rows : 0); ++i) totals[i] = load<F32>(place(i));
    const Word* a = job.a;
    const Word* codes = job.w->codes + column;
    const float* scales = job.w->scales + column;
    TILEFOLD_NO_UNROLL
    for (const float* const end = scales + job.steps * panel_width; scales != end;) {
      advance(streams);
      const F32 both[2] = {load<F32>(scales), load<F32>(scales + lanes)};
      multiply_step<D, S, Rows, 2>(
          a,
          [&](Index v, Index i)
              TILEFOLD_LAMBDA { return load<U32>(codes + i * panel_width + v * lanes); },
          [&](Index v) TILEFOLD_LAMBDA { return both[v]; },
          [&](Index row, Index v, F32 product, F32 scale) TILEFOLD_LAMBDA {
            const Index i = 2 * row + v;
            if constexpr (is_resident) {
              totals[i] = add_step<S>(totals[i], product, scale);
            } else {
              store(place(i), add_step<S>(load<F32>(place(i)), product, scale));
            }
          });
      a += Rows * D::form.row_words();
      codes += Step / Index{sizeof(Word)} * panel_width;
      scales += panel_width;
    }
    TILEFOLD_UNROLL
    for (Index i = 0; i < (is_resident ? 2 * Rows : 0); ++i) store(place(i), totals[i]);
  }
  *job.streams = streams;
}

template <Index Rows>
TILEFOLD_INLINE void add_minimums_of(const MinimumsJob& job, Index first) {
  const float* const sums = job.sums + first * job.sums_stride;
  TILEFOLD_NO_UNROLL
  for (Index column = 0; column < panel_width; column += 2 * lanes) {
    float* const memory = job.lows + first * panel_width + column;
    F32 lows[2 * Rows];
    TILEFOLD_UNROLL
    for (Index i = 0; i < 2 * Rows; ++i) {
      lows[i] = load<F32>(memory + i / 2 * panel_width + i % 2 * lanes);
    }
    TILEFOLD_NO_UNROLL
    for (Index step = 0; step < job.steps; ++step) {
      const Index at = step * panel_width + column;
      F32 minimums[2] = {load<F32>(job.w->seconds + at), load<F32>(job.w->seconds + at + lanes)};
      if (job.zero_points) {
        minimums[0] *= load<F32>(job.w->scales + at);
        minimums[1] *= load<F32>(job.w->scales + at + lanes);
      }
      TILEFOLD_UNROLL
      for (Index i = 0; i < 2 * Rows; ++i) {
        lows[i] = fused_multiply_add(minimums[i % 2], splat(sums[i / 2 * job.sums_stride + step]),
                                     lows[i]);
      }
    }
    TILEFOLD_UNROLL
    for (Index i = 0; i < 2 * Rows; ++i) {
      store(memory + i / 2 * panel_width + i % 2 * lanes, lows[i]);
    }
  }
}

inline void add_minimums(const MinimumsJob& job) {
  Index row = 0;
  for (; row + 6 <= job.rows; row += 6) add_minimums_of<6>(job, row);
  for (; row + 2 <= job.rows; row += 2) add_minimums_of<2>(job, row);
  if (row < job.rows) add_minimums_of<1>(job, row);
}

}  // namespace tilefold::detail::TILEFOLD_ISA
