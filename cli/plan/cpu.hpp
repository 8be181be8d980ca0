// What the CPU back end would do with a matmul, found by planning it without any data.
#pragma once

#include "cpu/operation.hpp"

namespace tilefold::cli {

using detail::Index;

struct PlanRequest {
  Index m = 0;
  Index n = 0;
  Index k = 0;
  /// The rows are shared evenly among this many matrices of weights.
  Index experts = 1;
  Format weights = Format::mxfp4;
  Format output = Format::bfloat16;
  MatmulOptions options;
};

struct CpuPlan {
  detail::Path path;
  detail::Hardware hardware{};
  detail::Blocking blocking;
  /// That of the expert with the most rows.
  detail::Grid grid;
  bool expands = false;
  bool has_row_pass = false;
  Index workers = 0;
  Index tiles = 0;
  /// What each worker would take, in cycles, if only arithmetic or only memory limited it.
  double compute_cycles = 0;
  double memory_cycles = 0;
  /// The mean share of the work over the largest, before any is stolen.
  double balance = 0;
  std::size_t workspace = 0;

  Index chunk_values() const {
    return mx_block * (expands ? blocking.expanded_chunk : blocking.packed_chunk);
  }
  bool is_compute_bound() const { return compute_cycles >= memory_cycles; }
};

/// Plans for the instruction set and thread count in use.
CpuPlan plan_for_cpu(const PlanRequest& request);

}  // namespace tilefold::cli
