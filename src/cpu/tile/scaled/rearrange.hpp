// Brings activations into the form of the scaled tiles, weights into that of the float tiles, and
// totals back into the order of their columns.
#pragma once

#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// The values as bytes, in the order in which the reader gives its codes.
TILEFOLD_INLINE void narrow_in_order(const StagedRow& row, const CodeOrder* order) {
  auto* const bytes = reinterpret_cast<std::uint8_t*>(row.scratch);
  for (Index i = 0; i < row.blocks * mx_block; i += 2 * lanes) {
    store_low_bytes(bytes + i, load<U16>(row.values + i));
  }
  constexpr Index piece = std::min(vector_bytes, mx_block);
  for (Index block = 0; order != nullptr && block < row.blocks; ++block) {
    std::uint8_t* const own = bytes + block * mx_block;
    U8 ordered[mx_block / piece];
    TILEFOLD_UNROLL
    for (Index i = 0; i < mx_block / piece; ++i) {
      const U8 from = load<U8>((*order)[block % 4].data() + i * piece);
      const U32 within = as<U32>(from & 15);
      ordered[i] = from < 16 ? as<U8>(look_up(own, within)) : as<U8>(look_up(own + 16, within));
    }
    std::memcpy(own, ordered, mx_block);
  }
}

template <Index Words, bool Widens>
TILEFOLD_INLINE void stage_steps(const ScaledTiles& tiles, const StagedRow& row) {
  using Eight [[gnu::vector_size(16)]] = std::int16_t;
  constexpr Index step_bytes = Words * sizeof(Word);
  constexpr Index words = Widens ? 2 * Words : Words;
  const StepForm form = tiles.form;
  const Index steps = tiles.coding.steps_in(row.blocks);
  const Index height = row.tile_rows;
  const Word bias = tiles.coding.scaling == Scaling::biased ? bits_of(sum_bias) : 0;
  const auto factor = Word(form.removed - tiles.coding.offset);
  Word* codes = row.tile + row.row * words;
  Word* terms = row.tile + height * words + row.row;
  for (Index first = 0; first < steps; first += lanes) {
    // Each lane adds up one step: in its low half bytes 0 and 1 of the words, and 2 and 3 above.
    const std::byte* from = row.scratch + first * step_bytes;
    U32 transposed[Words];
    load_transposed<Words>(from, step_bytes, transposed);
    I16 halves{};
    TILEFOLD_UNROLL
    for (const U32 word : transposed) {
      halves += (as<I16>(as<U16>(word) << 8) >> 8) + (as<I16>(word) >> 8);
    }
    const I32 sums = (as<I32>(as<U32>(halves) << 16) >> 16) + (as<I32>(halves) >> 16);
    store(row.sums + first, to_float(sums) * load<F32>(row.scales + first));
    Word starts[lanes];
    Word centers[lanes];
    store(starts, as<U32>(sums) * factor + bias);
    store(centers, as<U16>(halves) * std::uint16_t(form.center));
    for (Index i = 0, end = std::min(lanes, steps - first); i < end; ++i, from += step_bytes) {
      if constexpr (Widens) {
        TILEFOLD_UNROLL
        for (Index j = 0; j < Words; j += 4) {
          const auto pairs = load<Eight>(from + 4 * j);
          const Eight even = ((pairs & 0xff) ^ 0x80) - 0x80;
          const Eight odd = pairs >> 8;
          store(codes + 2 * j, __builtin_shufflevector(even, odd, 0, 1, 8, 9, 2, 3, 10, 11));
          store(codes + 2 * j + 4, __builtin_shufflevector(even, odd, 4, 5, 12, 13, 6, 7, 14, 15));
        }
      } else {
        std::memcpy(codes, from, step_bytes);
      }
      terms[0] = bits_of(row.scales[first + i]);
      terms[height] = starts[i];
      if (form.center != 0) terms[2 * height] = centers[i];
      codes += height * form.row_words();
      terms += height * form.row_words();
    }
  }
}

inline void stage_scaled(const ScaledTiles& tiles, const StagedRow& row) {
  narrow_in_order(row, tiles.order);
  if (tiles.coding.step == mx_block) {
    tiles.form.widens ? stage_steps<8, true>(tiles, row) : stage_steps<8, false>(tiles, row);
  } else {
    tiles.form.widens ? stage_steps<4, true>(tiles, row) : stage_steps<4, false>(tiles, row);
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
      const F32 scale = load<F32>(from.scales + at);
      const F32 shift = coding.second == Coding::Second::zero_point ? load<F32>(from.seconds + at)
                                                                    : splat(float(-coding.offset));
      const F32 minimum =
          coding.second == Coding::Second::minimum ? load<F32>(from.seconds + at) : splat(-0.0F);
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

/// The words of `From` as float32, or with `Copies` as they are.
template <Format From, bool Copies = From == Format::float32>
void expand_float_rows(const Columns& from, Word* to, Streams& shared) {
  constexpr Index block_bytes = mx_block * element_size(From);
  constexpr Index count = std::min<Index>(lanes, block_bytes / 4);
  Streams streams = shared;
  const auto put = [&](auto vector) TILEFOLD_LAMBDA {
    store(to, vector);
    to += panel_width;
  };
  for (Index offset = 0; offset < from.blocks.size() * block_bytes; offset += 4 * count) {
    if (offset % block_bytes == 0) advance(streams);
    U32 words[count];
    if constexpr (count == lanes) {
      // Rows of floats often lie a power of two apart, and push each other out of L1.
      TILEFOLD_UNROLL
      for (Index i = 0; i < lanes; ++i) words[i] = load<U32>(from.bytes + i * from.stride + offset);
      transpose(words);
    } else {
      load_transposed<count>(from.bytes + offset, from.stride, words);
    }
    TILEFOLD_UNROLL
    for (const U32 word : words) {
      if constexpr (Copies) {
        put(word);
      } else if constexpr (From == Format::bfloat16) {
        put(word << 16);
        put(word & 0xffff0000U);
      } else if constexpr (From == Format::float16) {
        put(float16_in(word, 0));
        put(float16_in(word, 1));
      } else {
        TILEFOLD_UNROLL
        for (Word byte = 0; byte < 4; ++byte) put(decode<Format::fp8_e4m3>(word >> 8 * byte));
      }
    }
  }
  shared = streams;
}

/// From the last vectors to the first, so that what is written too far is overwritten afterwards.
/// Adding zero gives all totals that are zero the same sign.
inline void untangle(const float* totals, const float* lows, Index stride, Index first, Index count,
                     float* line) {
  for (Index begin = round_down(count - 1, lanes); begin >= 0; begin -= lanes) {
    U32 square[lanes];
    TILEFOLD_UNROLL
    for (Index i = 0; i < lanes; ++i) {
      const auto vector = std::size_t(first + std::min(begin + i, count - 1));
      const std::size_t at = vector / panel_vectors * stride + vector % panel_vectors * lanes;
      const F32 total = load<F32>(totals + at) + 0.0F;
      square[i] = as<U32>(lows == nullptr ? total : total + load<F32>(lows + at));
    }
    transpose(square);
    TILEFOLD_UNROLL
    for (Index lane = 0; lane < lanes; ++lane) store(line + lane * count + begin, square[lane]);
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
