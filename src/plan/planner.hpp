// Block sizes and policies, as pure functions of shapes and a Hardware. There are no tables of
// shapes, and nothing is timed. Costs are in cycles of one core.
#pragma once

#include "plan/hardware.hpp"
#include "plan/schedule.hpp"

namespace tilefold::detail {

/// A matmul as the planner sees it. `m` counts the rows of all the groups.
struct MatmulSize {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  Format weights = Format::int8;
};

/// What one panel of `rows` rows would take if only arithmetic, or only memory, limited it.
struct PanelCost {
  double compute;
  double memory;

  PanelCost(const MatmulSize& size, Index rows, const Hardware& hardware);

  /// The two overlap, though not perfectly.
  double cycles() const;
};

/// What the workspace depends on, so it follows from shapes alone and not from a group list.
struct Blocking {
  /// The most rows of A that a worker keeps staged.
  Index block_rows = 1;
  /// The blocks of 32 along K in one pass over the rows, with expanded and with packed weights.
  Index expanded_chunk = 0;
  Index packed_chunk = 0;
  /// A kernel takes at most so many panels at once, and so many panels times rows.
  Index batch_panels = 1;
  Index batch_rows = 1;
  /// The fewest panels that make a batch efficient.
  Index least_panels = 1;
  /// Why `block_rows` is what it is.
  const char* reason = "";
};

Blocking plan_blocks(const MatmulSize& size, const Hardware& hardware);

/// The Grid of a group of `rows` rows.
Grid plan_grid(const MatmulSize& size, Index rows, const Blocking& blocking,
               const Hardware& hardware);

/// The stride for buffer rows of `words` words. An odd number of cache lines spreads the rows over
/// all the sets of a cache.
constexpr Index bank_aware_stride(Index words, const Tuning& tuning) {
  constexpr Index line = cache_line / 4;
  return (divide_up(words, line) | (tuning.bank_aware_buffers ? 1 : 0)) * line;
}

/// How many of the hardware's workers are worth waking for `cycles` of work.
Index plan_workers(double cycles, Index available);

/// In a Crew, work on activations counts this many times. Its workers are polling already, and what
/// others have just written comes several times slower than a core's own data.
inline constexpr double crew_factor = 8;

/// `plan_workers` for some Grids. Where each worker would get only a few equal panels, these are
/// the fewest workers that finish in as many rounds: more would only take bandwidth from them.
Index plan_workers(std::span<const Grid> grids, Index available);

/// Shrinks the tiles of work that is so short that waiting for the last one would show.
void plan_tiles(std::span<Grid> grids, Index workers);

/// A worker stops joining its tiles into one item when that has so many panels.
Index plan_joined_panels(const Grid& grid);

/// The most tokens that an expert layer takes at once. Each of a token's slots needs `slot_bytes`.
Index plan_piece_tokens(Index top_k, Index experts, Index slot_bytes);

/// Whether each worker should finish whole rows, when the output needs them.
bool plan_whole_strips(Index strips, Index workers, RowSchedule wish);

/// How many of `rows` rows of results may wait at once under that choice, whatever the groups are.
/// `team_rows` is a block for each worker.
Index plan_waiting_rows(Index rows, Index team_rows, RowSchedule wish);

/// What quantizing or converting a row costs.
constexpr double conversion_cycles(Index columns) { return 50 + double(columns); }

/// Whether to convert the `values` of A in a phase of their own, because otherwise too many workers
/// would convert the same strip.
bool plan_encoding(Index strips, Index workers, Index values);

}  // namespace tilefold::detail
