// Follows who has read and written each part of each buffer.
#pragma once

#include <vector>

#include "ascend/graph.hpp"

namespace tilefold::ascend::detail {

/// Two accesses to one place, at least one a write, in no order. `first` should come first.
struct Race {
  Node first;
  Node second;
  int allocation;
  bool first_writes;
  bool second_writes;
  /// The first element that both touch, counted row by row.
  Index element;
};

struct UnwrittenRead {
  Node read;
  Buffer part;
  /// A write to the same rows that left `part` out, or `no_node`.
  Node neighbour;
};

/// Each list has one entry for each combination of source lines.
struct Accesses {
  std::vector<Race> races;
  std::vector<UnwrittenRead> unwritten;
  /// As `walk` returns it.
  std::vector<Node> stuck;
};

Accesses follow_accesses(const Recording& recording, const Graph& graph);

}  // namespace tilefold::ascend::detail
