// Runs operations by their plans, in up to three parallel phases.
//
//   encode     converts rows of A once, if several workers or experts would each convert them
//   multiply   hands the schedule's tiles to a MatmulKernel, and its sums to an Epilogue
//   finish     the row pass, for rows whose columns several workers shared
#pragma once

#include <atomic>

#include "cpu/calls.hpp"
#include "cpu/operation.hpp"

namespace tilefold::detail {

class Job {
 public:
  /// Lays out `count` operations, which `describe` may be asked for more than once, with at most
  /// `max_parts` parts in all. The size depends on shapes alone.
  /// What matters only during a run comes from `buffers` if they are given. A Job that only plans
  /// needs no memory in that Arena.
  Job(Arena& arena, const Team& team, Index count, FunctionRef<Operation(Index)> describe,
      Index max_parts, Arena* buffers = nullptr);
  Job(Arena& arena, const Team& team, const Operation& op, Index max_parts,
      Arena* buffers = nullptr)
      : Job(
            arena, team, 1, [&op](Index) { return op; }, max_parts, buffers) {}

  /// Parts come in the order of their operations.
  void add(const Part& part);
  void clear() { part_count_ = 0; }

  /// What `run` will do with the parts so far.
  struct Outline {
    Index workers;
    std::span<const Grid> grids;
  };
  Outline plan();

  /// Runs what has been planned, as often as it is called.
  void execute();

  /// Plans and runs the parts so far, and forgets them. If the last ones differed from them only in
  /// where their operands lie, as the experts of two tokens do, their plan serves again.
  void run();

  void fetch_plan() const;

  /// Once it is planned: how many tasks multiply, and the weights that each begins with.
  Index tasks() const { return workers_; }
  FirstReads first_reads(Index task) const;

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
    std::atomic<std::uint64_t> claimed;
  };

  /// What a work item multiplies.
  struct Item {
    const Part& part;
    Range rows;
    Range panels;
    bool is_whole_strip;
  };

  class Worker;

  Entry lay_out(Arena& arena, const Operation& op) const;
  Range slice_of(Index grid) const;
  Item item(const Work& work) const;
  Item joined(const Schedule::Share& share, Range& steps) const;
  void encode(Entry& entry);
  void multiply();
  void drain(Worker& worker, Index owner, bool is_own) const;
  void finish();

  const Team& team_;
  std::span<Entry> entries_;
  Part* parts_;
  /// Those of every part for the first NUMA node, then for the second, and so on.
  Grid* grids_;
  Queue* queues_;
  WorkerMemory memory_;
  Index part_count_ = 0;
  /// The parts of the plan, or 0 if one has changed its shape since.
  Index planned_parts_ = 0;
  Index slices_ = 1;
  Index workers_ = 0;
  std::optional<Schedule> schedule_;
};

}  // namespace tilefold::detail
