// Brings stored weights into the layout of a View.
#include "checkpoint/weights.hpp"

#include <algorithm>

namespace tilefold::detail {
namespace {

/// `count` of the `total` equal rows that a tensor's bytes divide into.
Bytes rows_of(const StoredTensor& tensor, std::int64_t total, std::int64_t first,
              std::int64_t count) {
  const std::size_t row_bytes = tensor.bytes.size() / total;
  return tensor.bytes.subspan(first * row_bytes, count * row_bytes);
}

void read_transposed(const StoredWeights& weights, std::int64_t matrix, std::int64_t first,
                     const MutableView& out, ScaleRule rule, const Context& context) {
  const Shape& shape = weights.shape;
  const Bytes bytes = rows_of(*weights.data, shape.matrices, matrix, 1);
  View source(weights.format, {shape.rows, shape.columns}, bytes.data());
  source.strides = {0, 1, shape.rows};
  quantize(source.rows(first, out.shape.rows), out, {.scale_rule = rule}, context);
  weights.data->release(bytes);
}

void read_chunk(const StoredWeights& weights, std::int64_t matrix, std::int64_t first,
                const MutableView& out, ScaleRule rule, const Context& context) {
  if (weights.reader) return weights.reader({matrix, first, out.shape.rows}, out);
  const Shape& shape = weights.shape;
  const Bytes bytes = rows_of(*weights.data, shape.matrices * shape.rows,
                              matrix * shape.rows + first, out.shape.rows);
  quantize(View(weights.format, out.shape, bytes.data()), out, {.scale_rule = rule}, context);
  weights.data->release(bytes);
}

}  // namespace

bool StoredWeights::has(const StoredTensor* tensor) const {
  return std::ranges::count(tensors, tensor) + std::ranges::count(ignored, tensor) > 0;
}

std::int64_t StoredWeights::size_bytes() const {
  std::int64_t size = 0;
  for (const StoredTensor* tensor : tensors) size += std::ssize(tensor->bytes);
  return size;
}

void StoredWeights::transpose() {
  transposed = !transposed;
  std::swap(shape.rows, shape.columns);
}

std::int64_t StoredWeights::rows_per_chunk() const {
  constexpr std::int64_t chunk_bytes = 2 << 20;
  if (transposed) return shape.rows;
  const std::int64_t row_bytes = std::ssize(data->bytes) / (shape.matrices * shape.rows);
  return std::clamp<std::int64_t>(chunk_bytes / row_bytes, 1, shape.rows);
}

void StoredWeights::read(std::int64_t matrix, std::int64_t first, const MutableView& out,
                         ScaleRule rule, const Context& context) const {
  if (transposed && !reader) return read_transposed(*this, matrix, first, out, rule, context);
  const std::int64_t chunk = rows_per_chunk();
  for (std::int64_t row = 0; row < out.shape.rows; row += chunk) {
    const MutableView rows = out.rows(row, std::min(chunk, out.shape.rows - row));
    read_chunk(*this, matrix, first + row, rows, rule, context);
  }
}

void check_format_options(std::string_view caller, std::optional<Format> format,
                          std::int64_t group) {
  if (format && (*format == Format::int32 || is_blocks(*format))) {
    fail(caller, ": floats cannot become ", *format);
  }
  if (group < 0 || (group > 0 && !(format && is_grouped(*format)))) {
    fail(caller, ": group is ", group,
         ", but it must be positive and goes with int8, int4, uint4 or fp8_e4m3");
  }
}

std::int64_t group_or_default(Format format, std::int64_t group) {
  constexpr std::int64_t usual_group = 128;  // 4 bits are too few for one scale to serve a row
  return group == 0 && (format == Format::int4 || format == Format::uint4) ? usual_group : group;
}

void check_same_format(const StoredWeights& one, const StoredWeights& other) {
  if (one.format != other.format || one.group != other.group) {
    fail(one.data->label(), " and ", other.data->label(),
         " run as one matrix, so they must have one format and group size");
  }
}

Tensor matrix_for(const StoredWeights& stored, const Shape& shape, std::optional<Format> format,
                  std::int64_t group) {
  const Shape one = {shape.rows, shape.columns};
  if (!format || !is_float(stored.format)) return {stored.format, one, stored.group};
  return {*format, one, group_or_default(*format, group)};
}

Tensor unpacked_tensor(const StoredWeights& stored, const Shape& shape) {
  const bool q8_0 = stored.format == Format::q8_0;
  return {traits(stored.format).packs_to, shape,
          q8_0 ? traits(Format::q8_0).block_values : stored.group};
}

Tensor read_all(const StoredWeights& weights) {
  Tensor tensor = unpacked_tensor(weights, weights.shape);
  for (std::int64_t matrix = 0; matrix < weights.shape.matrices; ++matrix) {
    weights.read(matrix, 0, tensor.view().matrix(matrix), ScaleRule::floor, {});
  }
  return tensor;
}

}  // namespace tilefold::detail
