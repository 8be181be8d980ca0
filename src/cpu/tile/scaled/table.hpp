// Compiles the readers and tiles of every format for one instruction set. That gives `make_scaled`
// its StepDot for codes up to some largest value, in steps of so many words.
#pragma once

#include "cpu/tile/blocks/grids.hpp"
#include "cpu/tile/blocks/k_quants.hpp"
#include "cpu/tile/blocks/small.hpp"
#include "cpu/tile/scaled/panel_readers.hpp"
#include "cpu/tile/scaled/rearrange.hpp"
#include "cpu/tile/scaled/sinks.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <typename Reader>
inline constexpr CodeOrder order_of = [] {
  CodeOrder order{};
  for (Index i = 0; i < 4 * mx_block; ++i) {
    order[i / mx_block][i % mx_block] = Reader::position(i / mx_block, i % mx_block / 4, i % 4);
  }
  return order;
}();

/// Up to `Direct` rows multiply directly. Each height lengthens the build.
template <template <int, Index> typename Dots, Index Direct, typename Layout>
constexpr ScaledTiles make_scaled_tiles() {
  constexpr Coding coding = Layout::coding;
  using Reader = typename Layout::Reader;
  using D = Dots<coding.largest, coding.words()>;
  ScaledTiles tiles = {coding, nullptr, D::form, D::rows, D::rate, Layout::expand, 0, {}, {}};
  if constexpr (requires { Reader::position(0, 0, 0); }) tiles.order = &order_of<Reader>;
  constexpr Index direct = requires { Reader::is_costly; }
  ? std::min<Index>(Direct, 1) : Direct;
  tiles.direct_rows = direct;
  if constexpr (direct >= 1) tiles.multiply_directly[0] = Layout::template multiply_directly<D, 1>;
  if constexpr (direct >= 2) tiles.multiply_directly[1] = Layout::template multiply_directly<D, 2>;
  if constexpr (direct >= 4) tiles.multiply_directly[2] = Layout::template multiply_directly<D, 4>;
  [&]<std::size_t... Less>(std::index_sequence<Less...>) {
    ((tiles.multiply[Less] = multiply_expanded<D, coding.step, coding.scaling, Less + 1>), ...);
  }
  (std::make_index_sequence<D::rows>{});
  return tiles;
}

/// A format of blocks that has no reader does not compile.
template <template <int, Index> typename Dots, Index Direct, std::size_t First = 0>
constexpr void add_block_formats(ScaledTable& table) {
  if constexpr (First < formats().size()) {
    constexpr Format format = formats()[First];
    if constexpr (is_blocks(format) && is_scaled(format)) {
      table.by_format[First] = make_scaled_tiles<Dots, Direct, InRows<format>>();
    }
    add_block_formats<Dots, Direct, First + 1>(table);
  }
}

template <template <int, Index> typename Dots, Index Direct = 4>
constexpr ScaledTable make_scaled() {
  using enum Format;
  ScaledTable table = {.lanes = lanes,
                       .by_format = {},
                       .short_int8 = make_scaled_tiles<Dots, Direct, InPanels<Int8Block<16>>>(),
                       .stage = stage_scaled,
                       .add_minimums = add_minimums,
                       .decode = decode_chunk,
                       .expand_floats = {},
                       .copy_pairs = expand_float_rows<bfloat16, true>,
                       .untangle = untangle};
  add_block_formats<Dots, Direct>(table);
  auto& tiles = table.by_format;
  tiles[std::size_t(int8)] = make_scaled_tiles<Dots, Direct, InPanels<Int8Block<32>>>();
  tiles[std::size_t(int4)] = make_scaled_tiles<Dots, Direct, InPanels<Int4Block<false>>>();
  tiles[std::size_t(uint4)] = make_scaled_tiles<Dots, Direct, InPanels<Int4Block<true>>>();
  tiles[std::size_t(nvfp4)] = make_scaled_tiles<Dots, Direct, InPanels<Nvfp4Block>>();
  table.expand_floats[std::size_t(float32)] = expand_float_rows<float32>;
  table.expand_floats[std::size_t(float16)] = expand_float_rows<float16>;
  table.expand_floats[std::size_t(bfloat16)] = expand_float_rows<bfloat16>;
  table.expand_floats[std::size_t(f8_e4m3)] = expand_float_rows<f8_e4m3>;
  return table;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
