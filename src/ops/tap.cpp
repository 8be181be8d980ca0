#include "formats/access.hpp"
#include "ops/check.hpp"
#include "tilefold/epilogue.hpp"

namespace tilefold {

Step tap(Stage after, const MutableView& out) {
  using namespace detail;
  static constexpr Argument argument = {"tap", "out"};
  check_output(argument, out);
  if (out.format != Format::float32) argument.refuse(" must be float32, not ", out.format);
  return {after, [out](const Tile& tile) {
            const Index matrix = out.shape.rank == 3 ? tile.group : 0;
            if (matrix >= out.shape.matrices || tile.first_row + tile.rows > out.shape.rows ||
                tile.first_column + tile.columns > out.shape.columns) {
              argument.refuse(" has the shape ", out.shape, ", which is too small for the results");
            }
            for (Index row = 0; row < tile.rows; ++row) {
              copy_items(
                  element_address(out.matrix(matrix), tile.first_row + row, tile.first_column),
                  out.strides.column, &tile.at(row, 0), 1, tile.columns, sizeof(float));
            }
          }};
}

}  // namespace tilefold
