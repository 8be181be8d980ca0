// Cuts a checked batch into blocks, and shares them among the workers. If there are many, a worker
// takes whole blocks as it becomes free. If there are few, as in decoding, the keys of each are
// split among the workers, who meet after each stage.
#pragma once

#include <atomic>
#include <span>

#include "cpu/attention/block.hpp"

namespace tilefold::detail {

class AttentionJob {
 public:
  /// The batch is not empty, and nor are its heads and widths.
  AttentionJob(Arena& arena, const Team& team, std::span<const AttentionSequence> batch);

  void run(const AttentionOptions& options);

 private:
  using Blocks = std::span<AttentionBlock* const>;

  void choose_blocks();
  bool choose_parts();
  /// The neighbouring heads of keys in a task. Split tasks have one.
  Index heads_in_task() const { return parts_ == 1 ? abreast_ : 1; }
  Index task_count() const;
  Index task_count(const AttentionSequence& sequence) const;
  AttentionTask task(const AttentionSequence& sequence, Index index) const;
  void construct(Index worker, Blocks blocks) const;
  void run_whole(Index worker, std::atomic<Index>& next, const AttentionOptions& options) const;
  void begin_part(Index index, Index part, const AttentionOptions& options) const;
  void run_split(Index worker, int stage, const AttentionOptions& options) const;

  const Team& team_;
  std::span<const AttentionSequence> batch_;
  Index key_heads_;
  /// The query heads that share a head of keys.
  Index group_;
  Index workers_ = 1;
  /// The most that a block has of each.
  Index block_heads_ = 1;
  Index block_queries_ = 1;
  /// The blocks that a worker walks through together, since a cache often holds a token's heads
  /// side by side.
  Index abreast_ = 1;
  /// Into how many the keys of a task are split.
  Index parts_ = 1;
  AttentionBlockSize size_ = {};
  AttentionBlock* blocks_ = nullptr;
  WorkerMemory memory_;
};

}  // namespace tilefold::detail
