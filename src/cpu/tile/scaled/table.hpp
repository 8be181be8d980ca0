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

/// Codes that are stored as bytes need no copy. Others are expanded for more rows than one packed
/// tile has, or than two have if nibbles are all that they hold, since those unpack in half the
/// time that storing them takes.
template <template <int, Index> typename Dots, typename Packed, Index PackedRows>
constexpr ScaledTiles make_scaled_tiles() {
  constexpr Coding coding = Packed::coding;
  using D = Dots<coding.bits, coding.words>;
  static_assert(D::rows <= std::min(max_tile_rows, lanes));
  constexpr Index packed_rows = Packed::unpacks ? std::min(PackedRows, D::rows) : D::rows;
  ScaledTiles tiles = {
      .shape = {.rows = D::rows,
                .rate = D::rate,
                .a_words = digit_words + digit_words / coding.words * Terms<D, coding>::count,
                .expanded_words = 0,
                .direct_format = {},
                .direct_rows = any_rows,
                .chunk = span_blocks},
      .split = D::split,
      .wide_words = D::wide_words,
      .stage = stage_span<D, Dots<8, digit_words>, coding>,
      .packed = tiles_by_height<D, Packed, 1, packed_rows>(),
  };
  if constexpr (Packed::unpacks) {
    constexpr Index direct = packed_rows * (coding.bits == 4 && packed_rows == D::rows ? 2 : 1);
    constexpr Index shortest = std::min(direct + 1, (D::rows + 1) / 2);
    tiles.shape.expanded_words = digit_words;
    tiles.shape.direct_rows = direct;
    tiles.expand = expand_span<Packed>;
    tiles.expanded = tiles_by_height<D, ExpandedBlocks<coding>, shortest, D::rows>();
  }
  return tiles;
}

/// `PackedRows` is the height of the tallest tile that unpacks codes.
template <template <int, Index> typename Dots, Index PackedRows>
constexpr ScaledTable make_scaled() {
  ScaledTable table{};
  for_each_scaled_format([&](auto format) {
    using Packed = PackedBlocks<format()>;
    ScaledTiles& tiles = table.by_format[std::size_t(format())];
    tiles = make_scaled_tiles<Dots, Packed, PackedRows>();
    if constexpr (traits(format()).packs_to == format()) tiles.decode = decode_panel<Packed>;
  });
  table.by_format[std::size_t(Format::int8)] =
      make_scaled_tiles<Dots, PackedInt8<digit_words>, PackedRows>();
  table.by_format[std::size_t(Format::mxfp4)] = make_scaled_tiles<Dots, PackedMxfp4, PackedRows>();
  table.short_int8 = make_scaled_tiles<Dots, PackedInt8<digit_words / 2>, PackedRows>();
  return table;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
