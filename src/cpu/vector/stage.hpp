// Brings rows of activations into the form that the tiles read.
#pragma once

#include "cpu/tile/fallbacks.hpp"
#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Each store spills into the next word row, which a later store then overwrites.
inline void interleave_words(const SplitRows& rows, Word* to) {
  for (Index top = round_down(rows.count - 1, lanes); top >= 0; top -= lanes) {
    for (Index first = 0; first < rows.words; first += lanes) {
      U32 square[lanes];
      TILEFOLD_UNROLL
      for (Index i = 0; i < lanes; ++i) {
        square[i] =
            top + i < rows.count ? load<U32>(rows.first + (top + i) * rows.stride + first) : U32{};
      }
      transpose(square);
      TILEFOLD_UNROLL
      for (Index i = 0; i < lanes; ++i) {
        if (first + i < rows.words) store(to + (first + i) * rows.count + top, square[i]);
      }
    }
  }
}

inline void interleave(const SplitRows& given, Index height, Index run, Word* to) {
  const SplitRows rows = given;
  if (height == 1) {
    std::memcpy(to, rows.first, rows.words * sizeof(Word));
  } else if (run == 1) {
    interleave_words(rows, to);
  } else {
    for (Index first = 0; first < rows.words; first += run) {
      for (Index row = 0; row < height; ++row) {
        for (Index i = first; i < first + run; i += lanes, to += lanes) {
          store(to, row < rows.count ? load<U32>(rows.first + row * rows.stride + i) : U32{});
        }
      }
    }
  }
}

inline void fold(const std::uint8_t* codes, const std::uint8_t* scales, Index blocks, int base,
                 std::int16_t* out) {
  for (Index block = 0; block < blocks; ++block) {
    const int shift = base < 0 ? 0 : scales[block] - base;
    TILEFOLD_UNROLL
    for (Index i = 0; i < mx_block / 2; i += lanes, codes += lanes, out += 2 * lanes) {
      const U32 bytes = as<U32>(load_widened<std::uint8_t>(codes));
      const U32 raised = look_up(raised_e2m1, (bytes | bytes << 12) & 0x000f000fU) & 0x00ff00ffU;
      store(out, (as<U16>(raised) - 12) << shift);
    }
  }
}

inline void widen(const std::int8_t* codes, Index blocks, std::int16_t* out) {
  using Bytes [[gnu::vector_size(vector_bytes / 2)]] = std::int8_t;
  for (Index i = 0; i < blocks * mx_block; i += 2 * lanes) {
    store(out + i, __builtin_convertvector(load<Bytes>(codes + i), I16));
  }
}

inline void round_row_to_bfloat16(float* values, Index blocks) {
  for (Index i = 0; i < blocks * mx_block; i += lanes) {
    store(values + i, bfloat16_bits(load<F32>(values + i)) << 16);
  }
}

inline std::int32_t sum_row(const std::int16_t* values, Index blocks) {
  I32 sums{};
  for (Index i = 0; i < blocks * mx_block; i += 2 * lanes) {
    const U32 pairs = load<U32>(values + i);
    sums += (as<I32>(pairs << 16) >> 16) + (as<I32>(pairs) >> 16);
  }
  std::int32_t total = 0;
  for (Index i = 0; i < lanes; ++i) total += sums[i];
  return total;
}

/// A bit for each of the first 64 words, or `count` if fewer, that is not zero.
TILEFOLD_INLINE std::uint64_t nonzero_words(const Word* words, Index count) {
  std::uint64_t bits = 0;
  for (Index i = 0; i < std::min<Index>(count, 64); i += lanes) {
    bits |= std::uint64_t{nonzero_lanes(load<U32>(words + i))} << i;
  }
  return count < 64 ? bits & ((std::uint64_t{1} << count) - 1) : bits;
}

inline WideWord* list_wide(const Word* high, Index height, Index run, Index words,
                           std::span<WideWord> list) {
  const auto count = Word(height * words);
  const int shift = std::countr_zero(Word(run));
  WideWord* end = list.data();
  for (Word first = 0; first < count; first += 64) {
    for (std::uint64_t bits = nonzero_words(high + first, count - first); bits != 0;
         bits &= bits - 1) {
      if (end == list.data() + list.size()) return nullptr;
      const Word i = first + std::countr_zero(bits);
      const Word turn = i >> shift;
      *end++ = {turn % Word(height), turn / Word(height) << shift | (i & Word(run - 1)), high[i]};
    }
  }
  return end;
}

/// The `split` of tiles on 8 bits: value = low + 256 * high, with the low byte read as int8.
inline bool split_digits(const void* values, Index blocks, Word* low, Word* high) {
  U16 any{};
  for (Index i = 0; i < blocks * mx_block; i += 2 * lanes) {
    const U16 pairs = load<U16>(static_cast<const std::int16_t*>(values) + i);
    const U16 high_digits = (pairs + 128) >> 8;
    store_low_bytes(low + i / 4, pairs);
    store_low_bytes(high + i / 4, high_digits);
    any |= high_digits;
  }
  return nonzero_lanes(as<U32>(any)) != 0;
}

constexpr RowForm digit_form(Index rows) {
  return {.split = split_digits,
          .block_words = digit_words,
          .rows = rows,
          .weight_offset = weight_offset,
          .wide_words = digit_words};
}

inline bool split_float32(const void* values, Index blocks, Word* words, Word* /*high*/) {
  std::memcpy(words, values, blocks * mx_block * sizeof(float));
  return false;
}

/// For values that bfloat16 holds exactly.
inline bool split_bfloat16(const void* values, Index blocks, Word* words, Word* /*high*/) {
  for (Index i = 0; i < blocks * mx_block; i += lanes) {
    store_narrowed<std::uint16_t>(words + i / 2,
                                  load<I32>(static_cast<const float*>(values) + i) >> 16);
  }
  return false;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
