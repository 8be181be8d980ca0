// The functions of an AmxTable, over the few instructions of a `Unit`. Tests supply a model of one.
#pragma once

#include "cpu/tile/amx/scaled_tile.hpp"
#include "cpu/tile/sparse.hpp"
#include "cpu/tile/tile.hpp"
#include "cpu/vector/stage.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// `multiply<Sums, A, W>` takes signed bytes from register A and unsigned ones from W, and
/// `multiply_signed` signed ones from both, and `multiply_pairs` bfloat16. `stream`
/// loads what should not stay in L1. Strides are in bytes.
template <typename Unit>
concept MatrixUnit = requires(AmxConfig config, Word* memory, Index stride) {
  Unit::load_config(config);
  Unit::store_config(config);
  Unit::release();
  Unit::template load<0>(memory, stride);
  Unit::template stream<0>(memory, stride);
  Unit::template store<0>(memory, stride);
  Unit::template zero<0>();
  Unit::template multiply<0, 1, 2>();
  Unit::template multiply_signed<0, 1, 2>();
  Unit::template multiply_pairs<0, 1, 2>();
};

/// Rows that a short tile lacks are multiplied too, and ignored.
inline constexpr AmxConfig whole_registers = {.palette = 1,
                                              .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                              .rows = {16, 16, 16, 16, 16, 16, 16, 16}};

template <MatrixUnit Unit>
class AmxTile {
 public:
  /// A host may configure a thread once and count on that for ever, as ggml does.
  static AmxConfig acquire(const AmxConfig& wanted) {
    AmxConfig before;
    Unit::store_config(before);
    Unit::load_config(wanted);
    return before;
  }

  static void release(const AmxConfig& before) {
    before.palette == 0 ? Unit::release() : Unit::load_config(before);
  }

  /// The registers are not renamed, so each load stands as far as it can behind the last product
  /// that read its register. The weights stay in L1, and the activations come from L2.
  template <bool Both>
  static void multiply(const AmxJob& job) {
    Fetcher<strands> fetcher(job.fetch, job.w.panel->layout->strand_bytes);
    const Word* const upper = job.a[0].digits;
    const Word* const lower = job.a[1].digits;
    const Word* w = job.w.expanded;
    const Index end = divide_up(job.w.blocks.size(), amx_step_blocks) * amx_words;
    load_sums<upper_sums>(job.a[0]);
    if (Both) load_sums<lower_sums>(job.a[1]);
    TILEFOLD_NO_UNROLL
    for (Index at = 0; at < end; at += amx_words, w += amx_row_words * panel_width) {
      Unit::template stream<upper_digits>(upper + at, row_bytes);
      Unit::template load<left_weights>(w, word_row_bytes);
      Unit::template multiply<upper_sums, upper_digits, left_weights>();
      Unit::template load<right_weights>(w + half_panel, word_row_bytes);
      Unit::template multiply<upper_sums + 1, upper_digits, right_weights>();
      if (Both) {
        Unit::template stream<lower_digits>(lower + at, row_bytes);
        Unit::template multiply<lower_sums, lower_digits, left_weights>();
        Unit::template multiply<lower_sums + 1, lower_digits, right_weights>();
      }
      fetcher.advance(amx_step_blocks);
    }
    store_sums<upper_sums>(job.a[0]);
    if (Both) store_sums<lower_sums>(job.a[1]);
  }

  /// The same loop on bfloat16.
  template <bool Both>
  static void multiply_bfloat16(const AmxFloatJob& job) {
    Streams streams = *job.streams;
    auto* const totals = reinterpret_cast<Word*>(job.totals);
    const AmxRows upper = {job.a, nullptr, totals};
    const AmxRows lower = {job.a + job.tile_words, nullptr, totals + amx_rows * panel_width};
    const Word* w = job.w;
    load_sums<upper_sums>(upper);
    if (Both) load_sums<lower_sums>(lower);
    TILEFOLD_NO_UNROLL
    for (Index at = 0; at < job.blocks * amx_words;
         at += amx_words, w += amx_row_words * panel_width) {
      Unit::template stream<upper_digits>(upper.digits + at, row_bytes);
      Unit::template load<left_weights>(w, word_row_bytes);
      Unit::template multiply_pairs<upper_sums, upper_digits, left_weights>();
      Unit::template load<right_weights>(w + half_panel, word_row_bytes);
      Unit::template multiply_pairs<upper_sums + 1, upper_digits, right_weights>();
      if (Both) {
        Unit::template stream<lower_digits>(lower.digits + at, row_bytes);
        Unit::template multiply_pairs<lower_sums, lower_digits, left_weights>();
        Unit::template multiply_pairs<lower_sums + 1, lower_digits, right_weights>();
      }
      advance(streams);
    }
    store_sums<upper_sums>(upper);
    if (Both) store_sums<lower_sums>(lower);
    *job.streams = streams;
  }

  /// For a few rows of activations, the operands change places, which changes no bit. The weights
  /// are then loaded as they lie, and only the sums come out transposed.
  static constexpr AmxConfig exchanged(Index rows) {
    AmxConfig config = whole_registers;
    for (const int number : {upper_sums, left_weights, right_weights}) {
      config.row_bytes[number] = rows * sizeof(Word);
    }
    return config;
  }

