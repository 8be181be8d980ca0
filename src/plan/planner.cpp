#include "plan/planner.hpp"

#include <algorithm>

#include "formats/weights.hpp"

namespace tilefold::detail {
namespace {

/// Past this height, fetching and expanding the weights again for the next block costs under 1%.
constexpr Index tallest_block = 256;
/// Below this height it would cost more than a tenth.
constexpr Index shortest_block = 48;
/// Bytes per cycle that the shared cache can feed a tile without slowing it.
constexpr Index shared_cache_rate = 3;
/// A worker's share should consist of at least this many panels, so that shares come out even.
constexpr Index panels_per_share = 16;
/// A tile is worth this much, so that claiming it costs little and stealing it evens out the end.
constexpr double tile_cycles = 100'000;
/// Short work has smaller tiles, so that a share has this many, but none is worth less than this.
constexpr double tiles_per_share = 12;
constexpr double least_tile_cycles = 10'000;
/// A large batch goes through an expert layer in pieces with about this much scratch, unless that
/// leaves the experts fewer rows than two of the shortest blocks.
constexpr Index piece_bytes = Index{64} << 20;
/// Waking a worker and waiting for it takes about half of this.
constexpr double worker_cycles = 8'000;
/// With this many strips each, workers that take whole strips finish close together.
constexpr Index strips_per_worker = 8;
/// What a panel costs besides its products: a call, and the epilogue of a row.
constexpr double call_cycles = 60;
constexpr double row_cycles = 16;

/// A batch reads at least this much, so that each of its streams is long enough to gain speed.
constexpr Index batch_bytes = Index{256} << 10;
/// It has at least this many panels, which share the rows of A while a piece of K is in L2.
constexpr Index least_batch_panels = 8;
constexpr Index most_batch_panels = 64;

Index panel_bytes(const MatmulSize& size) {
  return elements_per_row(size.weights, size.k) * element_size(size.weights) * panel_width;
}

/// The size of equal pieces of `panels` that have at least `least`.
Index even_tile(Index panels, Index least) {
  return divide_up(panels, std::max<Index>(panels / least, 1));
}

/// The blocks of K whose weights, at `words` per block and column, fill `bytes`.
Index chunk_for(Index words, Index bytes) {
  return std::max<Index>(bytes / (std::max<Index>(words, 1) * word_row_bytes), 1);
}

}  // namespace

PanelCost::PanelCost(const MatmulSize& size, Index rows, const Hardware& hardware)
    : compute(double(rows) *
              (double(size.k * panel_width) / double(hardware.tile.rate) + row_cycles)),
      memory(double(panel_bytes(size)) / hardware.bandwidth_per_worker()) {}

double PanelCost::cycles() const {
  return std::max(compute, memory) + std::min(compute, memory) / 4 + call_cycles;
}

Blocking plan_blocks(const MatmulSize& size, const Hardware& hardware) {
  const TileShape& tile = hardware.tile;
  const Caches& caches = hardware.caches;
  // Expanded weights stay in L1. Packed ones stream well from L2, and long chunks save calls.
  Blocking plan{tallest_block,
                chunk_for(tile.expanded_words, caches.l1 * 3 / 4),
                chunk_for(words_per_block(size.weights), caches.l2 / 8),
                1,
                1,
                1,
                "taller blocks would save no more work on the weights"};
  if (tile.chunk > 0) plan.expanded_chunk = plan.packed_chunk = tile.chunk;
  const auto limit = [&plan](Index rows, const char* reason) {
    rows = std::max(rows, shortest_block);
    if (rows >= plan.block_rows) return;
    plan.block_rows = rows;
    plan.reason = reason;
  };

  const Index word_bytes = tile.a_words * Index{sizeof(Word)};
  const Index row_bytes = std::max<Index>(divide_up(size.k, mx_block), 1) * word_bytes;
  if (tile.takes_batches) {
    limit(8 * caches.l2 / row_bytes, "the staged rows of A pass through L2 in a few pieces");
  } else if (word_bytes * tile.rate <= shared_cache_rate * mx_block * panel_width) {
    limit(std::max(caches.l2, caches.l3 / hardware.workers / 2) / 2 / row_bytes,
          "the staged rows of A fit this worker's part of the shared cache, which keeps up");
  } else {
    limit(caches.l2 / 2 / row_bytes, "the staged rows of A fill half of L2");
  }
  if (hardware.workers > 1) {
    const double row_panels = double(size.m) * double(divide_up(size.n, panel_width));
    limit(Index(std::min<double>(row_panels / double(hardware.workers * panels_per_share),
                                 tallest_block)),
          "shorter blocks share the work evenly");
  }
  plan.block_rows = round_up(plan.block_rows, tile.rows);
  if (size.m <= plan.block_rows) {
    plan.block_rows = std::max<Index>(size.m, 1);
    plan.reason = "all the rows fit one block";
  }
  if (tile.takes_batches) {
    plan.batch_panels = std::clamp<Index>(divide_up(size.n, panel_width), 1, most_batch_panels);
    plan.least_panels = std::clamp(batch_bytes / std::max<Index>(panel_bytes(size), 1),
                                   least_batch_panels, most_batch_panels);
  }
  plan.batch_rows = std::min(plan.batch_panels * plan.block_rows,
                             std::max(least_batch_panels * tallest_block, plan.block_rows));
  return plan;
}

Grid plan_grid(const MatmulSize& size, Index rows, const Blocking& blocking,
               const Hardware& hardware) {
  Grid grid{rows, blocking.block_rows, divide_up(size.n, panel_width)};
  if (rows == 0 || grid.panels == 0) return grid;
  const double cycles = PanelCost(size, divide_up(rows, grid.strips()), hardware).cycles();
  grid.cost = Index(cycles);
  grid.tile_panels = std::clamp<Index>(Index(tile_cycles / cycles), 1, grid.panels);
  if (hardware.tile.takes_batches) {
    grid.least_panels = blocking.least_panels;
    grid.tile_panels = even_tile(grid.panels, std::max(grid.tile_panels, grid.least_panels));
  }
  return grid;
}

Index plan_workers(double cycles, Index available) {
  return Index(std::clamp(cycles / worker_cycles, 1.0, double(available)));
}

Index plan_workers(std::span<const Grid> grids, Index available) {
  double cycles = 0;
  Index panels = 0;
  bool equal = true;
  for (const Grid& grid : grids) {
    panels += grid.strips() * grid.panels;
    cycles += grid.cycles();
    equal = equal && grid.cost == grids.front().cost;
  }
  const Index workers = plan_workers(cycles, available);
  if (workers == 1 || !equal || panels >= workers * panels_per_share) return workers;
  return divide_up(panels, divide_up(panels, workers));
}

void plan_tiles(std::span<Grid> grids, Index workers) {
  if (workers == 1) return;
  double cycles = 0;
  for (const Grid& grid : grids) cycles += grid.cycles();
  const double limit = std::max(cycles / (double(workers) * tiles_per_share), least_tile_cycles);
  for (Grid& grid : grids) {
    const Index panels = std::clamp<Index>(Index(limit / double(grid.cost)), 1, grid.tile_panels);
    grid.tile_panels = grid.least_panels == 1
                           ? panels
                           : even_tile(grid.panels, std::max(panels, grid.least_panels));
  }
}

Index plan_joined_panels(const Grid& grid) { return Index(2 * tile_cycles / double(grid.cost)); }

Index plan_piece_tokens(Index top_k, Index experts, Index slot_bytes) {
  const Index slots =
      std::max(piece_bytes / std::max<Index>(slot_bytes, 1), 2 * shortest_block * experts);
  return std::max<Index>(slots / std::max<Index>(top_k, 1), 1);
}

bool plan_whole_strips(Index strips, Index workers, RowSchedule wish) {
  if (wish != RowSchedule::automatic) return wish == RowSchedule::row_blocks;
  return workers == 1 || strips >= strips_per_worker * workers;
}

Index plan_waiting_rows(Index rows, Index team_rows, RowSchedule wish) {
  if (wish == RowSchedule::split_columns) return rows;
  return std::min(rows,
                  wish == RowSchedule::row_blocks ? team_rows : strips_per_worker * team_rows);
}

bool plan_encoding(Index strips, Index workers, Index values) {
  return strips < workers && conversion_cycles(values) > 2 * worker_cycles;
}

}  // namespace tilefold::detail
