// Brings activations into the form of the scaled tiles, weights into that of the float tiles, and
// totals back into the order of their columns.
#pragma once

#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Brings a row's bytes into the order in which the reader gives its codes.
TILEFOLD_INLINE void reorder(std::uint8_t* bytes, Index blocks, const CodeOrder& order) {
  constexpr Index piece = std::min(vector_bytes, mx_block);
  for (Index block = 0; block < blocks; ++block) {
    std::uint8_t* const own = bytes + block * mx_block;
    U8 ordered[mx_block / piece];
    TILEFOLD_UNROLL
    for (Index i = 0; i < mx_block / piece; ++i) {
      const U8 from = load<U8>(order[block % 4].data() + i * piece);
      const U32 within = as<U32>(from & 15);
      ordered[i] = from < 16 ? as<U8>(look_up(own, within)) : as<U8>(look_up(own + 16, within));
    }
    std::memcpy(own, ordered, mx_block);
  }
}

/// In its low half, each lane gets the sum of bytes 0 and 1 of its words, and above that of 2
/// and 3.
template <Index Words, typename Pick>
TILEFOLD_INLINE I16 sum_by_halves(const U32 (&words)[Words], const Pick& pick) {
  I16 halves{};
  TILEFOLD_UNROLL
  for (const U32 word : words) {
    halves += pick(as<I16>(as<U16>(word) << 8) >> 8) + pick(as<I16>(word) >> 8);
  }
  return halves;
}

TILEFOLD_INLINE I32 sum_of(I16 halves) {
  return (as<I32>(as<U32>(halves) << 16) >> 16) + (as<I32>(halves) >> 16);
}

/// Writes some steps of row `row` of a tile.
template <Index Words, bool MovesSigns>
void arrange_row(const ScaledTiles& tiles, const std::byte* bytes, const float* scales, Index steps,
                 Word* tile, Index height, Index row) {
  using Step [[gnu::vector_size(16)]] = std::int8_t;
  using UnsignedStep [[gnu::vector_size(16)]] = std::uint8_t;
  constexpr Index step_bytes = Words * sizeof(Word);
  constexpr Index words = MovesSigns ? 2 * Words : Words;
  const StepForm form = tiles.form;
  const Index stride = height * form.row_words();
  const Word bias = tiles.coding.scaling == Scaling::biased ? bits_of(sum_bias) : 0;
  const auto factor = Word(form.removed - tiles.coding.offset);
  for (Index first = 0; first < steps; first += lanes) {
    const Index count = std::min(lanes, steps - first);
    const std::byte* const from = bytes + first * step_bytes;
    Word* const codes = tile + first * stride + row * words;
    for (Index i = 0; i < count; ++i) {
      TILEFOLD_UNROLL
      for (Index j = 0; j < Words; j += 4) {
        const auto own = load<Step>(from + i * step_bytes + 4 * j);
        const auto signs = as<UnsignedStep>(MovesSigns ? own < 0 : Step{});
        store(codes + i * stride + j, (as<UnsignedStep>(own) ^ signs) - signs);
        if constexpr (MovesSigns) store(codes + i * stride + Words + j, signs ^ 0x80);
      }
    }

    // Each lane works out the terms of one step.
    Word* terms = tile + first * stride + height * words + row;
    const auto add_term = [&](auto vector) TILEFOLD_LAMBDA {
      Word each[lanes];
      store(each, vector);
      for (Index i = 0; i < count; ++i) terms[i * stride] = each[i];
      terms += height;
    };
    U32 transposed[Words];
    LaneRows(from, step_bytes).load<Words>(0, transposed);
    const I16 halves = sum_by_halves(transposed, [](I16 x) TILEFOLD_LAMBDA { return x; });
    const I16 negatives = sum_by_halves(
        transposed, [](I16 x) TILEFOLD_LAMBDA { return MovesSigns ? min(x, I16{}) : I16{}; });
    const F32 scale = load<F32>(scales + first);
    add_term(scale);
    if (form.has_starts)
      add_term(as<U32>(sum_of(halves)) * factor - as<U32>(sum_of(negatives)) + bias);
    if (form.center != 0) add_term(as<U16>(halves) * std::uint16_t(form.center));
    if (form.has_sums) add_term(to_float(sum_of(halves)) * scale);
  }
}

