#include "cpu/attention/operands.hpp"

#include <bit>
#include <utility>

#include "cpu/row_codec.hpp"

namespace tilefold::detail {

void load_padded(const Kernels& codecs, const View& matrix, Index row, float* to) {
  load_floats(codecs, matrix, row, to);
  std::fill(to + matrix.shape.columns, to + kernel_width(matrix.shape.columns), 0.0F);
}

ChunkReader::ChunkReader(Arena& arena, const Team& team, Index columns)
    : codecs_(team.kernels()),
      kernels_(attention_kernels(team.isa())),
      converted_(arena.take<float>(chunk_keys * kernel_width(columns))),
      scratch_(arena.take<float>(chunk_scratch(kernel_width(columns)))) {}

ChunkRows ChunkReader::read(const CacheHead& head, Range keys) {
  const View& matrix = head.matrix;
  const Index width = kernel_width(matrix.shape.columns);
  if (matrix.strides.column == 1 && width == matrix.shape.columns) {
    ChunkRows rows = {head.address(keys.begin),
                      head.stride(),
                      first_rows.data(),
                      keys.size(),
                      width,
                      matrix.format};
    if (head.list != nullptr) {
      rows.data = element_address(matrix, 0);
      rows.indices = head.list + keys.begin;
    }
    return rows;
  }
  convert(head, keys);
  return ChunkRows::of_floats(converted_, keys.size(), width);
}

void ChunkReader::convert(const CacheHead& head, Range keys) {
  const View& matrix = head.matrix;
  const Index width = kernel_width(matrix.shape.columns);
  const bool is_transposed = matrix.strides.row == 1 && width == matrix.shape.columns;
  const auto are_neighbours = [&](Index first) {
    for (Index i = 1; i < width_step; ++i) {
      if (head.row(first + i) != head.row(first) + i) return false;
    }
    return true;
  };
  for (Index key = keys.begin; key < keys.end;) {
    float* to = converted_ + (key - keys.begin) * width;
    if (is_transposed && key + width_step <= keys.end && are_neighbours(key)) {
      kernels_.decode_columns(head.address(key),
                              matrix.strides.column * element_size(matrix.format), matrix.format,
                              width, to);
      key += width_step;
    } else {
      load_padded(codecs_, matrix, head.row(key++), to);
    }
  }
}

const float* ChunkReader::read_floats(const CacheHead& head, Index key) {
  Upcoming nothing;
  kernels_.decode(read(head, {key, key + 1}), scratch_, nothing);
  return scratch_;
}

float ChunkReader::largest_magnitude(const CacheHead& head, Index first, std::uint64_t chosen) {
  if (chosen == 0) return 0;
  const int skipped = std::countr_zero(chosen);
  ChunkRows rows = read(head, {first + skipped, first + Index(std::bit_width(chosen))});
  std::int32_t indices[chunk_keys];
  for (rows.count = 0; chosen != 0; chosen &= chosen - 1)
    indices[rows.count++] = rows.indices[std::countr_zero(chosen) - skipped];
  rows.indices = indices;
  Upcoming nothing;
  if (is_float(rows.format)) return kernels_.bound(rows, nothing);
  kernels_.decode(rows, scratch_, nothing);
  return kernels_.bound(ChunkRows::of_floats(scratch_, rows.count, rows.width), nothing);
}

// A tile's pointer into the queries ends up to a step past the last row.
QueryRows::QueryRows(Arena& arena, const Team& team, Index capacity, Index columns)
    : codecs_(team.kernels()),
      kernels_(attention_kernels(team.isa())),
      width_(kernel_width(columns)),
      values_(arena.take<float>(score_rows(capacity) * width_ + dot_chains)) {}

void QueryRows::append(const View& matrix, Index row) {
  load_padded(codecs_, matrix, row, values_ + count_++ * width_);
  is_padded_ = false;
}

void QueryRows::score(Range rows, const ChunkRows& keys, float* scratch, float* scores,
                      Upcoming& upcoming) {
  if (rows.size() >= many_queries && !std::exchange(is_padded_, true)) {
    std::fill(values_ + count_ * width_, values_ + score_rows(count_) * width_, 0.0F);
  }
  kernels_.score(keys, values_ + rows.begin * width_, rows.size(), scratch, scores, upcoming);
}

}  // namespace tilefold::detail
