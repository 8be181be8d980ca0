// The scaled kernel's steps on AMX. One instruction sums a step of 16 rows by 16 columns, and the
// vector unit applies the scales. The two units work on different steps at once: while step i is
// scaled, step i + 1 is stored and step i + 3 is multiplied.
#pragma once

#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <typename Unit>
class AmxScaledTile {
 public:
  /// Four registers of sums, two of activations and two of weights.
  static constexpr AmxConfig config = {.palette = 1,
                                       .row_bytes = {64, 64, 64, 64, 32, 32, 64, 64},
                                       .rows = {16, 16, 16, 16, 16, 16, 8, 8}};

  static AmxTable::ScaledTile choose(const Coding& coding, Index rows) {
    using enum Coding::Second;
    using enum Scaling;
    const auto& tiles = coding.second == minimum      ? by_height<minimum, biased>
                        : coding.second == zero_point ? by_height<zero_point, converted>
                        : coding.scaling == biased    ? by_height<none, biased>
                        : coding.scaling == converted ? by_height<none, converted>
                                                      : by_height<none, unfused>;
    return tiles[rows / amx_row_quantum - 1];
  }

  /// Takes `tiles` tiles of `Rows` rows, whose words lie `tile_words` apart.
  template <Coding C, Index Rows>
  static void multiply(const ChunkJob& job, Index tiles, Index tile_words) {
    constexpr Scaling S = C.scaling;
    constexpr Index step_words = amx_rows * StepForm{digit_words}.with(C.second).row_words();
    using Operands = Steps<step_words>;
    alignas(cache_line) Word sums[amx_scaled_steps][amx_rows * half_panel];
    Streams streams = *job.streams;
    const auto start_of = [&](Index half) TILEFOLD_LAMBDA {
      return Operands{job.a + half / 2 * tile_words, job.w->codes + half % 2 * half_panel};
    };
    Operands next = start_of(0);
    repeat<3>([&](auto i) TILEFOLD_LAMBDA { begin_step<S, decltype(i){}()>(next); });
    Unit::template store<0>(sums[0], sum_bytes);

    for (Index half = 0; half < 2 * tiles; ++half) {
      float* const memory = job.totals + half / 2 * amx_rows * panel_width + half % 2 * half_panel;
      F32 totals[Rows * vectors];
      TILEFOLD_UNROLL
      for (Index i = 0; i < Rows * vectors; ++i) totals[i] = load<F32>(memory + place(i));
      const float* scales = job.w->scales() + half % 2 * half_panel;
      TILEFOLD_NO_UNROLL
      for (Index step = amx_scaled_steps; step <= job.steps; step += amx_scaled_steps) {
        advance(streams);
        const Operands now = next;
        next = step < job.steps ? now.after(amx_scaled_steps)
                                : start_of(std::min(half + 1, 2 * tiles - 1));
        repeat<amx_scaled_steps>([&](auto turn) TILEFOLD_LAMBDA {
          constexpr int i = turn();
          begin_step<S, (i + 3) % 4>(i == 0 ? now : next);
          Unit::template store<(i + 1) % 4>(sums[(i + 1) % 4], sum_bytes);
          const Word* const row_scales = now.after(i).a + amx_rows * digit_words;
          const Word* const row_sums = now.after(i + 1).a - amx_rows;
          StepFactors<C> factors[vectors];
          TILEFOLD_UNROLL
          for (Index v = 0; v < vectors; ++v) factors[v] = StepFactors<C>(scales + v * lanes);
          TILEFOLD_UNROLL
          for (Index j = 0; j < Rows * vectors; ++j) {
            totals[j] = factors[j % vectors].add(totals[j], load<U32>(sums[i] + j * lanes),
                                                 as<F32>(splat(row_scales[j / vectors])),
                                                 as<F32>(splat(row_sums[j / vectors])));
          }
          scales += panel_width;
        });
      }
      TILEFOLD_UNROLL
      for (Index i = 0; i < Rows * vectors; ++i) store(memory + place(i), totals[i]);
    }
    *job.streams = streams;
  }

  /// The instruction takes signed codes, since its sums cannot start from a value for each row.
  static void remove_offset(ExpandedChunk& chunk, Index steps, int offset) {
    for (Index step = 0; step < steps; ++step) {
      Word* const codes = chunk.codes + step * digit_words * panel_width;
      TILEFOLD_UNROLL
      for (Index i = 0; i < digit_words * panel_width; i += lanes) {
        store(codes + i, load<U8>(codes + i) - std::uint8_t(offset));
      }
    }
  }

 private:
  static constexpr Index vectors = half_panel / lanes;
  static constexpr Index sum_bytes = half_panel * sizeof(Word);
  alignas(cache_line) static constexpr auto biases = [] {
    std::array<Word, half_panel> words{};
    words.fill(bits_of(sum_bias));
    return words;
  }();

  template <Coding::Second Second, Scaling S, Coding C = Coding{0, 0, mx_block, Second, S}>
  static constexpr std::array<AmxTable::ScaledTile, 4> by_height = {
      multiply<C, 4>, multiply<C, 8>, multiply<C, 12>, multiply<C, 16>};

  /// Both operands from some step on.
  template <Index StepWords>
  struct Steps {
    const Word* a;
    const Word* w;

    TILEFOLD_INLINE Steps after(Index steps) const {
      return {a + steps * StepWords, w + steps * digit_words * panel_width};
    }
  };

  static constexpr Index place(Index i) { return i / vectors * panel_width + i % vectors * lanes; }

  /// Multiplies step I of the four at `group` into register I.
  template <Scaling S, int I, typename Operands>
  TILEFOLD_INLINE static void begin_step(Operands group) {
    if constexpr (S == Scaling::biased) {
      Unit::template load<I>(biases.data(), 0);
    } else {
      Unit::template zero<I>();
    }
    Unit::template load<4 + I % 2>(group.after(I).a, mx_block);
    Unit::template load<6 + I % 2>(group.after(I).w, word_row_bytes);
    Unit::template multiply_signed<I, 4 + I % 2, 6 + I % 2>();
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
