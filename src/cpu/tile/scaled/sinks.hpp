// The two things that can become of what a reader hands out, and the loops that run the readers.
#pragma once

#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Stores one vector of columns in an ExpandedChunk.
template <Coding C>
struct Expanding {
  Word* codes;
  float* scales;
  float* seconds;

  TILEFOLD_INLINE Expanding(ExpandedChunk& to, Index block, Index column)
      : codes(to.codes + block * digit_words * panel_width + column),
        scales(to.scales() + C.steps_in(block) * panel_width + column),
        seconds(to.seconds() + C.steps_in(block) * panel_width + column) {}

  template <typename Codes, typename Scale, typename Second = F32>
  TILEFOLD_INLINE void operator()(Index step, const Codes& read, const Scale& scale,
                                  Second second = Second{}) {
    constexpr Index words = C.words();
    TILEFOLD_UNROLL
    for (Index i = 0; i < words; ++i) store(codes + (step * words + i) * panel_width, read(i));
    store(scales + step * panel_width, value_of(scale));
    if constexpr (C.second != Coding::Second::none)
      store(seconds + step * panel_width, value_of(second));
  }
};

/// Multiplies one vector of columns by a few staged rows. If it `Lags`, a step's sums join the
/// totals only after the next step's products. The processor then finds their operands ready, and
/// need not hold them in its queues.
template <typename D, Coding C, Index Rows, bool Lags>
class Multiplying {
 public:
  TILEFOLD_INLINE void begin(const DirectJob& job, Index column) {
    a_ = job.a;
    factors_ = {F32{}, F32{}};
    terms_ = {no_terms};
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      sums_[row] = U32{};
      totals_[row] = load<F32>(job.totals + row * panel_width + column);
    }
  }

  template <typename Codes, typename Scale, typename Second = F32>
  TILEFOLD_INLINE void operator()(Index /*step*/, const Codes& read, const Scale& scale,
                                  Second second = Second{}) {
    typename D::Sum sums[Rows][1];
    sum_step<D, C>(
        a_, [&](Index, Index i) TILEFOLD_LAMBDA { return read(i); }, sums);
    if constexpr (Lags) add_last_step();
    terms_ = Terms::of(a_);
    a_ += Terms::step_words;
    if constexpr (requires { D::end_times(U16{}, scale); }) {
      factors_ = {D::factor_of(scale), D::value_of(second)};
      TILEFOLD_UNROLL
      for (Index row = 0; row < Rows; ++row) sums_[row] = D::end_times(sums[row][0], scale);
    } else {
      factors_ = {value_of(scale), value_of(second)};
      TILEFOLD_UNROLL
      for (Index row = 0; row < Rows; ++row) sums_[row] = D::end(sums[row][0], terms_.start(row));
    }
    if constexpr (!Lags) add_last_step();
  }

  TILEFOLD_INLINE void end(const DirectJob& job, Index column) {
    if constexpr (Lags) add_last_step();
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      store(job.totals + row * panel_width + column, totals_[row]);
    }
  }

 private:
  using Terms = StepTerms<D, C, Rows>;
  static constexpr Word no_terms[Terms::count] = {};

  TILEFOLD_INLINE void add_last_step() {
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      totals_[row] = factors_.add(totals_[row], sums_[row], terms_.scale(row), terms_.sum(row));
    }
  }

  const Word* a_;
  F32 totals_[Rows];
  // The last step, which adds nothing before the first.
  U32 sums_[Rows];
  StepFactors<C, D::form.has_starts> factors_;
  Terms terms_;
};

/// What a reader of rows is given: a sink, and something to do before each step.
template <int Room, typename Sink, typename Before>
struct Taking {
  static constexpr int room = Room;
  Sink& sink;
  const Before& before;

  template <typename Codes, typename Scale, typename Second = F32>
  TILEFOLD_INLINE void operator()(Index step, const Codes& codes, const Scale& scale,
                                  Second second = Second{}) {
    before(step);
    sink(step, codes, scale, second);
  }
};

/// Runs the reader of one of ggml's types.
template <Format F>
struct InRows {
  using Reader = Blocks<F>;
  static constexpr Coding coding = Reader::coding;
  static constexpr Index span_bytes = elements_per_row(F, span_values);
  static constexpr Index span_steps = coding.steps_in(span_blocks);
  /// How far ahead of itself each lane fetches when it streams through its rows.
  static constexpr Index fetch_distance = round_up(7 * span_bytes / 2, cache_line);

