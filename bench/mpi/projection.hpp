// A cost model of one call of a spread expert layer. It is a pure function: it takes a real routing
// through the layer's schedule on each rank, with measured costs for experts and for the link.
#pragma once

#include <vector>

#include "bench/workloads.hpp"

namespace tilefold::bench {

struct Link {
  /// What each rank can send, while it receives as much.
  double bytes_per_second = 0;
  double latency = 0;
};

/// How long a rank takes to run some rows through one expert whose weights are not in cache.
struct ExpertCost {
  struct Point {
    double rows;
    double seconds;
  };
  /// With rising rows, from 1.
  std::vector<Point> points;

  /// On straight lines between the points, and in proportion beyond the last.
  double seconds(double rows) const;
};

/// Each figure is that of the rank for which it is largest.
struct Forecast {
  double seconds = 0;
  /// What the arithmetic alone would take, and the messages alone.
  double compute = 0;
  double transfer = 0;
};

/// Experts and tokens are shared out evenly. `ids` is `[tokens of all the ranks, top_k]`, and
/// tokens travel as `precise`.
Forecast forecast(const Model& model, std::span<const std::int32_t> ids, std::int64_t ranks,
                  const ExpertCost& cost, const Link& link);

}  // namespace tilefold::bench
