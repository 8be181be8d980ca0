// What the planner knows about a processor.
#pragma once

#include "support/arithmetic.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold::detail {

/// An instruction set's row of block sizes for one kernel. Sizes are in words per 32 values of K.
struct TileShape {
  /// The height of the tallest tile.
  Index rows;
  /// Multiply-adds per cycle and core.
  Index rate;
  /// Of a row of activations, as the tiles read it.
  Index a_words;
  /// Of a column of weights once it is expanded, or 0 if the tiles only read it packed.
  Index expanded_words;
  /// The format that the tiles can read packed, and up to how many rows that beats expanding.
  Format direct_format;
  Index direct_rows;
  /// The blocks of K in one pass over the rows, or 0 to leave that to the planner.
  Index chunk = 0;
  /// Whether the kernel takes several panels at once, and then cuts K itself to fit the cache.
  bool takes_batches = false;

  constexpr bool reads_packed(Format format, Index block_rows) const {
    return format == direct_format && block_rows <= direct_rows;
  }
};

/// A `direct_rows` without limit.
inline constexpr Index any_rows = Index{1} << 62;

/// In bytes. The first two belong to one core, and the third is shared.
struct Caches {
  Index l1 = Index{32} << 10;
  Index l2 = Index{512} << 10;
  Index l3 = Index{16} << 20;
};

struct Hardware {
  TileShape tile;
  Caches caches;
  Index workers;

  /// Bytes per cycle that memory delivers to one core, and to all of them together.
  static constexpr Index core_bandwidth = 8;
  static constexpr Index socket_bandwidth = 128;

  constexpr double bandwidth_per_worker() const {
    return std::min<double>(core_bandwidth, double{socket_bandwidth} / double(workers));
  }
};

/// This machine's caches, with the defaults above for any that the system does not report.
const Caches& host_caches();

}  // namespace tilefold::detail