  [[gnu::flatten]] static void expand(const Columns& from, ExpandedChunk& to, Index block,
                                      Index column, Streams& shared) {
    Streams streams = shared;
    SpanOfRows rows = {{from.bytes, from.stride}, from.blocks.size()};
    TILEFOLD_NO_UNROLL
    for (; rows.blocks > 0; rows.blocks -= span_blocks, block += span_blocks) {
      Expanding<coding> sink(to, block, column);
      const auto fetch = [&](Index step) TILEFOLD_LAMBDA {
        if (step % (span_steps / span_blocks) == 0) advance(streams);
      };
      Taking<0, decltype(sink), decltype(fetch)> take = {sink, fetch};
      Reader::read(rows, take);
      rows.skip(span_bytes);
    }
    shared = streams;
  }

  template <typename D, Index Rows>
  [[gnu::flatten]] static void multiply_directly(const DirectJob& job) {
    Multiplying<D, coding, Rows, Rows == 1 || TwoStageDot<D>> sink;
    sink.begin(job, 0);
    SpanOfRows rows = {{job.w.bytes, job.w.stride}, job.w.blocks.size()};
    const Index distance = job.streams->count > 0 ? fetch_distance : 0;
    const auto fetch = [&](Index step) TILEFOLD_LAMBDA { fetch_share(rows, distance, step); };
    Taking<D::room, decltype(sink), decltype(fetch)> take = {sink, fetch};
    TILEFOLD_NO_UNROLL
    for (; rows.blocks > 0; rows.blocks -= span_blocks) {
      Reader::read(rows, take);
      rows.skip(span_bytes);
    }
    sink.end(job, 0);
  }

 private:
  /// Each step fetches its share of a span's lines, for four lanes at a time.
  TILEFOLD_INLINE static void fetch_share(LaneRows& rows, Index distance, std::size_t step) {
    constexpr std::size_t fours = lanes / 4;
    constexpr std::size_t turns = fours * divide_up(span_bytes, cache_line);
    TILEFOLD_UNROLL
    for (std::size_t first = 0; first < turns; first += span_steps) {
      const std::size_t turn = first + step;
      if (turn < turns) rows.fetch(turn % fours, distance + turn / fours * cache_line);
    }
  }
};

/// Runs a reader of panel_readers.hpp.
template <typename R>
struct InPanels {
  using Reader = R;
  static constexpr Coding coding = Reader::coding;

  static void expand(const Columns& from, ExpandedChunk& to, Index block, Index /*column*/,
                     Streams& shared) {
    Streams streams = shared;
    for (Index index = from.blocks.begin; index < from.blocks.end; ++index, ++block) {
      advance(streams);
      fetch_side(*from.panel, index);
      const Reader reader(*from.panel, index);
      TILEFOLD_NO_UNROLL
      for (Index column = 0; column < panel_width; column += lanes) {
        Expanding<coding> sink(to, block, column);
        reader.read(column, sink);
      }
    }
    shared = streams;
  }

  template <typename D, Index Rows>
  static void multiply_directly(const DirectJob& job) {
    const Panel panel = *job.w.panel;
    const Streams streams = *job.streams;
    Fetcher<strands> fetcher({streams.next, streams.rate / Streams::unit}, streams.stride);
    Multiplying<D, coding, Rows, false> sinks[panel_vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_vectors; ++v) sinks[v].begin(job, v * lanes);
    for (Index index = job.w.blocks.begin; index < job.w.blocks.end; ++index) {
      fetcher.advance();
      fetch_side(panel, index);
      const Reader reader(panel, index);
      TILEFOLD_UNROLL
      for (Index v = 0; v < panel_vectors; ++v) reader.read(v * lanes, sinks[v]);
    }
    TILEFOLD_UNROLL
    for (Index v = 0; v < panel_vectors; ++v) sinks[v].end(job, v * lanes);
  }

 private:
  /// The side data is one more stream, which runs straight on into the next panel's.
  TILEFOLD_INLINE static void fetch_side(const Panel& panel, Index block) {
    const Index rate = panel.layout->side_rate;
    const auto ahead = reinterpret_cast<std::uintptr_t>(panel.side) + (block + chunk_blocks) * rate;
    for (Index i = 0; i < rate; i += cache_line) prefetch(ahead + i);
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
