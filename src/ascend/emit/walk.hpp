// The loops in which a core visits its tiles. A dense kernel follows a table of the planner's
// schedule. A grouped kernel learns its groups on the device, and works out its own run of tiles.
#pragma once

#include "ascend/emit/kernel.hpp"

namespace tilefold::ascend::detail {

/// The contents of a dense kernel's argument `schedule`.
std::vector<std::int32_t> schedule_table(const KernelSource& kernel);

class TileWalk {
 public:
  /// Declares `schedule` or `group_ends`.
  explicit TileWalk(KernelSource& kernel);

  /// `body` sees `first_row` and `rows`, and in a grouped kernel `group`.
  void row_blocks(const std::function<void()>& body);
  /// Within a block of rows. `body` sees `first_column` and `columns`, `tile`, which counts up by
  /// one on each core, and in a grouped kernel `across`, the tile's place along N.
  void tiles(const std::function<void()>& body);

 private:
  /// `body` sees `group_begin`, `group_end` and `blocks`, and takes the blocks of earlier groups.
  Writer::Values groups(const std::function<void(const std::string&)>& body);

  KernelSource& kernel_;
  Writer& writer_;
  Array table_;
};

/// The name of the index at which a grouped kernel's last group ends.
inline constexpr const char* grouped_rows = "row_after";

/// One slice of K. `begin` is an expression.
struct Slice {
  std::string begin;
  Index depth;
};

std::vector<Slice> every_slice(const KernelSource& kernel);

/// Carries `sums` through a loop over K. The compiler multiplies whole tensors, so a shallower last
/// slice follows the loop by itself.
Writer::Values along_k(
    KernelSource& kernel, Writer::Values sums,
    const std::function<Writer::Values(const Slice&, const Writer::Values&)>& body);

}  // namespace tilefold::ascend::detail
