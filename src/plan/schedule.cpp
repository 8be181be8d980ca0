#include "plan/schedule.hpp"

#include <algorithm>

namespace tilefold::detail {

Schedule::Schedule(std::span<Grid> grids, Index workers, const Tuning& tuning)
    : grids_(grids), workers_(workers), tuning_(tuning) {
  for (Grid& grid : grids) {
    grid.tiles_before = tiles_;
    grid.cost_before = cost_;
    tiles_ += grid.strips() * grid.tiles_per_strip();
    cost_ += grid.cycles();
  }
}

/// Where a worker's run begins.
Schedule::Cut Schedule::cut(Index worker) const {
  if (worker == 0 || tiles_ == 0) return {0, 0};
  if (worker == workers_) return {tiles_, 0};
  if (!tuning_.tail_balance) return {consecutive_run(tiles_, workers_, worker).begin, 0};
  const double cost = cost_ * double(worker) / double(workers_);
  const Grid& grid = *(std::ranges::upper_bound(grids_, cost, {}, &Grid::cost_before) - 1);
  const Index unit = grid.whole_strips ? grid.panels : 1;
  const double units = (cost - grid.cost_before) / (double(grid.cost) * double(unit));
  const Index position = Index(2 * units + 1) / 2 * unit;
  const Cell cell = row_major_order(position, grid.panels);
  return {grid.tiles_before + cell.row * grid.tiles_per_strip() + cell.column / grid.tile_panels,
          cell.column % grid.tile_panels};
}

Schedule::Share Schedule::share(Index worker) const {
  if (!tuning_.resident_a) return {worker, rounds().steps(worker)};
  const Cut begin = cut(worker);
  const Cut end = cut(worker + 1);
  if (begin.tile == end.tile && begin.panel == end.panel) return {worker};
  return {worker, end.tile - begin.tile + (end.panel > 0 ? 1 : 0), begin.tile, begin.panel,
          end.panel};
}

Work Schedule::work(const Share& share, Index step) const {
  return tuning_.resident_a ? work_in_run(share, step)
                            : work_in_round(rounds().turn(share.worker, step));
}

Index Schedule::grid_of(Index tile) const {
  return std::ranges::upper_bound(grids_, tile, {}, &Grid::tiles_before) - grids_.begin() - 1;
}

Work Schedule::work_in_run(const Share& share, Index step) const {
  const Index index = grid_of(share.first_tile + step);
  const Grid& grid = grids_[index];
  const Cell cell =
      row_major_order(share.first_tile + step - grid.tiles_before, grid.tiles_per_strip());
  Range panels = Range{0, grid.panels}.chunk(cell.column, grid.tile_panels);
  if (step == share.steps - 1 && share.last_panels > 0) {
    panels.end = panels.begin + share.last_panels;
  }
  if (step == 0) panels.begin += share.first_panel;
  if (tuning_.sliding_window && cell.row % 2 != 0) {
    panels = {grid.panels - panels.end, grid.panels - panels.begin};
  }
  return {index, block_of(grid.rows, grid.block_rows, cell.row, tuning_.tail_balance), panels};
}

Work Schedule::work_in_round(Turn turn) const {
  const Index index = grid_of(turn.tile);
  const Grid& grid = grids_[index];
  const Index tile = turn.tile - grid.tiles_before;
  const Cell cell = tuning_.sliding_window
                        ? window_order(tile, grid.strips(), grid.tiles_per_strip())
                        : row_major_order(tile, grid.tiles_per_strip());
  Range rows = block_of(grid.rows, grid.block_rows, cell.row, tuning_.tail_balance);
  Range panels = Range{0, grid.panels}.chunk(cell.column, grid.tile_panels);
  if (grid.whole_strips) {
    rows = rows.share(turn.piece, turn.pieces);
    if (rows.empty()) panels = {};
  } else {
    panels = panels.share(turn.piece, turn.pieces);
  }
  return {index, rows, panels};
}

}  // namespace tilefold::detail
