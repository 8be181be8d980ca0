#include "ascend/kernels/tiles.hpp"

namespace tilefold::ascend::detail {
namespace {

using tilefold::detail::Grid;
using tilefold::detail::Schedule;

constexpr Index max_tiles = Index{1} << 21;

/// One side of the output, cut into units and tiles.
struct Side {
  Range range;
  Index unit;
  Index tile;

  Index units() const { return divide_up(range.size(), unit); }
  Range values(Range in_units) const {
    return range.intersect(
        {range.begin + in_units.begin * unit, range.begin + in_units.end * unit});
  }
};

}  // namespace

std::vector<Range> pieces_of(Range range, Index step) {
  std::vector<Range> pieces(divide_up(std::max<Index>(range.size(), 0), step));
  for (Index i = 0; i < std::ssize(pieces); ++i) pieces[i] = range.chunk(i, step);
  return pieces;
}

std::vector<std::vector<OutputTile>> deal_tiles(int cores, std::span<const Index> counts, Index n,
                                                const Tiling& tiling, Dealing dealing) {
  // With no window the Schedule goes row by row, so column by column is that of the transpose.
  const bool transposed = dealing == Dealing::rounds && !tiling.sliding_window;
  const bool whole_strips = dealing == Dealing::strips;
  std::vector<std::pair<Side, Side>> sides;
  std::vector<Grid> grids;
  Index first_row = 0;
  Index total = 0;
  for (const Index count : counts) {
    auto& [down, across] =
        sides.emplace_back(Side{{first_row, first_row + count}, fractal, tiling.rows},
                           Side{{0, n}, panel_columns, tiling.columns});
    if (transposed) std::swap(down, across);
    grids.push_back({.rows = down.units(),
                     .block_rows = down.tile / down.unit,
                     .panels = across.units(),
                     .tile_panels = whole_strips ? across.units() : across.tile / across.unit,
                     .whole_strips = whole_strips});
    first_row += count;
    total += divide_up(count, tiling.rows) * divide_up(n, tiling.columns);
  }
  if (total > max_tiles) {
    fail("the output has ", total, " tiles, and the model's limit is ", max_tiles);
  }
  const Schedule schedule(grids, cores,
                          {.sliding_window = tiling.sliding_window,
                           .tail_balance = tiling.tail_balance,
                           .resident_a = dealing != Dealing::rounds});

  std::vector<std::vector<OutputTile>> tiles(cores);
  for (int core = 0; core < cores; ++core) {
    const Schedule::Share share = schedule.share(core);
    for (Index step = 0; step < share.steps; ++step) {
      const auto work = schedule.work(share, step);
      const auto& [down, across] = sides[work.grid];
      for (const Range piece : pieces_of(across.values(work.panels), across.tile)) {
        OutputTile tile{work.grid, down.values(work.rows), piece};
        if (transposed) std::swap(tile.rows, tile.columns);
        tiles[core].push_back(tile);
      }
    }
  }
  return tiles;
}

std::vector<std::vector<OutputTile>> deal_tiles(int cores, const MatmulShape& shape,
                                                const Tiling& tiling) {
  return deal_tiles(cores, {&shape.m, 1}, shape.n, tiling,
                    tiling.resident_a ? Dealing::runs : Dealing::rounds);
}

}  // namespace tilefold::ascend::detail
