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
  /// The vectors of columns that it takes at a time. With more than two, the weights stay in
  /// memory.
  static constexpr Index vectors = 2;
  /// The most rows for which multiplying directly beats expanding.
  static constexpr Index direct_rows = max_direct_rows;
  /// Codes without an offset may be up to this, whatever the format's largest is.
  static constexpr int room = 0;

  /// What a sum starts from, and its value at the end. `start` points to the row's term after its
  /// scale, and the next term is `height` words on.
  TILEFOLD_INLINE static U32 begin(const Word* start, Index /*height*/) { return splat(*start); }
  TILEFOLD_INLINE static U32 end(U32 sum, const Word* /*start*/) { return sum; }
};

/// For an instruction that multiplies any unsigned bytes by any signed ones.
template <Dot D, Index Words, Index Rate>
struct VnniStepDot : StepDot<D, Words, Rate> {
  static constexpr int room = 255;
};

/// Moves the streams on by their rate, four at a time. A longer burst would take all the buffers
/// for misses, and stall the loads behind it.
TILEFOLD_INLINE void advance(Streams& streams) {
  streams.owed += streams.rate * streams.count;
  for (; streams.owed > 0; streams.owed -= 4 * cache_line * Streams::unit) {
    const std::uintptr_t first = opaque(streams.next + streams.turn * streams.stride);
    TILEFOLD_UNROLL
    for (Index i = 0; i < 4; ++i) prefetch_to_l2(first + i * streams.stride);
    streams.turn = (streams.turn + 4) & (streams.count - 1);
    streams.next += streams.turn == 0 ? cache_line : 0;
  }
}

/// What a step multiplies one vector of sums by, and what it adds for each activation. A sum can be
/// biased only if it `HasStart`.
template <Coding C, bool HasStart = true>
class StepFactors {
 public:
  StepFactors() = default;
  TILEFOLD_INLINE StepFactors(F32 scale, F32 second)
      // Without the bias, an infinite scale must become NaN in another way.
      : scale_(C.scaling == Scaling::biased && !HasStart ? fused_multiply_add(scale, F32{}, scale)
                                                         : scale),
        unbias_(scale * -sum_bias),
        minimum_(C.second == Coding::Second::zero_point ? second * scale : second) {}
  /// From the scales of an ExpandedChunk.
  TILEFOLD_INLINE explicit StepFactors(const float* scales)
      : StepFactors(load<F32>(scales),
                    has_minimum ? load<F32>(scales + max_chunk_steps * panel_width) : F32{}) {}

  /// The last two are staged terms of the sum's row.
  TILEFOLD_INLINE F32 add(F32 total, U32 sum, F32 row_scale, F32 row_sum) const {
    const F32 product = C.scaling == Scaling::biased && HasStart
                            ? fused_multiply_add(as<F32>(sum), scale_, unbias_)
                            : to_float(as<I32>(sum)) * scale_;
    if constexpr (C.scaling == Scaling::unfused) return total + product * row_scale;
    total = fused_multiply_add(product, row_scale, total);
    return has_minimum ? fused_multiply_add(minimum_, row_sum, total) : total;
  }

 private:
  static constexpr bool has_minimum = C.second != Coding::Second::none;

  F32 scale_;
  F32 unbias_;
  F32 minimum_;
};

/// What follows the codes of a staged step.
template <typename D, Coding C, Index Rows>
struct StepTerms {
  static constexpr Index step_words = Rows * D::form.with(C.second).row_words();
  static constexpr Index count = step_words - Rows * D::form.words;

  const Word* first;

  TILEFOLD_INLINE static StepTerms of(const Word* step) { return {step + step_words - count}; }
  TILEFOLD_INLINE F32 scale(Index row) const { return as<F32>(splat(first[row])); }
  TILEFOLD_INLINE const Word* start(Index row) const { return first + Rows + row; }
  TILEFOLD_INLINE F32 sum(Index row) const { return as<F32>(splat(first[count - Rows + row])); }
};

