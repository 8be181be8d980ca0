// Compiles the readers and tiles of every format for one instruction set. That gives `make_scaled`
// its StepDot for codes up to some largest value, in steps of so many words.
#pragma once

#include "cpu/tile/blocks/grids.hpp"
#include "cpu/tile/blocks/k_quants.hpp"
#include "cpu/tile/blocks/small.hpp"
#include "cpu/tile/scaled/panel_readers.hpp"
#include "cpu/tile/scaled/rearrange.hpp"
#include "cpu/tile/scaled/sinks.hpp"
#include "cpu/vector/stage.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <typename Reader>
inline constexpr CodeOrder order_of = [] {
  CodeOrder order{};
  for (Index i = 0; i < 4 * mx_block; ++i) {
    order[i / mx_block][i % mx_block] = Reader::position(i / mx_block, i % mx_block / 4, i % 4);
  }
  return order;
}();

/// What a file compiles. ScaledTable::with takes the rest from a simpler instruction set.
enum class Compiles : std::uint8_t { everything, products, look_ups };

template <template <int, int, Index> typename Dots, Compiles Own>
class ScaledTableMaker {
 public:
  static constexpr ScaledTable make() {
    using enum Format;
    ScaledTable table{};
    table.lanes = lanes;
    add_block_formats(table, std::make_index_sequence<formats().size()>{});
    table.short_int8 = tiles_of<InPanels<Int8Block<16>>>();
    table.by_format[std::size_t(int8)] = tiles_of<InPanels<Int8Block<32>>>();
    table.by_format[std::size_t(int4)] = tiles_of<InPanels<Int4Block<false>>>();
    table.by_format[std::size_t(uint4)] = tiles_of<InPanels<Int4Block<true>>>();
    table.by_format[std::size_t(nvfp4)] = tiles_of<InPanels<Nvfp4Block>>();
    if constexpr (Own == Compiles::everything) {
      table.split = split_digits;
      table.arrange = arrange_steps;
      table.decode = decode_chunk;
      table.untangle = untangle;
      table.copy_pairs = copy_pairs;
    }
    return table;
  }

 private:
  /// A format of blocks that has no reader does not compile.
  template <std::size_t... I>
  static constexpr void add_block_formats(ScaledTable& table, std::index_sequence<I...>) {
    ((table.by_format[I] = tiles_in_rows<formats()[I]>()), ...);
  }

  template <Format F>
  static constexpr ScaledTiles tiles_in_rows() {
    if constexpr (is_blocks(F) && is_scaled(F)) return tiles_of<InRows<F>>();
    return {};
  }

  template <typename Layout>
  static constexpr ScaledTiles tiles_of() {
    constexpr bool looks_up = requires { Layout::Reader::looks_up; };
    if constexpr (looks_up || Own != Compiles::look_ups) return own_tiles_of<Layout>();
    return {};
  }

  template <typename Layout>
  static constexpr ScaledTiles own_tiles_of() {
    constexpr Coding coding = Layout::coding;
    using Reader = typename Layout::Reader;
    using D = Dots<coding.largest, coding.offset, coding.words()>;
    constexpr bool is_costly = requires { Reader::is_costly; };
    constexpr Index direct = std::min(is_costly ? 1 : max_direct_rows, D::direct_rows);
    ScaledTiles tiles = {
        coding, nullptr, D::form.with(coding.second), D::rows, D::rate, nullptr, direct, {}, {}};
    if constexpr (requires { Reader::position(0, 0, 0); }) tiles.order = &order_of<Reader>;
    if constexpr (Own != Compiles::products) tiles.expand = Layout::expand;
    auto& by_height = tiles.multiply_directly;
    if constexpr (direct >= 1) by_height[0] = Layout::template multiply_directly<D, 1>;
    if constexpr (direct >= 2) by_height[1] = Layout::template multiply_directly<D, 2>;
    // Each height lengthens the build, and a row of zeros costs little with an 8-bit dot product.
    if constexpr (direct == 3 || (direct > 3 && TwoStageDot<D>)) {
      by_height[2] = Layout::template multiply_directly<D, 3>;
    }
    if constexpr (direct >= 4) by_height[3] = Layout::template multiply_directly<D, 4>;
    if constexpr (Own != Compiles::look_ups) {
      tiles.multiply = expanded_tiles<D, coding.arithmetic()>(std::make_index_sequence<D::rows>{});
    }
    return tiles;
  }

  template <typename D, Coding C, std::size_t... Less>
  static constexpr decltype(ScaledTiles::multiply) expanded_tiles(std::index_sequence<Less...>) {
    return {multiply_expanded<D, C, Less + 1>...};
  }
};

template <template <int, int, Index> typename Dots, Compiles Own = Compiles::everything>
constexpr ScaledTable make_scaled() {
  return ScaledTableMaker<Dots, Own>::make();
}

}  // namespace tilefold::detail::TILEFOLD_ISA
