// This process as a rank of MPI_COMM_WORLD, and timing across all of them.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "bench/report/report.hpp"

namespace tilefold::bench {

/// Initializes MPI, and finalizes it. The other members are collective.
class Job {
 public:
  Job();
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;
  ~Job();

  int rank() const { return rank_; }
  int ranks() const { return ranks_; }

  /// Times the calls in turns, for about `seconds` altogether. The ranks start each together, and
  /// the slowest counts.
  std::vector<Timing> race(std::span<const std::function<void()>> calls, double seconds) const;

  /// The timeline of one call on each rank, for rank 0. Messages get tracks after the workers.
  std::vector<Trace> trace(const std::string& name,
                           const std::function<void(const Context&)>& call) const;

 private:
  int rank_ = 0;
  int ranks_ = 1;
};

}  // namespace tilefold::bench
