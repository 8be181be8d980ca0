// The two matmul collectives against their serial baseline: MPI_Alltoall and `matmul` in turn.
#pragma once

#include "bench/mpi/job.hpp"
#include "bench/workloads.hpp"

namespace tilefold::bench {

enum class Collective : std::uint8_t { all_to_all_matmul, matmul_all_to_all };

struct OverlapCase {
  Collective collective = Collective::all_to_all_matmul;
  /// Of each rank's own matmul. The ranks share K out among them in the first collective, and N in
  /// the second.
  MatmulShape shape;
  /// Of both operands. The output is bfloat16.
  Format format = Format::int8;
  /// The counts to time, with 0 for the plan's.
  std::vector<std::int64_t> chunks = {0};
  double seconds = 0;
  bool trace = false;
};

struct Overlap {
  /// What each rank sends to the others.
  std::int64_t bytes = 0;
  std::int64_t planned_chunks = 0;
  /// MPI_Alltoall, with the copy that puts its blocks in order.
  Timing exchange;
  Timing matmul;
  Timing serial;
  /// One for each of the case's `chunks`.
  std::vector<Timing> pipelined;
  std::vector<Trace> traces;

  double hidden(const Timing& ours) const {
    return (serial.seconds - ours.seconds) / exchange.seconds;
  }
};

/// Throws if any result differs from the baseline's.
Overlap measure_overlap(const Job& job, const OverlapCase& its_case);

}  // namespace tilefold::bench
