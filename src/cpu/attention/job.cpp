#include "cpu/attention/job.hpp"

#include <atomic>
#include <memory>

#include "plan/planner.hpp"

namespace tilefold::detail {
namespace {

/// Enough rows that converting a chunk costs little beside multiplying it.
constexpr Index most_block_rows = 16 * query_tile;
constexpr Index most_abreast = 8;
/// Long contexts get lower blocks, so that a worker's scores stay within this many bytes.
constexpr Index score_bytes = Index{8} << 20;

}  // namespace

AttentionJob::AttentionJob(Arena& arena, const Team& team, std::span<const AttentionSequence> batch)
    : team_(team),
      batch_(batch),
      key_heads_(batch[0].key.shape.matrices),
      group_(batch[0].query.shape.matrices / key_heads_) {
  choose_blocks();
  memory_ = WorkerMemory(
      arena, workers_,
      abreast_ * (scratch_size<AttentionBlock>(team, size_) + Index{sizeof(AttentionBlock)}));
}

void AttentionJob::choose_blocks() {
  size_ = {0, 0, batch_[0].key.shape.columns, batch_[0].value.shape.columns};
  Index most_queries = 1;
  double cycles = 0;
  for (const AttentionSequence& sequence : batch_) {
    const Index queries = sequence.query.shape.rows;
    const Index keys = sequence.key_count();
    most_queries = std::max(most_queries, queries);
    size_.keys = std::max(size_.keys, keys);
    // Sixteen multiply-adds in a cycle, and reading a key costs as much as four queries do.
    cycles += double(queries * group_ + 4) * double(keys + chunk_keys) * double(key_heads_) *
              double(size_.key_width + size_.value_width) / 16;
  }
  const Index fitting = score_bytes / Index{sizeof(float)} / std::max<Index>(size_.keys, 1);
  const Index rows = std::clamp(fitting, 2 * many_queries, most_block_rows);
  block_heads_ = divide_up(group_, divide_up(group_, rows));
  block_queries_ = std::min(most_queries, rows / block_heads_);

  // The sum over keys has one order, so workers can only share out queries and heads.
  const auto tasks = [&] {
    Index count = 0;
    for (const AttentionSequence& sequence : batch_) count += task_count(sequence);
    return count;
  };
  workers_ = plan_workers(cycles, team_.workers());
  for (Index* size : {&block_queries_, &block_heads_}) {
    while (*size > 1 && tasks() < workers_) *size = divide_up(*size, 2);
  }
  workers_ = std::clamp<Index>(tasks(), 1, workers_);
  size_.rows = block_heads_ * block_queries_;

  // With few rows memory sets the pace, and a cache often holds a token's heads side by side.
  const Index singles = tasks();
  for (Index count = 2; count <= most_abreast && size_.rows < many_queries; ++count) {
    if (count * size_.rows <= std::max(fitting, 2 * many_queries) && key_heads_ % count == 0 &&
        singles / count % workers_ == 0)
      abreast_ = count;
  }
}

Index AttentionJob::task_count(const AttentionSequence& sequence) const {
  return key_heads_ / abreast_ * divide_up(group_, block_heads_) *
         divide_up(sequence.query.shape.rows, block_queries_);
}

/// A head's blocks follow each other, so that its keys stay in cache. Its last queries come first,
/// because under a causal mask they take longest.
AttentionTask AttentionJob::task(const AttentionSequence& sequence, Index index) const {
  const Range queries = {0, sequence.query.shape.rows};
  const Index query_blocks = divide_up(queries.size(), block_queries_);
  const Index head_blocks = divide_up(group_, block_heads_);
  const Index key_head = index / query_blocks / head_blocks * abreast_;
  const Range heads = {key_head * group_, (key_head + 1) * group_};
  return {&sequence, key_head, heads.chunk(index / query_blocks % head_blocks, block_heads_),
          queries.chunk(query_blocks - 1 - index % query_blocks, block_queries_)};
}

void AttentionJob::run_abreast(std::span<AttentionBlock> blocks, AttentionTask task,
                               const AttentionOptions& options) const {
  Index steps = 0;
  for (AttentionBlock& block : blocks) {
    block.begin(task, options);
    steps = std::max(steps, block.steps());
    ++task.key_head;
    task.heads = {task.heads.begin + group_, task.heads.end + group_};
  }
  // Each step waits until the next is known, whose memory it fetches.
  AttentionBlock* waiting = nullptr;
  Index waiting_step = 0;
  for (Index step = 0; step < steps; ++step) {
    for (AttentionBlock& block : blocks) {
      if (step >= block.steps()) continue;
      if (waiting != nullptr) waiting->step(waiting_step, block.address(step));
      waiting = &block;
      waiting_step = step;
    }
  }
  if (waiting != nullptr) waiting->step(waiting_step, waiting->address(waiting_step));
  for (AttentionBlock& block : blocks) block.finish();
}

void AttentionJob::run(const AttentionOptions& options) {
  std::atomic<Index> next = 0;
  team_.run(workers_, [&](Index worker) {
    Arena arena = memory_.of(worker);
    const std::span blocks(arena.take<AttentionBlock>(abreast_), abreast_);
    for (AttentionBlock& block : blocks) std::construct_at(&block, arena, team_, size_);
    Index index = next.fetch_add(1, std::memory_order_relaxed);
    Index first = 0;
    for (const AttentionSequence& sequence : batch_) {
      const Index end = first + task_count(sequence);
      for (; index < end; index = next.fetch_add(1, std::memory_order_relaxed)) {
        const AttentionTask its = task(sequence, index - first);
        const Range heads = {its.heads.begin, its.heads.end + (abreast_ - 1) * group_};
        team_.traced("attention", worker, &sequence - batch_.data(), its.queries, heads,
                     [&] { run_abreast(blocks, its, options); });
      }
      first = end;
    }
  });
}

}  // namespace tilefold::detail
