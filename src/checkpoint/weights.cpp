// Brings stored weights into the layout of a View.
#include "checkpoint/weights.hpp"

#include <algorithm>
#include <array>
#include <cstring>

namespace tilefold::detail {
namespace {

/// `count` of the `total` equal rows that a tensor's bytes divide into.
Bytes rows_of(const StoredTensor& tensor, std::int64_t total, std::int64_t first,
              std::int64_t count) {
  const std::size_t row_bytes = tensor.bytes.size() / total;
  return tensor.bytes.subspan(first * row_bytes, count * row_bytes);
}

/// A block is a scale byte, and then 16 bytes of which byte j holds the values j and j + 16.
void unpack_gguf_mxfp4(Bytes blocks, const MutableView& out) {
  constexpr std::size_t half = mx_block / 2;
  auto* data = static_cast<std::byte*>(out.data);
  auto* scale = static_cast<std::byte*>(out.scales);
  for (; !blocks.empty(); blocks = blocks.subspan(1 + half), data += half) {
    *scale++ = blocks[0];
    std::array<std::byte, half> codes;
    std::memcpy(codes.data(), &blocks[1], half);
    for (std::size_t pair = 0; pair < half / 2; ++pair) {
      const std::byte even = codes[2 * pair];
      const std::byte odd = codes[2 * pair + 1];
      data[pair] = (even & std::byte{0x0F}) | odd << 4;
      data[pair + half / 2] = even >> 4 | (odd & std::byte{0xF0});
    }
  }
}

/// A block is a float16 scale, and then 32 values.
void unpack_gguf_q8(Bytes blocks, const MutableView& out, const Context& context) {
  constexpr std::int64_t values = 32;
  constexpr std::int64_t block_bytes = 2 + values;
  const std::int64_t count = std::ssize(blocks) / block_bytes;
  std::vector<std::uint16_t> scales(count);
  for (std::int64_t i = 0; i < count; ++i) {
    std::memcpy(&scales[i], &blocks[i * block_bytes], 2);
    std::memcpy(static_cast<std::byte*>(out.data) + i * values, &blocks[i * block_bytes + 2],
                values);
  }
  const Shape shape = {out.shape.rows, count / out.shape.rows};
  quantize(View(Format::float16, shape, scales.data()),
           MutableView(Format::float32, shape, out.scales), {}, context);
}

void read_scales(const StoredWeights& weights, std::int64_t matrix, std::int64_t first,
                 const MutableView& out) {
  const StoredTensor& scales = *weights.scales;
  const std::int64_t total = weights.shape.matrices * weights.shape.rows;
  const std::int64_t row = matrix * weights.shape.rows + first;
  const std::int64_t per_row = scales_per_row(out.format, out.shape.columns, out.group);
  if (scales.elements() != total * per_row) {  // one scale for the whole matrix
    auto* values = static_cast<float*>(out.scales);
    scales.read_floats(matrix, {values, 1});
    std::fill_n(values + 1, out.shape.rows - 1, *values);
    return scales.release(scales.bytes);
  }
  const Bytes bytes = rows_of(scales, total, row, out.shape.rows);
  if (is_mx(out.format)) {
    std::memcpy(out.scales, bytes.data(), bytes.size());
  } else {
    scales.read_floats(row * per_row,
                       std::span(static_cast<float*>(out.scales), out.shape.rows * per_row));
  }
  scales.release(bytes);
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
  const Shape& shape = weights.shape;
  const Bytes bytes = rows_of(*weights.data, shape.matrices * shape.rows,
                              matrix * shape.rows + first, out.shape.rows);
  if (is_float(weights.format)) {
    quantize(View(weights.format, out.shape, bytes.data()), out, {.scale_rule = rule}, context);
  } else if (weights.format == out.format) {
    std::memcpy(out.data, bytes.data(), bytes.size());
    if (weights.scales != nullptr) read_scales(weights, matrix, first, out);
  } else if (weights.format == Format::ggml_mxfp4) {
    unpack_gguf_mxfp4(bytes, out);
  } else {
    unpack_gguf_q8(bytes, out, context);
  }
  weights.data->release(bytes);
}

}  // namespace

std::int64_t StoredWeights::size_bytes() const {
  return std::ssize(data->bytes) + (scales == nullptr ? 0 : std::ssize(scales->bytes));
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
  if (transposed) return read_transposed(*this, matrix, first, out, rule, context);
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
  if (group < 0 || (group > 0 && format != Format::int8)) {
    fail(caller, ": group is ", group, ", but it must be positive and goes with int8");
  }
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
  if (format && is_float(stored.format)) return {*format, one, group};
  return {stored.format, one, stored.group};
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
