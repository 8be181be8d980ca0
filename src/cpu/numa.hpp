// The NUMA nodes that a Crew's workers are on. Each node owns a slice of every matrix's panels: its
// workers multiply that slice first, and its memory holds the slice's pages.
#pragma once

#include <mutex>
#include <set>
#include <vector>

#include "formats/weights.hpp"

namespace tilefold::detail {

class Team;

/// Slice `index` of `count`. Matrices take turns at having the larger slices, so that all nodes get
/// the same work.
constexpr Range node_slice(Index panels, Index matrix, Index index, Index count) {
  const auto edge = [=](Index i) { return (i * panels + matrix % count) / count; };
  return {edge(index), edge(index + 1)};
}

/// The system's number for the node that this thread is running on.
int current_node();

class Nodes {
 public:
  /// The nodes with these numbers, which may be repeated.
  explicit Nodes(const std::vector<int>& numbers);

  Index count() const { return std::ssize(numbers_); }

  /// Among these nodes, or else 0.
  Index index_of(int number) const;

  /// Moves the pages of each slice to its node, once for any weights. Pages that are not in memory
  /// will land there when their owner first reads them. It does nothing under a memory policy of
  /// the user's, and the system leaves alone the pages that another process has mapped.
  void place(const Team& team, const Weights& weights);

 private:
  std::vector<int> numbers_;
  std::mutex mutex_;
  std::set<const void*> placed_;
};

}  // namespace tilefold::detail
