// The loops in which a core visits its tiles. Most kernels follow a table of the planner's
// schedule. One with groups of rows learns them on the device, and works out its own run of tiles.
#pragma once

#include "ascend/emit/kernel.hpp"

namespace tilefold::ascend::detail {

/// The contents of the argument `schedule`.
std::vector<std::int32_t> schedule_table(const KernelSource& kernel);

/// Consecutive values along K. `begin` and `end` are expressions.
struct Stretch {
  std::string begin;
  std::string end;
  /// The most values that it has, and whether it always has that many.
  Index most;
  bool is_fixed;
};

class TileWalk {
 public:
  /// Declares `group_ends`, `schedule`, and the scalars `rank` and `chunk`, where they are needed.
  /// The scalars become the indices `own_rank` and `own_chunk`.
  explicit TileWalk(KernelSource& kernel);

  /// `body` sees `first_row` and `rows`, and in a grouped kernel `group`.
  void row_blocks(const std::function<void()>& body);
  /// Within a block of rows. `body` sees `first_column` and `columns`, `tile`, which counts up by
  /// one on each core, and in a grouped kernel `across`, the tile's place along N.
  void tiles(const std::function<void()>& body);

  /// Within a tile: the parts of K, which are the ranks' slices, the groups along K, or else all of
  /// it. `body` sees `part`, which numbers them.
  Writer::Values parts(
      const Writer::Values& carried,
      const std::function<Writer::Values(const Stretch&, const Writer::Values&)>& body);
  void parts(const std::function<void(const Stretch&)>& body);

 private:
  /// `body` sees `group_begin`, `group_end` and `blocks`, and takes the blocks of earlier groups.
  Writer::Values groups(const std::function<void(const std::string&)>& body);

  KernelSource& kernel_;
  Writer& writer_;
  Array table_;
  Array group_ends_;
};

/// The name of the index at which a grouped kernel's last group ends.
inline constexpr const char* grouped_rows = "row_after";

/// Defines `vector`, which is 0 or 1 on a vector core.
void name_vector_core(Writer& writer);

/// Carries values through a loop over `whole`, in pieces of at most `step`. `counter` names the
/// beginning of each.
Writer::Values along(
    Writer& writer, const std::string& counter, const Stretch& whole, Index step,
    const Writer::Values& carried,
    const std::function<Writer::Values(const Stretch&, const Writer::Values&)>& body);
void along(Writer& writer, const std::string& counter, const Stretch& whole, Index step,
           const std::function<void(const Stretch&)>& body);

/// How many units of `values` a stretch has, as one side of a transfer.
Extent extent_of(Writer& writer, const Stretch& stretch, Index values = 1);

}  // namespace tilefold::ascend::detail