/// Sums one step of `Rows` staged rows by `Vectors` vectors of columns, whose codes `codes(v, i)`
/// gives.
template <typename D, Coding C, Index Rows, Index Vectors, typename Codes>
TILEFOLD_INLINE void sum_step(const Word* a, const Codes& codes,
                              typename D::Sum (&sums)[Rows][Vectors]) {
  constexpr Index words = D::form.words;
  const Word* const starts = StepTerms<D, C, Rows>::of(a).start(0);
  repeat<C.words()>([&](auto word) TILEFOLD_LAMBDA {
    constexpr Index i = word();
    decltype(D::weights(U32{})) w[Vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) w[v] = D::weights(codes(v, i));
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      if (Vectors > 2 && row > 0) {
        forget_memory();
        TILEFOLD_UNROLL
        for (Index v = 0; v < Vectors; ++v) w[v] = D::weights(codes(v, i));
      }
      const Word* const own = a + row * words;
      auto& sum = sums[row];
      TILEFOLD_UNROLL
      for (Index v = 0; v < (i == 0 ? Vectors : 0); ++v) sum[v] = D::begin(starts + row, Rows);
      if constexpr (TwoStageDot<D>) {
        typename D::Sum products[Vectors];
        TILEFOLD_UNROLL
        for (Index v = 0; v < Vectors; ++v) products[v] = D::multiply(w[v], splat(own[i]));
        TILEFOLD_UNROLL
        for (Index v = 0; v < Vectors; ++v) {
          sum[v] = i == 0 && D::form.center == 0 ? products[v] : D::accumulate(sum[v], products[v]);
        }
      } else {
        TILEFOLD_UNROLL
        for (Index v = 0; v < Vectors; ++v) {
          if constexpr (LaneDot<D>) {
            sum[v] = D::template add_lane<i % 4>(sum[v], w[v], load<U32>(own + i / 4 * 4));
          } else if constexpr (D::form.moves_signs) {
            sum[v] = D::add(sum[v], w[v], splat(own[i]), splat(own[C.words() + i]));
          } else if constexpr (Vectors == 1 && lanes == 16) {
            sum[v] = D::add_broadcast(sum[v], w[v], own[i]);
          } else {
            sum[v] = D::add(sum[v], w[v], D::activations(splat(own[i])));
          }
        }
      }
    }
  });
}

/// A few rows by a few vectors of columns at a time. With 32 registers of 16 lanes the totals stay
/// in registers too.
template <typename D, Coding C, Index Rows>
void multiply_expanded(const ChunkJob& job) {
  constexpr bool is_resident = lanes == 16;
  constexpr Index vectors = D::vectors;
  static_assert(vectors == 2 || !is_resident);
  Streams streams = *job.streams;
  streams.rate *= vectors / 2;
  TILEFOLD_NO_UNROLL
  for (Index column = 0; column < panel_width; column += vectors * lanes) {
    F32* const memory = reinterpret_cast<F32*>(job.totals + column);
    F32 totals[2 * Rows];
    TILEFOLD_UNROLL
    for (Index i = 0; i < (is_resident ? 2 * Rows : 0); ++i) {
      totals[i] = memory[i / 2 * panel_vectors + i % 2];
    }
    const Word* a = job.a;
    const Word* codes = job.w->codes + column;
    const float* scales = job.w->scales() + column;
    TILEFOLD_NO_UNROLL
    for (const float* const end = scales + job.steps * panel_width; scales != end;) {
      advance(streams);
      if constexpr (!is_resident) forget_memory();
      typename D::Sum sums[Rows][vectors];
      sum_step<D, C>(
          a,
          [&](Index v, Index i)
              TILEFOLD_LAMBDA { return load<U32>(codes + i * panel_width + v * lanes); },
          sums);
      const auto terms = StepTerms<D, C, Rows>::of(a);
      using Factors = StepFactors<C, D::form.has_starts>;
      Factors factors[vectors];
      TILEFOLD_UNROLL
      for (Index v = 0; v < vectors; ++v) factors[v] = Factors(scales + v * lanes);
      TILEFOLD_UNROLL
      for (Index row = 0; row < Rows; ++row) {
        const F32 row_scale = terms.scale(row);
        const F32 row_sum = terms.sum(row);
        TILEFOLD_UNROLL
        for (Index v = 0; v < vectors; ++v) {
          F32& total = is_resident ? totals[2 * row + v] : memory[row * panel_vectors + v];
          total = factors[v].add(total, D::end(sums[row][v], terms.start(row)), row_scale, row_sum);
        }
      }
      a += terms.step_words;
      codes += C.words() * panel_width;
      scales += panel_width;
    }
    TILEFOLD_UNROLL
    for (Index i = 0; i < (is_resident ? 2 * Rows : 0); ++i) {
      memory[i / 2 * panel_vectors + i % 2] = totals[i];
    }
  }
  *job.streams = streams;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
