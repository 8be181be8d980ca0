#include "cpu/attention/operands.hpp"

#include "cpu/row_codec.hpp"

namespace tilefold::detail {

void load_padded(const Kernels& codecs, const View& matrix, Index row, float* to) {
  load_floats(codecs, matrix, row, to);
  std::fill(to + matrix.shape.columns, to + kernel_width(matrix.shape.columns), 0.0F);
}

ChunkReader::ChunkReader(Arena& arena, const Team& team, Index columns)
    : codecs_(team.kernels()),
      converted_(arena.take<float>(chunk_keys * kernel_width(columns))),
      scratch_(arena.take<float>(chunk_scratch(kernel_width(columns)))) {}

ChunkRows ChunkReader::read(const CacheHead& head, Range keys, const void* next) {
  const View& matrix = head.matrix;
  const Index width = kernel_width(matrix.shape.columns);
  if (matrix.strides.column == 1 && width == matrix.shape.columns) {
    const std::byte* first = head.address(keys.begin);
    // The stride of a lone row may be anything.
    const Index stride =
        matrix.shape.rows > 1 ? matrix.strides.row * element_size(matrix.format) : 0;
    const Index ahead =
        reinterpret_cast<std::intptr_t>(next) - reinterpret_cast<std::intptr_t>(first);
    ChunkRows rows = {first, stride, first_rows.data(), keys.size(), width, matrix.format, ahead};
    if (head.list != nullptr) {
      rows.data = element_address(matrix, 0);
      rows.indices = head.list + keys.begin;
    }
    return rows;
  }
  for (Index i = 0; i < keys.size(); ++i) {
    load_padded(codecs_, matrix, head.row(keys.begin + i), converted_ + i * width);
  }
  const auto* data = reinterpret_cast<const std::byte*>(converted_);
  return {
      data, width * Index{sizeof(float)}, first_rows.data(), keys.size(), width, Format::float32,
      0};
}

QueryRows::QueryRows(Arena& arena, const Team& team, Index capacity, Index columns)
    : codecs_(team.kernels()),
      kernels_(attention_kernels(team.isa())),
      width_(kernel_width(columns)),
      plain_(arena.take<float>(capacity * width_)),
      sorted_(arena.take<float>(capacity < many_queries ? 0 : score_rows(capacity) * width_)) {}

void QueryRows::append(const View& matrix, Index row) {
  load_padded(codecs_, matrix, row, plain_ + count_++ * width_);
}

void QueryRows::sort_columns() {
  const Index steps = width_ / dot_chains;
  for (; sorted_count_ < count_; ++sorted_count_) {
    const float* from = plain_ + sorted_count_ * width_;
    float* to = sorted_ + sorted_count_ * width_;
    for (Index step = 0; step < steps; ++step) {
      for (Index chain = 0; chain < dot_chains; ++chain) to[chain * steps + step] = *from++;
    }
  }
  std::fill(sorted_ + count_ * width_, sorted_ + score_rows(count_) * width_, 0.0F);
}

void QueryRows::score(Range rows, const ChunkRows& keys, float* scratch, float* scores) {
  if (rows.size() < many_queries) {
    return kernels_.score_few(keys, plain_ + rows.begin * width_, rows.size(), scores);
  }
  if (sorted_count_ < count_) sort_columns();
  kernels_.score_many(keys, sorted_ + rows.begin * width_, rows.size(), scratch, scores);
}

}  // namespace tilefold::detail
