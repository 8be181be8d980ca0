// What an instruction set provides to the scaled kernel, for each format.
//
// A call takes a few rows of A and a panel through one span of K, in three passes that stay in L1:
// the dense pass sums each step's 8-bit digits, the sparse pass adds the few higher digits to those
// integers, and the last pass scales them and adds them to float32 totals that it holds in
// registers. So a step's sum is exact before it meets its scale, however an instruction set has
// split the activations into digits. AVX-512 has the registers to make the three passes one.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/tile_basics.hpp"
#include "plan/hardware.hpp"

namespace tilefold::detail {

inline constexpr Index span_words = span_blocks * digit_words;
inline constexpr Index shortest_step = 16;
inline constexpr Index max_span_steps = span_blocks * mx_block / shortest_step;

/// Higher digits of four neighbouring activations.
struct WideDigits {
  Word digits;
  /// Among the `[steps][rows][32]` sums.
  std::uint16_t first_sum;
  /// Within the span.
  std::uint8_t word;
  /// 0 for the second digits, and 1 for the third.
  std::uint8_t place;
};

inline void sort_along_k(WideDigits* first, WideDigits* end) {
  std::sort(first, end, [](const WideDigits& a, const WideDigits& b) { return a.word < b.word; });
}

/// A span of a few rows of A.
struct StagedSpan {
  /// The low digits as word rows. Each step's terms follow them all: where its sums start, and the
  /// sum of its values, as far as the tiles need those.
  Word* words;
  /// Ended by one whose word is `span_words`.
  const WideDigits* wide;
};

/// What a span covers of K.
struct Span {
  /// They start with a step.
  Range blocks;
  /// The steps that count, numbered from the first block.
  Range steps;
  /// A step has 2 to this power blocks, if it has any whole one.
  int step_shift;
};

/// A span of weights that several tiles share.
struct ExpandedSpan {
  /// Word rows of codes, a byte each.
  Word codes[span_words * panel_width];
  /// `[steps][1 or 2][32]`: the scales, and any minimums, zero points or integer scales.
  float factors[2 * max_span_steps * panel_width];
};

struct ScaledJob {
  const Panel* panel;
  Span span;
  const ExpandedSpan* expanded;
  StagedSpan a;
  /// The scales of the rows of A in the first step, for int8 and for MXFP4 weights, and the way to
  /// the next.
  const float* row_scales;
  const double* exact_row_scales;
  Index row_scale_stride;
  /// Scratch for `[steps][rows][32]`.
  Word* sums;
  /// `[rows][32]`: the totals so far, and where the new ones go. For FP4 they are float64 or int32.
  const float* before;
  float* totals;
  Index strand_bytes;
  Fetch strand_fetch;
  Fetch side_fetch;
};

/// Indexed by the number of rows, less one. Each has the heights that its rows are cut into.
struct TilesByHeight {
  std::array<void (*)(const ScaledJob&), max_tile_rows> packed = {};
  std::array<void (*)(const ScaledJob&), max_tile_rows> expanded = {};
};

struct ScaledTiles {
  TileShape shape;
  /// As in EngineKernels.
  bool (*split)(const void* values, Index blocks, Word* low, Word* high);
  Index wide_words;
  /// Once more than one word in so many is wide, the tiles of ScaledTable::widened are the faster.
  Index wide_limit;
  /// Stages a span from rows of digits that lie `stride` words apart. Returns the list's new end.
  WideDigits* (*stage)(const Word* low, const Word* high, Index stride, Index rows,
                       const Span& span, Word* words, WideDigits* list);
  TilesByHeight stepwise;
  /// For NVFP4, tiles whose totals are int32, which take the place of all three passes.
  TilesByHeight folded = {};
  void (*expand)(const Panel& panel, const Span& span, ExpandedSpan& out) = nullptr;
  /// Writes `[values][32]` weights for the float32 tiles.
  void (*decode)(const Panel& panel, Range blocks, float* out) = nullptr;
};

struct ScaledTable {
  /// Those of int8 take steps of whole blocks, and those of mxfp4 panels that are not folded.
  std::array<ScaledTiles, formats().size()> by_format;
  /// For int8 and q8_0, where either operand has groups of 16.
  ScaledTiles short_int8;
  /// For rows that fill their range. Its tiles have the same heights, and need no more memory.
  const ScaledTable* widened;

  constexpr const ScaledTiles& of(Format format) const { return by_format[std::size_t(format)]; }
};

// Each is defined by its own file under tile/.
extern const ScaledTable portable_scaled, avx2_scaled, avx2_vnni_scaled, avx512_scaled, neon_scaled;

}  // namespace tilefold::detail