  static void multiply_exchanged(const DirectJob& job) {
    const Index rows = job.rows;
    constexpr Index fetch_distance = 8 * cache_line;
    const Index stride = rows * Index{sizeof(Word)};
    float sums[amx_rows * (fewest_amx_rows - 1)];
    for (Index row = 0; row < rows; ++row) {
      for (Index i = 0; i < amx_rows; ++i) sums[i * rows + row] = job.totals[row * panel_width + i];
    }
    Unit::template load<upper_sums>(sums, stride);
    const auto add_block = [&]<int Turn>(Index block) {
      const std::byte* const w = job.w.bytes + block * row_bytes;
      for (Index lane = 0; lane < job.streams->count; ++lane) {
        prefetch_to_l2(reinterpret_cast<std::uintptr_t>(w) + lane * job.w.stride + fetch_distance);
      }
      Unit::template load<upper_digits + Turn>(w, job.w.stride);
      Unit::template load<left_weights + Turn>(job.a + block * amx_row_words * rows, stride);
      Unit::template multiply_pairs<upper_sums, upper_digits + Turn, left_weights + Turn>();
    };
    for (Index block = 0; block < job.w.blocks.size(); block += 2) {
      add_block.template operator()<0>(block);
      if (block + 1 < job.w.blocks.size()) add_block.template operator()<1>(block + 1);
    }
    Unit::template store<upper_sums>(sums, stride);
    for (Index row = 0; row < rows; ++row) {
      for (Index i = 0; i < amx_rows; ++i) job.totals[row * panel_width + i] = sums[i * rows + row];
    }
  }

 private:
  // The numbers of the registers. Sums take two each, for the halves of a panel.
  static constexpr int upper_sums = 0;
  static constexpr int lower_sums = 2;
  static constexpr int upper_digits = 4;
  static constexpr int lower_digits = 5;
  static constexpr int left_weights = 6;
  static constexpr int right_weights = 7;
  static constexpr Index row_bytes = amx_row_words * sizeof(Word);

  template <int Left>
  TILEFOLD_INLINE static void load_sums(const AmxRows& rows) {
    const bool starts = rows.start != nullptr;
    const Index stride = starts ? row_bytes : word_row_bytes;
    Unit::template load<Left>(starts ? rows.start : rows.sums, stride);
    Unit::template load<Left + 1>(starts ? rows.start : rows.sums + half_panel, stride);
  }

  template <int Left>
  TILEFOLD_INLINE static void store_sums(const AmxRows& rows) {
    Unit::template store<Left>(rows.sums, word_row_bytes);
    Unit::template store<Left + 1>(rows.sums + half_panel, word_row_bytes);
  }
};

/// A second tile for the high digits takes 32 cycles a step or more, which is what the sparse pass
/// takes for 10 of its 256 words. Normally distributed activations have about seven.
constexpr RowForm register_form() {
  RowForm form = digit_form(amx_rows);
  form.padding = amx_rows;
  form.run = amx_row_words;
  form.blocks = amx_step_blocks;
  form.wide_limit = 25;
  form.dense = Dense::digits;
  return form;
}

/// With few rows this takes as long as the products, so it has to keep memory busy too.
template <Reader R>
[[gnu::flatten]] void expand_and_fetch(const Piece& w, Fetch fetch, Word* out) {
  const PanelLayout layout = *w.panel->layout;
  const Panel panel = {&layout, w.panel->bytes, w.panel->notes, w.panel->side};
  Fetcher<strands> fetcher(fetch, layout.strand_bytes);
  for (Index block = w.blocks.begin, end = w.blocks.end; block < end; ++block) {
    fetcher.advance();
    expand_with<R>({&panel, {block, block + 1}, nullptr}, out);
    out += digit_words * panel_width;
  }
}

inline void add_high(const Word* high, Word* sums) {
  for (Index i = 0; i < amx_rows * panel_width; i += lanes) {
    store(sums + i, load<U32>(sums + i) + (load<U32>(high + i) << 8));
  }
}

template <MatrixUnit Unit, Dot D, typename Expander>
constexpr AmxTable make_amx(bool (*is_permitted)()) {
  using Tile = AmxTile<Unit>;
  using Scaled = AmxScaledTile<Unit>;
  return {.is_permitted = is_permitted,
          .acquire = [] { return Tile::acquire(whole_registers); },
          .release = Tile::release,
          .digits = register_form(),
          .expand_int8 = expand_and_fetch<PlainReader<Format::int8>>,
          .expand_mxfp4 = expand_and_fetch<Mxfp4Reader<Expander>>,
          .multiply = {Tile::template multiply<false>, Tile::template multiply<true>},
          .add_wide = add_wide<DotTile<D, ExpandedReader<digit_words>>>,
          .add_high = add_high,
          .acquire_scaled = [] { return Tile::acquire(Scaled::config); },
          .remove_offset = Scaled::remove_offset,
          .scaled_tile = Scaled::choose,
          .multiply_bfloat16 = {Tile::template multiply_bfloat16<false>,
                                Tile::template multiply_bfloat16<true>},
          .acquire_exchanged = [](Index rows) { return Tile::acquire(Tile::exchanged(rows)); },
          .multiply_exchanged = Tile::multiply_exchanged};
}

}  // namespace tilefold::detail::TILEFOLD_ISA
