// The library's Schedule, in the model's units: a cube core is a worker, and rows go by fractals.
#pragma once

#include <span>
#include <vector>

#include "ascend/tiling.hpp"
#include "plan/schedule.hpp"

namespace tilefold::ascend::detail {

struct OutputTile {
  Index group = 0;
  Range rows;  ///< Counted through all the groups.
  Range columns;
};

enum class Dealing : std::uint8_t {
  rounds,  ///< Every Pth tile.
  runs,    ///< Consecutive tiles, along N first.
  strips,  ///< As runs, but one core has all the tiles of a row block.
};

/// Each core's tiles in order, for consecutive groups of `counts` rows and `n` columns.
std::vector<std::vector<OutputTile>> deal_tiles(int cores, std::span<const Index> counts, Index n,
                                                const Tiling& tiling, Dealing dealing);

/// The same for a dense matmul: in runs if A is resident, and otherwise in rounds.
std::vector<std::vector<OutputTile>> deal_tiles(int cores, const MatmulShape& shape,
                                                const Tiling& tiling);

/// `range` in pieces of at most `step`.
std::vector<Range> pieces_of(Range range, Index step);

inline Buffer rows(const Buffer& buffer, Range range) {
  return buffer.rows(range.begin, range.size());
}
inline Buffer columns(const Buffer& buffer, Range range) {
  return buffer.columns(range.begin, range.size());
}
inline Buffer block(const Buffer& buffer, Range its_rows, Range its_columns) {
  return columns(rows(buffer, its_rows), its_columns);
}

}  // namespace tilefold::ascend::detail
