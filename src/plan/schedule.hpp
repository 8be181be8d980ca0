// Which worker multiplies what, as a pure function of worker and step. A dense matmul is one Grid,
// and a grouped matmul or a list of problems is several.
#pragma once

#include <span>

#include "plan/order.hpp"
#include "tilefold/tuning.hpp"

namespace tilefold::detail {

/// The output of one group: blocks of rows by panels of columns. A strip is one block across all
/// the panels, and a tile is a few panels of a strip.
struct Grid {
  Index rows = 0;
  Index block_rows = 1;
  Index panels = 0;
  Index tile_panels = 1;
  /// The time that one panel of one block takes, in any unit.
  Index cost = 1;
  /// Whether a strip must stay in one piece. If so, `tile_panels` equals `panels`.
  bool whole_strips = false;

  /// The fewest panels that make a batch efficient.
  Index least_panels = 1;

  /// Running totals, which the Schedule fills in.
  Index tiles_before = 0;
  double cost_before = 0;

  Index strips() const { return divide_up(rows, block_rows); }
  Index tiles_per_strip() const { return divide_up(panels, tile_panels); }
  double cycles() const { return double(strips() * panels) * double(cost); }
};

struct Work {
  Index grid = 0;
  Range rows;
  /// May be empty, if a tile was cut into more pieces than it has panels.
  Range panels;
};

/// With `resident_a`, each worker has one run of consecutive tiles, and `tail_balance` cuts the
/// tiles at the ends of the runs so that all cost the same. Otherwise tiles are dealt in rounds.
class Schedule {
 public:
  /// A worker's share. Find it once, and then ask for its steps.
  struct Share {
    Index worker = 0;
    Index steps = 0;
    Index first_tile = 0;
    Index first_panel = 0;  ///< Within the first tile.
    Index last_panels = 0;  ///< How many of the last tile's belong to it, or 0 for all.
  };

  Schedule(std::span<Grid> grids, Index workers, const Tuning& tuning);

  Share share(Index worker) const;
  Work work(const Share& share, Index step) const;

 private:
  /// A panel of a tile.
  struct Cut {
    Index tile;
    Index panel;
  };

  Rounds rounds() const { return {tiles_, workers_, tuning_.tail_balance ? workers_ : 1}; }
  Cut cut(Index worker) const;
  Index grid_of(Index tile) const;
  Work work_in_run(const Share& share, Index step) const;
  Work work_in_round(Turn turn) const;

  std::span<const Grid> grids_;
  Index workers_;
  Tuning tuning_;
  Index tiles_ = 0;
  double cost_ = 0;
};

}  // namespace tilefold::detail
