#include "cpu/attention/job.hpp"

#include <memory>

namespace tilefold::detail {
namespace {

/// Enough rows that converting a chunk costs little beside multiplying it.
constexpr Index most_block_rows = 16 * query_tile;
constexpr Index most_abreast = 8;
/// Long contexts get lower blocks, so that a worker's scores stay within this many bytes.
constexpr Index score_bytes = Index{8} << 20;
/// Fewer keys in a part would not repay three more meetings of the workers.
constexpr Index least_part_keys = 4 * chunk_keys;

Index rows_that_fit(Index keys) {
  return std::max(score_bytes / Index{sizeof(float)} / std::max<Index>(keys, 1), 2 * many_queries);
}

/// Calls `take(block, upcoming)` with each block's share of the memory that they all read in
/// their step `step_of(block)`. Heads that lie side by side count as one wide row.
template <typename StepOf, typename Take>
void share_memory(std::span<AttentionBlock* const> blocks, const StepOf& step_of,
                  const Take& take) {
  MemoryRows own[most_abreast];
  const Index count = std::ssize(blocks);
  for (Index i = 0; i < count; ++i) own[i] = blocks[i]->memory_of(step_of(*blocks[i]));
  for (Index first = 0, end = 0; first < count; first = end) {
    MemoryRows joined = own[end++];
    while (end < count && own[end].first == joined.first + joined.bytes)
      joined.bytes += own[end++].bytes;
    joined.fetch_pages();
    for (Index i = first; i < end; ++i)
      take(*blocks[i], Upcoming(joined.share(i - first, end - first)));
  }
}

/// Gives each block its first chunk, then each its second, and so on. A round fetches the memory
/// of the next.
void walk_abreast(std::span<AttentionBlock* const> blocks, bool has_scores) {
  Index chunks = 0;
  for (const AttentionBlock* block : blocks) chunks = std::max(chunks, block->chunks());
  for (Index chunk = 0; chunk < chunks; ++chunk) {
    share_memory(
        blocks,
        [&](const AttentionBlock& block) { return (has_scores ? block.chunks() : 0) + chunk + 1; },
        [&](AttentionBlock& block, Upcoming&& upcoming) {
          if (chunk >= block.chunks()) return;
          has_scores ? block.add_values(chunk, upcoming) : block.score(chunk, upcoming);
        });
  }
}

enum class Stage : std::uint8_t { score, weigh, add_values, finish };
constexpr Stage all_stages[] = {Stage::score, Stage::weigh, Stage::add_values, Stage::finish};

void run_stage(Stage stage, std::span<AttentionBlock* const> blocks) {
  using Block = AttentionBlock;
  const auto in_each = [&](auto function) { std::ranges::for_each(blocks, function); };
  switch (stage) {
    case Stage::score:
      share_memory(
          blocks, [](const Block&) { return 0; },
          [](Block&, Upcoming&& first) { first.fetch_all(); });
      return walk_abreast(blocks, false);
    case Stage::weigh:
      in_each(&Block::weigh);
      return in_each(&Block::take_tallies);
    case Stage::add_values:
      in_each(&Block::begin_values);
      walk_abreast(blocks, true);
      return in_each(&Block::end_values);
    case Stage::finish:
      return in_each(&Block::finish);
  }
}

}  // namespace

AttentionJob::AttentionJob(Arena& arena, const Team& team, std::span<const AttentionSequence> batch)
    : team_(team),
      batch_(batch),
      key_heads_(batch[0].key.shape.matrices),
      group_(batch[0].query.shape.matrices / key_heads_) {
  choose_blocks();
  blocks_ = arena.take<AttentionBlock>(workers_ * abreast_);
  Arena counter;
  const ChunkReader reader(counter, team, std::max(size_.key_width, size_.value_width));
  memory_ =
      WorkerMemory(arena, workers_,
                   counter.size() + abreast_ * scratch_size<AttentionBlock>(team, size_, reader));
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
  workers_ = team_.workers_for(cycles);
  const auto limit_rows = [&](Index rows) {
    block_heads_ = divide_up(group_, divide_up(group_, rows));
    block_queries_ = std::min(most_queries, rows / block_heads_);
    size_.rows = block_heads_ * block_queries_;
  };
  limit_rows(most_block_rows);
  if (choose_parts()) return;

  limit_rows(std::min(rows_that_fit(size_.keys), most_block_rows));
  for (Index* size : {&block_queries_, &block_heads_}) {
    while (*size > 1 && task_count() < workers_) *size = divide_up(*size, 2);
  }
  workers_ = std::clamp<Index>(task_count(), 1, workers_);
  size_.rows = block_heads_ * block_queries_;

  // With few rows memory sets the pace, so a task takes neighbouring heads of keys.
  const Index singles = task_count();
  for (Index count = 2; count <= most_abreast && size_.rows < many_queries; ++count) {
    if (count * size_.rows <= rows_that_fit(size_.keys) && key_heads_ % count == 0 &&
        singles / count % workers_ == 0)
      abreast_ = count;
  }
}

/// Splits the keys if the tasks are too few or too unequal to keep every worker busy.
bool AttentionJob::choose_parts() {
  const Index tasks = task_count();
  if (tasks == 0) return false;
  // The workers form this many crews, and each crew shares the keys of its own tasks.
  Index crews = batch_.size() > 1 && tasks <= most_abreast ? 1 : std::gcd(tasks, workers_);
  // With few rows memory sets the pace, and it is fastest if a worker reads all of a token's heads.
  for (Index fewer = crews - 1; fewer > 0 && size_.rows < many_queries; --fewer) {
    if (tasks % fewer == 0 && workers_ % fewer == 0 && tasks / fewer <= most_abreast &&
        workers_ / fewer * least_part_keys <= size_.keys)
      crews = fewer;
  }
  Index parts = workers_ / crews;
  Index abreast = tasks / crews;
  if (abreast > most_abreast || parts * least_part_keys > size_.keys) {
    parts = std::min(workers_ / tasks, size_.keys / least_part_keys);
    abreast = 1;
  }
  if (parts < 2) return false;
  const Index keys = divide_up(divide_up(size_.keys, chunk_keys), parts) * chunk_keys;
  if (abreast * size_.rows > rows_that_fit(keys)) return false;
  parts_ = parts;
  abreast_ = abreast;
  workers_ = tasks / abreast * parts;
  size_.keys = keys;
  return true;
}

Index AttentionJob::task_count() const {
  Index count = 0;
  for (const AttentionSequence& sequence : batch_) count += task_count(sequence);
  return count;
}

Index AttentionJob::task_count(const AttentionSequence& sequence) const {
  return key_heads_ / heads_in_task() * divide_up(group_, block_heads_) *
         divide_up(sequence.query.shape.rows, block_queries_);
}

/// A head's blocks follow each other, so that its keys stay in cache. Its last queries come first,
/// because under a causal mask they take longest.
AttentionTask AttentionJob::task(const AttentionSequence& sequence, Index index) const {
  const Range queries = {0, sequence.query.shape.rows};
  const Index query_blocks = divide_up(queries.size(), block_queries_);
  const Index head_blocks = divide_up(group_, block_heads_);
  const Index key_head = index / query_blocks / head_blocks * heads_in_task();
  const Range heads = {key_head * group_, (key_head + 1) * group_};
  return {&sequence,
          key_head,
          heads.chunk(index / query_blocks % head_blocks, block_heads_),
          queries.chunk(query_blocks - 1 - index % query_blocks, block_queries_),
          {0, sequence.key_count()}};
}

void AttentionJob::construct(Index worker, Blocks blocks) const {
  Arena arena = memory_.of(worker);
  const ChunkReader reader(arena, team_, std::max(size_.key_width, size_.value_width));
  for (AttentionBlock* block : blocks) std::construct_at(block, arena, team_, size_, reader);
}

void AttentionJob::run_whole(Index worker, std::atomic<Index>& next,
                             const AttentionOptions& options) const {
  AttentionBlock* list[most_abreast];
  const std::span blocks(list, abreast_);
  std::iota(blocks.begin(), blocks.end(), blocks_ + worker * abreast_);
  construct(worker, blocks);
  Index index = worker;
  const auto claim = [&] {
    return team_.tuning().work_stealing ? next.fetch_add(1, std::memory_order_relaxed)
                                        : index + workers_;
  };
  Index first = 0;
  for (const AttentionSequence& sequence : batch_) {
    const Index end = first + task_count(sequence);
    for (; index < end; index = claim()) {
      AttentionTask its = task(sequence, index - first);
      const Range heads = {its.heads.begin, its.heads.end + (abreast_ - 1) * group_};
      team_.traced("attention", worker, &sequence - batch_.data(), its.queries, heads, [&] {
        for (AttentionBlock* block : blocks) {
          block->begin(its, options, {block, 1});
          ++its.key_head;
          its.heads = {its.heads.begin + group_, its.heads.end + group_};
        }
        for (const Stage stage : all_stages) run_stage(stage, blocks);
      });
    }
    first = end;
  }
}

void AttentionJob::begin_part(Index index, Index part, const AttentionOptions& options) const {
  const AttentionBlock::Parts parts(blocks_ + index * parts_, parts_);
  const AttentionSequence* sequence = batch_.data();
  while (index >= task_count(*sequence)) index -= task_count(*sequence++);
  AttentionTask its = task(*sequence, index);
  if (options.window > 0) {
    const Index before = std::max<Index>(0, its.keys.end - sequence->query.shape.rows + 1);
    its.keys.begin = std::max<Index>(0, before - options.window);
  }
  const Range chunks = Range{0, divide_up(its.keys.size(), chunk_keys)}.share(part, parts_);
  its.keys = its.keys.intersect(
      {its.keys.begin + chunks.begin * chunk_keys, its.keys.begin + chunks.end * chunk_keys});
  parts[part].begin(its, options, parts);
}

void AttentionJob::run_split(Index worker, int stage, const AttentionOptions& options) const {
  const Index first = worker / parts_ * abreast_;
  const Index part = worker % parts_;
  AttentionBlock* list[most_abreast];
  const std::span blocks(list, abreast_);
  for (Index i = 0; i < abreast_; ++i) blocks[i] = blocks_ + (first + i) * parts_ + part;
  if (stage == 0) {
    construct(worker, blocks);
    for (Index i = 0; i < abreast_; ++i) begin_part(first + i, part, options);
  }
  const AttentionTask& its = blocks[0]->task();
  team_.traced("attention part", worker, its.sequence - batch_.data(), its.queries, its.keys,
               [&] { run_stage(all_stages[stage], blocks); });
}

void AttentionJob::run(const AttentionOptions& options) {
  if (parts_ == 1) {
    std::atomic<Index> next = workers_;
    return team_.run(workers_, [&](Index worker) { run_whole(worker, next, options); });
  }
  for (int stage = 0; stage < std::ssize(all_stages); ++stage) {
    team_.run(workers_, [&](Index worker) { run_split(worker, stage, options); });
  }
}

}  // namespace tilefold::detail
