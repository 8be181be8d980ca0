// Brings queries, keys and values of any format, strides and width to the kernels.
#pragma once

#include "cpu/attention/kernels.hpp"
#include "cpu/team.hpp"
#include "formats/access.hpp"

namespace tilefold::detail {

/// Keeps the size of a workspace far from overflow.
inline constexpr Index max_float_width = Index{1} << 24;

constexpr Index kernel_width(Index columns) { return round_up(columns, width_step); }

/// Converts a row to floats, with zeros up to its `kernel_width`.
void load_padded(const Kernels& codecs, const View& matrix, Index row, float* to);

/// One head's keys or values: the rows of a matrix, or those that a list names.
struct CacheHead {
  View matrix;
  const std::int32_t* list = nullptr;

  Index row(Index key) const { return list == nullptr ? key : list[key]; }
  const std::byte* address(Index key) const { return element_address(matrix, row(key)); }
};

/// Reads keys or values a chunk at a time.
class ChunkReader {
 public:
  /// For rows of up to `columns` values.
  ChunkReader(Arena& arena, const Team& team, Index columns);

  /// Some of the keys: where they lie if possible, and otherwise as padded floats. The kernels
  /// will fetch the memory from `next` on, as if it had the same strides.
  ChunkRows read(const CacheHead& head, Range keys, const void* next);

  /// For the kernels' own copy of a chunk.
  float* scratch() const { return scratch_; }

 private:
  const Kernels& codecs_;
  float* converted_;
  float* scratch_;
};

/// A block of queries as floats.
class QueryRows {
 public:
  QueryRows(Arena& arena, const Team& team, Index capacity, Index columns);

  /// The rows of scores that `score` may write for so many queries.
  static constexpr Index score_rows(Index rows) {
    return rows < many_queries ? rows : rows + query_tile - 1;
  }

  void clear() { count_ = sorted_count_ = 0; }
  void append(const View& matrix, Index row);

  /// The dot products of `rows` with a chunk. `scores` is where those of the first belong.
  void score(Range rows, const ChunkRows& keys, float* scratch, float* scores);

 private:
  void sort_columns();

  const Kernels& codecs_;
  const AttentionKernels& kernels_;
  Index width_;
  float* plain_;
  /// With the columns of each chain together.
  float* sorted_;
  Index count_ = 0;
  Index sorted_count_ = 0;
};

}  // namespace tilefold::detail
