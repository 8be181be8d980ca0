// In which order tiles are visited, and by whom. These know nothing of formats or threads, and are
// constexpr, so that the CPU, device code and the Ascend model all use them.
#pragma once

#include "support/arithmetic.hpp"

namespace tilefold::detail {

/// A place in a grid of tiles.
struct Cell {
  Index row = 0;
  Index column = 0;

  friend constexpr bool operator==(Cell, Cell) = default;
};

constexpr Cell row_major_order(Index index, Index columns) {
  return {index / columns, index % columns};
}

/// The height of the sliding window, in tiles.
inline constexpr Index window_rows = 4;

/// Walks down the columns of a band of `window` rows, so that tiles which run at the same time
/// share their operands. Every other band runs backwards, and starts on columns still in cache.
constexpr Cell window_order(Index index, Index rows, Index columns, Index window = window_rows) {
  const Index band = index / (window * columns);
  const Index within = index % (window * columns);
  const Index height = std::min(window, rows - band * window);
  const Index column = within / height;
  return {band * window + within % height, band % 2 == 0 ? column : columns - 1 - column};
}

/// Piece `piece` of the `pieces` into which tile `tile` is cut.
struct Turn {
  Index tile = 0;
  Index piece = 0;
  Index pieces = 1;

  friend constexpr bool operator==(Turn, Turn) = default;
};

/// Deals tiles out in rounds, one to each worker. If the last round would leave workers idle, its
/// tiles are cut into as many as `max_pieces` pieces.
class Rounds {
 public:
  constexpr Rounds(Index tiles, Index workers, Index max_pieces = 1)
      : workers_(workers),
        full_(tiles / workers),
        left_(tiles % workers),
        pieces_(left_ == 0 ? 1 : std::min(max_pieces, workers / left_)) {}

  constexpr Index steps(Index worker) const { return full_ + (worker < left_ * pieces_ ? 1 : 0); }

  constexpr Turn turn(Index worker, Index step) const {
    if (step < full_) return {step * workers_ + worker};
    return {full_ * workers_ + worker / pieces_, worker % pieces_, pieces_};
  }

 private:
  Index workers_;
  Index full_;
  Index left_;
  Index pieces_;
};

/// Gives each worker a run of consecutive tiles, so that it can keep their rows of A.
constexpr Range consecutive_run(Index tiles, Index workers, Index worker) {
  return Range{0, tiles}.share(worker, workers);
}

/// Block `index` of `size` items cut into blocks of at most `limit`. With `even`, a thin last block
/// is evened out with the others.
constexpr Range block_of(Index size, Index limit, Index index, bool even) {
  const Range all{0, size};
  return even ? all.share(index, divide_up(size, limit)) : all.chunk(index, limit);
}

/// Whose share a worker takes from on each turn: its own, then the others' of its NUMA node, and
/// then those of the other nodes. A phase ends only after its last worker has looked at them all,
/// so a turn must not divide.
class Victims {
 public:
  constexpr Victims(Index worker, Index workers, Index nodes) : worker_(worker), workers_(workers) {
    const Index node = worker * nodes / workers;
    near_ = {divide_up(node * workers, nodes), divide_up((node + 1) * workers, nodes)};
  }

  constexpr Index at(Index turn) const {
    if (turn < near_.size())
      return worker_ + turn - (worker_ + turn < near_.end ? 0 : near_.size());
    return near_.begin + turn - (near_.begin + turn < workers_ ? 0 : workers_);
  }

 private:
  Index worker_;
  Index workers_;
  Range near_;
};

}  // namespace tilefold::detail
