// Compiles the scaled tiles of every format for one instruction set, which gives `make_scaled` its
// StepDot for codes of each width, summed over so many words.
#pragma once

#include "cpu/tile/scaled/folded.hpp"
#include "cpu/tile/scaled/resident.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <typename Tile, Index First, Index Last>
constexpr auto each_height() {
  decltype(TilesByHeight::packed) tiles{};
  if constexpr (Last > First) tiles = each_height<Tile, First, Last - 1>();
  if constexpr (Last >= First) tiles[Last - 1] = Tile::template multiply<Last>;
  return tiles;
}

/// Expanded tiles start at the height `Shortest`.
template <template <typename, typename> typename Tile, typename D, typename Packed,
          Index PackedRows, Index Shortest>
constexpr TilesByHeight tiles_by_height() {
  return {each_height<Tile<D, Packed>, 1, PackedRows>(),
          each_height<Tile<D, ExpandedBlocks<Packed::coding>>, Shortest, D::rows>()};
}

/// Codes that are stored as bytes need no copy. Others are expanded for more rows than one packed
/// tile has, or than two have if nibbles are all that they hold, since those unpack in half the
/// time that storing them takes.
template <template <int, Index> typename Dots, typename Packed, Index PackedRows>
constexpr ScaledTiles make_scaled_tiles() {
  constexpr Coding coding = Packed::coding;
  using D = Dots<coding.bits, coding.words>;
  static_assert(D::rows <= std::min(max_tile_rows, lanes));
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
      .wide_limit = D::wide_limit,
      .stage = stage_span<D, Dots<8, digit_words>, coding>,
      .stepwise = {},
  };
  constexpr bool folds = coding.second == Coding::Second::integer_scale;
  if constexpr (D::is_resident) {
    using Tile = std::conditional_t<coding.totals == Totals::float64, StepwiseTile<D, Packed>,
                                    ResidentTile<D, Packed>>;
    tiles.stepwise.packed = each_height<Tile, 1, D::rows>();
    if constexpr (folds)
      tiles.folded.packed = each_height<ResidentTile<D, Packed, true>, 1, D::rows>();
  } else {
    constexpr Index packed_rows = Packed::unpacks ? std::min(PackedRows, D::rows) : D::rows;
    constexpr bool is_cheap = coding.bits == 4 || folds;
    constexpr Index direct = packed_rows * (is_cheap && packed_rows == D::rows ? 2 : 1);
    constexpr Index shortest =
        Packed::unpacks ? std::min(direct + 1, (D::rows + 1) / 2) : D::rows + 1;
    tiles.stepwise = tiles_by_height<StepwiseTile, D, Packed, packed_rows, shortest>();
    if constexpr (folds)
      tiles.folded = tiles_by_height<FoldedTile, D, Packed, packed_rows, shortest>();
    if constexpr (Packed::unpacks) {
      tiles.shape.expanded_words = digit_words;
      tiles.shape.direct_rows = direct;
      tiles.expand = expand_span<Packed>;
    }
  }
  return tiles;
}

/// `PackedRows` is the height of the tallest tile that unpacks codes.
template <template <int, Index> typename Dots, Index PackedRows>
constexpr ScaledTable make_scaled(const ScaledTable* widened = nullptr) {
  ScaledTable table{};
  table.widened = widened;
  const auto add = [&]<Format F, typename Packed>() {
    ScaledTiles& tiles = table.by_format[std::size_t(F)];
    tiles = make_scaled_tiles<Dots, Packed, PackedRows>();
    if constexpr (is_scaled(traits(F).packs_to)) tiles.decode = decode_panel<Packed>;
  };
  for_each_scaled_format(
      [&](auto format) { add.template operator()<format(), PackedBlocks<format()>>(); });
  add.template operator()<Format::int8, PackedInt8<digit_words>>();
  add.template operator()<Format::int4, PackedInt4>();
  add.template operator()<Format::uint4, PackedUint4>();
  add.template operator()<Format::mxfp4, PackedMxfp4>();
  add.template operator()<Format::nvfp4, PackedNvfp4<Dots<5, digit_words / 2>::has_short_sums>>();
  table.short_int8 = make_scaled_tiles<Dots, PackedInt8<digit_words / 2>, PackedRows>();
  return table;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
