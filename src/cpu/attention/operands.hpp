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

/// The rows of one head lie too far apart for the hardware to see them coming, so a loop over them
/// fetches the one that is so many ahead.
inline constexpr Index rows_ahead = 4;

inline void fetch_row(const View& matrix, Index row) {
  const Index step = cache_line / element_size(matrix.format);
  for (Index i = 0; i < matrix.shape.columns; i += step)
    __builtin_prefetch(element_address(matrix, row, i));
}

/// One head's keys or values: the rows of a matrix, or those that a list names.
struct CacheHead {
  View matrix;
  const std::int32_t* list = nullptr;

  Index row(Index key) const { return list == nullptr ? key : list[key]; }
  const std::byte* address(Index key) const { return element_address(matrix, row(key)); }

  /// The stride of a lone row may be anything.
  Index stride() const {
    return matrix.shape.rows > 1 ? matrix.strides.row * element_size(matrix.format) : 0;
  }

  /// Where some keys lie, unless a list scatters them. Nothing if a key is not contiguous.
  MemoryRows memory(Range keys) const {
    if (matrix.strides.column != 1) return {};
    return {reinterpret_cast<std::uintptr_t>(address(keys.begin)), stride(),
            row_bytes(matrix.format, matrix.shape.columns), keys.size()};
  }
};

/// Reads keys or values a chunk at a time.
class ChunkReader {
 public:
  /// For rows of up to `columns` values.
  ChunkReader(Arena& arena, const Team& team, Index columns);

  /// Some of the keys: where they lie if possible, and otherwise as padded floats.
  ChunkRows read(const CacheHead& head, Range keys);

  /// One key or value as padded floats, which last until the next call.
  const float* read_floats(const CacheHead& head, Index key);

  /// Among the values of each key `first + i` whose bit i is set, with NaN above Inf.
  float largest_magnitude(const CacheHead& head, Index first, std::uint64_t chosen);

  /// For the kernels' own copy of a chunk.
  float* scratch() const { return scratch_; }

 private:
  void convert(const CacheHead& head, Range keys);

  const Kernels& codecs_;
  const AttentionKernels& kernels_;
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

  void clear() { count_ = 0; }
  void append(const View& matrix, Index row);

  /// The dot products of `rows` with a chunk. `scores` is where those of the first belong.
  void score(Range rows, const ChunkRows& keys, float* scratch, float* scores, Upcoming& upcoming);

 private:
  const Kernels& codecs_;
  const AttentionKernels& kernels_;
  Index width_;
  float* values_;
  Index count_ = 0;
  /// Whether zeros follow the queries, up to a whole tile.
  bool is_padded_ = false;
};

}  // namespace tilefold::detail
