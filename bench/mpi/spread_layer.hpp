// Measures a spread expert layer, and in the same race what the cost model needs to forecast it.
#pragma once

#include "bench/mpi/job.hpp"
#include "bench/mpi/projection.hpp"

namespace tilefold::bench {

struct SpreadCase {
  /// Each rank gets `top_k` of its experts, so that the layer fits on a small machine.
  Model model;
  Format format = Format::mxfp4;
  /// Of each rank.
  std::vector<std::int64_t> tokens;
  double seconds = 0;
  bool trace = false;
};

struct SpreadResult {
  Link link;
  ExpertCost cost;
  /// One of each for each of the case's `tokens`.
  std::vector<Timing> timings;
  std::vector<Forecast> forecasts;
  /// Of the last batch.
  std::vector<Trace> traces;
};

/// Throws if a sampled result differs from that of one process.
SpreadResult measure_spread_layer(const Job& job, const SpreadCase& its_case);

}  // namespace tilefold::bench
