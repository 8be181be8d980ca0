// The tiling of an emitted kernel. It is the planner's, except that an MX tile must also fit UB.
#include "ascend/emit/kernel.hpp"
#include "ascend/exchange.hpp"

namespace tilefold::ascend::detail {

// A vector core has half a tile in float32 twice: as it arrives, and in total. It converts the
// total in pieces, which have two buffers.
Index mx_piece_rows(const Chip& chip, const Tiling& tiling, bool bias) {
  constexpr Index unit = 8;
  const Index half = tiling.rows / vectors_per_cube;
  const Index room = chip.ub - bytes_of(Format::float32, 2 * half + (bias ? 2 : 0), tiling.columns);
  Index rows = half;
  while (rows > 0 &&
         (half % rows != 0 || 2 * bytes_of(Format::bfloat16, rows, tiling.columns) > room)) {
    rows -= unit;
  }
  return rows;
}

Tiling plan_for_compiler(const Chip& chip, const MatmulShape& whole, const EmitOptions& options) {
  MatmulShape shape = whole;
  TilingOptions wish = options.tiling;
  if (options.kind == KernelKind::all_to_all) shape.k = depth_per_rank(whole, options.exchange);
  if (options.kind == KernelKind::all_to_all || options.kind == KernelKind::grouped_k) {
    if (wish.resident_a.value_or(false)) {
      fail("a kernel that takes K in parts streams A, and cannot keep it resident");
    }
    wish.resident_a = false;
  }
  if (!is_mx(shape.format)) return plan_tiling(chip, shape, wish, Adder::cube);

  // Only the tile is wanted yet, and the other wishes may not suit one that is too large.
  const Tiling largest = plan_tiling(
      chip, shape, {.step = 0, .rows = wish.rows, .columns = wish.columns}, Adder::cube);
  Tiling tile = largest;
  // The cube multiplies all the rows of a tile, but only the columns that it uses. So a tile gives
  // up columns, unless those were asked for.
  const bool narrows = wish.columns == 0;
  Index& side = narrows ? tile.columns : tile.rows;
  const Index step = narrows ? panel_columns : fractal;
  while (side > step && mx_piece_rows(chip, tile, options.bias) == 0) side -= step;
  if (wish.rows != 0 && wish.rows != tile.rows) {
    fail("the vector cores add the slices of K, and a ", largest.rows, "x", largest.columns,
         " tile needs more than their ", chip.ub, " bytes of UB; a ", tile.rows, "x", tile.columns,
         " tile fits");
  }
  // For the same reason, the strips are made equally high.
  if (wish.rows == 0)
    wish.rows = round_up(divide_up(shape.m, divide_up(shape.m, tile.rows)), fractal);
  wish.columns = tile.columns;
  return plan_tiling(chip, shape, wish, Adder::vectors);
}

}  // namespace tilefold::ascend::detail
