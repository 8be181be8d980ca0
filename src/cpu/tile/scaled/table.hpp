// Compiles the scaled tiles of every format for one instruction set, which gives `make_scaled` its
// StepDot for codes of each width, summed over so many words.
#pragma once

#include "cpu/tile/scaled/tile.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <typename D, typename Reader, Index First, Index Last>
constexpr auto tiles_by_height() {
  decltype(ScaledTiles::packed) tiles{};
  if constexpr (Last > First) tiles = tiles_by_height<D, Reader, First, Last - 1>();
  tiles[Last - 1] = scaled_tile<D, Reader, Last>;
  return tiles;
}

template <template <int, Index> typename Dots, typename Packed, bool InPlace, Index PackedRows>
constexpr ScaledTiles make_scaled_tiles() {
  constexpr Coding coding = Packed::coding;
  using D = Dots<coding.bits, coding.words>;
  static_assert(PackedRows <= D::rows && D::rows <= std::min(max_tile_rows, lanes));
  constexpr Index shortest = std::min(PackedRows + 1, (D::rows + 1) / 2);
  return {
      .shape = {.rows = D::rows,
                .rate = D::rate,
                .a_words = digit_words + digit_words / coding.words * Terms<D, coding>::count,
                .expanded_words = digit_words,
                .direct_format = {},
                .direct_rows = PackedRows,
                .chunk = span_blocks},
      .split = D::split,
      .wide_words = D::wide_words,
      .stage = stage_span<D, Dots<8, digit_words>, coding>,
      .expand = expand_span<Packed, InPlace>,
      .packed = tiles_by_height<D, Packed, 1, PackedRows>(),
      .expanded = tiles_by_height<D, ExpandedBlocks<coding>, shortest, D::rows>(),
      .decode = nullptr,
  };
}

/// Up to `PackedRows` rows read the weights as they are packed.
template <template <int, Index> typename Dots, Index PackedRows>
constexpr ScaledTable make_scaled() {
  ScaledTable table{};
  for_each_scaled_format([&](auto format) {
    using Packed = PackedBlocks<format()>;
    ScaledTiles& tiles = table.by_format[std::size_t(format())];
    tiles = make_scaled_tiles<Dots, Packed, Blocks<format()>::layout.bits == 8, PackedRows>();
    if constexpr (traits(format()).packs_to == format()) tiles.decode = decode_panel<Packed>;
  });
  table.by_format[std::size_t(Format::int8)] =
      make_scaled_tiles<Dots, PackedInt8<digit_words>, true, PackedRows>();
  table.short_int8 = make_scaled_tiles<Dots, PackedInt8<digit_words / 2>, true, PackedRows>();
  return table;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
