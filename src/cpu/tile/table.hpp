// Compiles all the vector code for one instruction set, whose primitives come before this header.
// The set chooses its four engines, usually from those here, and `make_kernels` adds the rest.
#pragma once

#include "cpu/tile/expand.hpp"
#include "cpu/tile/fallbacks.hpp"
#include "cpu/tile/lengthwise.hpp"
#include "cpu/tile/sparse.hpp"
#include "cpu/tile/tile.hpp"
#include "cpu/vector/activation.hpp"
#include "cpu/vector/quantize_integers.hpp"
#include "cpu/vector/quantize_mx.hpp"
#include "cpu/vector/rows.hpp"
#include "cpu/vector/scale.hpp"
#include "cpu/vector/stage.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// One function for each height up to `Rows`, and the sparse pass if the tile is on 8 bits.
template <typename Tile, Index Rows, bool HasWideWords = false>
constexpr Tiles make_tiles() {
  static_assert(Rows <= max_tile_rows && lanes <= max_lanes);
  Tiles tiles{};
  if constexpr (Rows > 1) tiles = make_tiles<Tile, Rows - 1>();
  tiles.multiply[Rows - 1] = &Tile::template multiply<Rows>;
  if constexpr (HasWideWords) tiles.add_wide = add_wide<Tile>;
  return tiles;
}

// Each engine takes the height of its tallest tile, and its multiply-adds per cycle. An integer Dot
// multiplies four unsigned bytes of weights by four signed bytes of activations, into wrapping
// sums.

template <Dot D, Index Rows>
constexpr EngineKernels int8_engine(Index rate) {
  return {.shape = {Rows, rate, 8, 0, Format::int8, any_rows},
          .form = digit_form(Rows),
          .expand = nullptr,
          .packed = make_tiles<DotTile<D, PlainReader<Format::int8>>, Rows, true>(),
          .expanded = {}};
}

template <Dot D, Index Rows, typename Expander = ShiftingExpander>
constexpr EngineKernels mxfp4_engine(Index rate) {
  return {.shape = {Rows, rate, 8, 8, Format::mxfp4, 3 * Rows},
          .form = digit_form(Rows),
          .expand = expand_with<Mxfp4Reader<Expander>>,
          .packed = make_tiles<DotTile<D, Mxfp4Reader<Expander>>, Rows, true>(),
          .expanded = make_tiles<DotTile<D, ExpandedReader<8>>, Rows, true>()};
}

/// The Dot works on words of `F`. One on float32 also serves as the bfloat16 engine. Up to
/// `Fp8Rows` rows read FP8 as it is packed, through `Fp8`.
template <Index Rows, Dot D = Float32Dot, Format F = Format::float32,
          typename Expander = ShiftingExpander, template <Format> typename Fp8 = Fp8Reader,
          Index Fp8Rows = std::min<Index>(Rows, 6)>
constexpr EngineKernels float_engine(Index rate) {
  constexpr Index words = words_per_block(F);
  constexpr Index fp8_height = std::min(Rows, Fp8Rows);
  return {.shape = {Rows, rate, words, words, F, any_rows},
          .form = {F == Format::float32 ? split_float32 : split_bfloat16, words, Rows},
          .expand = expand_floats<F, Expander, Fp8>,
          .packed = make_tiles<DotTile<D, PlainReader<F>>, Rows>(),
          .expanded = make_tiles<DotTile<D, ExpandedReader<words>>, Rows>(),
          .fp8 = {make_tiles<DotTile<D, Fp8<Format::mxfp8_e4m3>>, fp8_height>(),
                  make_tiles<DotTile<D, Fp8<Format::mxfp8_e5m2>>, fp8_height>(),
                  make_tiles<DotTile<D, Fp8<Format::fp8_e4m3>>, fp8_height>()},
          .fp8_rows = Fp8Rows,
          .lengthwise = make_lengthwise<D, F>()};
}

constexpr Kernels make_kernels(const EngineKernels& int8, const EngineKernels& mxfp4,
                               const EngineKernels& bfloat16, const EngineKernels& float32,
                               const ScaledTable& scaled) {
  return {
      .engines = {int8, mxfp4, bfloat16, float32},
      .scaled = &scaled,
      .sum = {.add_corrections = add_corrections,
              .decode_scales = decode_panel_scales,
              .add_scaled_float = add_scaled_float,
              .add_scaled_double = add_scaled_double,
              .add_exact = add_exact,
              .round_to_float = round_to_float},
      .stage = {.interleave = interleave,
                .fold = fold,
                .widen = widen,
                .round_to_bfloat16 = round_row_to_bfloat16,
                .sum = sum_row,
                .list_wide = list_wide},
      .row = {.load = load_row,
              .store = store_row,
              .load_mx = load_mx,
              .quantize_int8 = quantize_int8,
              .quantize_precise = quantize_precise,
              .quantize_mx = quantize_mx,
              .multiply = multiply_row,
              .add_scaled = add_scaled_row},
      .epilogue = {.dequantize = dequantize,
                   .separate = separate,
                   .activate = activate,
                   .store = store_tile,
                   .write = write_tile},
      // Zen 4 reads 4-bit weights a third faster with the longer distance, and Zen 3 slower.
      .streaming_distance = lanes == 16 ? 2048 : 512,
  };
}

}  // namespace tilefold::detail::TILEFOLD_ISA
