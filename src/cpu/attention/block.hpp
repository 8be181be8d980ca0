// One worker's attention for a block of queries that share their keys, over all of those keys or
// over a part of them. It has four stages: `score`, `weigh`, `add_values` and `finish`. Each needs
// the stage before it to have ended in all the parts.
#pragma once

#include <span>

#include "cpu/attention/operands.hpp"
#include "cpu/attention/tally.hpp"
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
  Range keys;

  Index rows() const { return heads.size() * queries.size(); }
  Index head(Index row) const { return heads.begin + row % heads.size(); }
  Index query(Index row) const { return queries.begin + row / heads.size(); }
};

class AttentionBlock {
 public:
  /// The blocks that have the same rows and between them all the keys, this one among them.
  using Parts = std::span<AttentionBlock>;

  /// The blocks of one worker share a reader.
  AttentionBlock(Arena& arena, const Team& team, const AttentionBlockSize& size,
                 const ChunkReader& reader);

  void begin(const AttentionTask& task, const AttentionOptions& options, Parts parts);
  const AttentionTask& task() const { return task_; }

  /// `score` and `add_values` take each chunk in turn, and meanwhile fetch what is upcoming.
  Index chunks() const { return chunk_count_; }
  /// The steps are the chunks of keys, and then those of values. Nothing follows the last.
  MemoryRows memory_of(Index step) const;

  void score(Index chunk, Upcoming& upcoming);
  /// `weigh` fetches the values that `take_tallies` samples.
  void weigh();
  void take_tallies();
  void begin_values();
  void add_values(Index chunk, Upcoming& upcoming);
  void end_values() { kernels_.settle_sums(sums_, task_.rows()); }
  /// Writes this part's share of the rows.
  void finish();

 private:
  /// Keys that some of the block sees, and the rows outside which none does.
  struct Chunk {
    Range keys;
    Range rows;

    bool has_row(Index row) const { return row >= rows.begin && row < rows.end; }
  };

  /// What a row takes from its head.
  struct HeadOptions {
    float sink;
    float slope;
  };

  void begin_rows(const AttentionOptions& options);
  void find_chunks();
  void fetch_sample(Index row, Index chunk, std::uint32_t bits) const;
  Tally::Sample sample(Index row, const ExtremeWeight& extreme, std::uint32_t bits);
  Tally whole_tally(Index row) const;
  template <typename Visit>
  void for_each_term(Index row, const Visit& visit);
  void add_values_with_care(Index row, const Tally& tally, double* exact);

  float* scores(Index chunk, Index row) const {
    return scores_ + (chunk * QueryRows::score_rows(task_.rows()) + row) * chunk_keys;
  }
  float* masses(Index chunk, Index row) const { return masses_ + chunk * task_.rows() + row; }

  const Kernels& codecs_;
  const AttentionKernels& kernels_;
  QueryRows queries_;
  ChunkReader reader_;
  Visibility* visibility_;
  HeadOptions* head_options_;
  Softmax* softmax_;
  Tally* tallies_;
  ValueSums sums_;
  float* bias_;
  Chunk* chunks_;
  float* masses_;
  float* scores_;

  AttentionTask task_ = {};
  Parts parts_;
  Scoring scoring_ = {};
  CacheHead keys_;
  CacheHead values_;
  Index chunk_count_ = 0;
  /// Of all the values in the chunks, hidden or not.
  float value_bound_ = 0;
};

}  // namespace tilefold::detail
