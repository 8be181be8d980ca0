// Runs operations by their plans, in up to three parallel phases.
//
//   encode     converts rows of A once, if several workers or experts would each convert them
//   multiply   hands the schedule's tiles to a MatmulKernel, and its sums to an Epilogue
//   finish     the row pass, for rows whose columns several workers shared
#pragma once

#include <atomic>

#include "cpu/operation.hpp"

namespace tilefold::detail {

class Job {
 public:
  /// Lays out `count` operations, which `describe` may be asked for more than once, with at most
  /// `max_parts` parts in all. The size depends on shapes alone.
  /// A Job that only plans may take its `buffers` from an Arena that has no memory.
  Job(Arena& arena, const Team& team, Index count, FunctionRef<Operation(Index)> describe,
      Index max_parts, Arena* buffers = nullptr);
  Job(Arena& arena, const Team& team, const Operation& op, Index max_parts)
      : Job(
            arena, team, 1, [&op](Index) { return op; }, max_parts) {}

  /// Parts come in the order of their operations.
  void add(const Part& part);

  /// What `run` will do with the parts so far.
  struct Outline {
    Index workers;
    std::span<const Grid> grids;
  };
  Outline plan();

  /// Runs the parts so far, and forgets them.
  void run();

 private:
  struct Entry {
    Operation op;
    /// Room for `encoded_rows` EncodedRows, and for `waiting_rows` rows of results.
    std::byte* encoded;
    Index encoded_rows;
    float* waiting;
    Index waiting_rows;
    Index strips = 0;
  };

  /// The steps that have been claimed from each end of a worker's share.
  struct alignas(cache_line) Queue {
    Schedule::Share share;
    std::atomic<std::uint64_t> claimed;
  };

  class Worker;

  Entry lay_out(Arena& arena, const Operation& op) const;
  void encode(Entry& entry, Index workers);
  void multiply(Index workers);
  void finish();

  const Team& team_;
  std::span<Entry> entries_;
  Part* parts_;
  Grid* grids_;
  Queue* queues_;
  WorkerMemory memory_;
  Index part_count_ = 0;
};

}  // namespace tilefold::detail