inline void arrange_steps(const ScaledTiles& tiles, const SplitRows& rows, const float* scales,
                          Index height, Word* tile) {
  const Index blocks = rows.words / digit_words;
  const Index steps = tiles.coding.steps_in(blocks);
  const bool moves_signs = tiles.form.moves_signs;
  const auto arrange = tiles.coding.step == mx_block
                           ? (moves_signs ? arrange_row<8, true> : arrange_row<8, false>)
                           : (moves_signs ? arrange_row<4, true> : arrange_row<4, false>);
  if (rows.count < height) std::fill_n(tile, steps * height * tiles.form.row_words(), 0);
  for (Index row = 0; row < rows.count; ++row) {
    auto* const bytes = reinterpret_cast<std::byte*>(rows.first + row * rows.stride);
    if (tiles.order != nullptr) {
      reorder(reinterpret_cast<std::uint8_t*>(bytes), blocks, *tiles.order);
    }
    arrange(tiles, bytes, scales + row * rows.stride, steps, tile, height, row);
  }
}

inline void decode_chunk(const ScaledTiles& tiles, const ExpandedChunk& from, Index blocks,
                         float* to) {
  const Coding coding = tiles.coding;
  for (Index word = 0; word < blocks * digit_words; ++word) {
    const Index block = word / digit_words;
    const Index step = word >> (coding.step == mx_block ? 3 : 2);
    TILEFOLD_NO_UNROLL
    for (Index column = 0; column < panel_width; column += lanes) {
      const Index at = step * panel_width + column;
      const U32 codes = load<U32>(from.codes + word * panel_width + column);
      const F32 scale = load<F32>(from.scales() + at);
      const F32 shift = coding.second == Coding::Second::zero_point ? load<F32>(from.seconds() + at)
                                                                    : splat(float(-coding.offset));
      const F32 minimum =
          coding.second == Coding::Second::minimum ? load<F32>(from.seconds() + at) : splat(-0.0F);
      TILEFOLD_UNROLL
      for (Index byte = 0; byte < 4; ++byte) {
        const Index slot = word % digit_words * 4 + byte;
        const Index k = tiles.order == nullptr ? slot : (*tiles.order)[block % 4][slot];
        store(to + (block * mx_block + k) * panel_width + column,
              (to_float(as<I32>(lane_field(codes, 8 * byte, 8))) + shift) * scale + minimum);
      }
    }
  }
}

/// Rows of floats often lie a power of two apart and push each other out of L1, so this takes whole
/// vectors from each.
inline void copy_pairs(const Columns& from, Word* to, Streams& shared) {
  constexpr Index block_bytes = mx_block * element_size(Format::bfloat16);
  Streams streams = shared;
  for (Index offset = 0; offset < from.blocks.size() * block_bytes; offset += vector_bytes) {
    if (offset % block_bytes == 0) advance(streams);
    U32 words[lanes];
    TILEFOLD_UNROLL
    for (Index i = 0; i < lanes; ++i) words[i] = load<U32>(from.bytes + i * from.stride + offset);
    transpose(words);
    TILEFOLD_UNROLL
    for (Index i = 0; i < lanes; ++i, to += panel_width) store(to, words[i]);
  }
  shared = streams;
}

/// From the last vectors to the first, so that what is written too far is overwritten afterwards.
/// Adding zero gives all totals that are zero the same sign.
inline void untangle(const float* totals, Index stride, Index first, Index count, float* line) {
  for (Index begin = round_down(count - 1, lanes); begin >= 0; begin -= lanes) {
    U32 square[lanes];
    TILEFOLD_UNROLL
    for (Index i = 0; i < lanes; ++i) {
      const auto vector = std::size_t(first + std::min(begin + i, count - 1));
      const std::size_t at = vector / panel_vectors * stride + vector % panel_vectors * lanes;
      square[i] = as<U32>(load<F32>(totals + at) + 0.0F);
    }
    transpose(square);
    TILEFOLD_UNROLL
    for (Index lane = 0; lane < lanes; ++lane) store(line + lane * count + begin, square[lane]);
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
