// One worker's attention for a block of queries that share their keys. It goes through the keys
// twice: for all the scores and their maxima, and then for the weights and the values.
#pragma once

#include "cpu/attention/operands.hpp"
#include "cpu/attention/visibility.hpp"

namespace tilefold::detail {

/// What a block must have room for.
struct AttentionBlockSize {
  Index rows;
  Index keys;
  Index key_width;
  Index value_width;
};

/// A row of the block is one head of one query. The rows of a query are neighbours.
struct AttentionTask {
  const AttentionSequence* sequence;
  Index key_head;
  Range heads;
  Range queries;

  Index rows() const { return heads.size() * queries.size(); }
  Index head(Index row) const { return heads.begin + row % heads.size(); }
  Index query(Index row) const { return queries.begin + row / heads.size(); }
};

class AttentionBlock {
 public:
  AttentionBlock(Arena& arena, const Team& team, const AttentionBlockSize& size);

  /// A task is `begin`, then each step in order, then `finish`. A step scores one chunk of keys or
  /// adds one chunk of values, and meanwhile fetches the memory from `next` on.
  void begin(const AttentionTask& task, const AttentionOptions& options);
  Index steps() const { return 2 * chunk_count_; }
  void step(Index index, const void* next);
  void finish();

  /// Where the memory that a step reads begins.
  const void* address(Index step) const;

 private:
  /// Keys that some of the block sees, and the rows outside which none does.
  struct Chunk {
    Range keys;
    Range rows;
  };

  void begin_rows(const AttentionOptions& options);
  void find_chunks();
  void score(Index chunk, const void* next);
  void add_values(Index chunk, const void* next);
  void add_values_with_care(Index row);

  float* scores(Index chunk, Index row) const {
    return scores_ + (chunk * QueryRows::score_rows(task_.rows()) + row) * chunk_keys;
  }

  const Kernels& codecs_;
  const AttentionKernels& kernels_;
  Index sum_width_;
  QueryRows queries_;
  ChunkReader reader_;
  Visibility* visibility_;
  Softmax* softmax_;
  float* sinks_;
  float* sums_;
  float* bias_;
  Chunk* chunks_;
  float* scores_;

  AttentionTask task_ = {};
  Scoring scoring_ = {};
  CacheHead keys_;
  CacheHead values_;
  Index chunk_count_ = 0;
};

}  // namespace tilefold::detail
