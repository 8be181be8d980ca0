// Cuts a checked batch into blocks, and shares them among the workers.
#pragma once

#include <span>

#include "cpu/attention/block.hpp"

namespace tilefold::detail {

class AttentionJob {
 public:
  /// The batch is not empty, and nor are its heads and widths.
  AttentionJob(Arena& arena, const Team& team, std::span<const AttentionSequence> batch);

  void run(const AttentionOptions& options);

 private:
  void choose_blocks();
  void run_abreast(std::span<AttentionBlock> blocks, AttentionTask task,
                   const AttentionOptions& options) const;
  Index task_count(const AttentionSequence& sequence) const;
  AttentionTask task(const AttentionSequence& sequence, Index index) const;

  const Team& team_;
  std::span<const AttentionSequence> batch_;
  Index key_heads_;
  /// The query heads that share a head of keys.
  Index group_;
  Index workers_ = 1;
  /// The most that a block has of each.
  Index block_heads_ = 1;
  Index block_queries_ = 1;
  /// The neighbouring heads of keys that one task walks through together, with a block for each.
  Index abreast_ = 1;
  AttentionBlockSize size_ = {};
  WorkerMemory memory_;
};

}  // namespace tilefold::detail
