#include "checkpoint/scheme.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "support/arithmetic.hpp"

namespace tilefold::detail {
namespace {

/// Row r of `out` is column `first + r` of `in`. A few rows at a time, so that both stay in cache.
template <std::int64_t size>
void copy_columns(const std::byte* in, std::int64_t width, const RowSpan& rows, std::byte* out,
                  std::int64_t length) {
  constexpr std::int64_t band = 16;
  for (std::int64_t begin = 0; begin < rows.count; begin += band) {
    const std::int64_t end = std::min(begin + band, rows.count);
    for (std::int64_t i = 0; i < length; ++i) {
      for (std::int64_t row = begin; row < end; ++row) {
        std::memcpy(out + (row * length + i) * size, in + (i * width + rows.first + row) * size,
                    size);
      }
    }
  }
}

float from_e8m0(std::byte code) {
  constexpr int bias = 127;
  return code == std::byte{0xFF} ? NAN : std::ldexp(1.0F, static_cast<int>(code) - bias);
}

std::set<ScaleBlock> plain_blocks(const Dimensions& sizes, std::int64_t k) {
  std::set<ScaleBlock> blocks = {{0, 0}, {1, 0}, {128, 128}};
  if (!sizes.empty() && sizes.back() > 0 && k % sizes.back() == 0) {
    blocks.insert({1, k / sizes.back()});
  }
  return blocks;
}

}  // namespace

const StoredTensor* StoredModule::take(Suffixes suffixes) {
  const StoredTensor* tensor = store_.find(name_, suffixes);
  if (tensor != nullptr) taken_.push_back(tensor);
  return tensor;
}

const StoredTensor& StoredModule::need(Suffixes suffixes, std::string_view what) {
  const StoredTensor* tensor = take(suffixes);
  if (tensor == nullptr) fail_missing(what, suffixes);
  return *tensor;
}

const StoredTensor* StoredModule::sibling(std::string_view leaf) const {
  return store_.find(name_.substr(0, name_.rfind('.') + 1).append(leaf), weight_suffixes);
}

Dimensions StoredModule::parts(std::int64_t rows) const {
  // gpt-oss has gate and up in alternate rows, and other models order the rows of qkv_proj by head.
  constexpr std::string_view order_key[] = {"gate_up_order"};
  const LayerSettings settings = config.settings(Tower::language, 0);
  if (is_one_of(leaf(), {"gate_up_proj", "input_linear"}) && rows % 2 == 0 &&
      settings.text(order_key) != "interleaved" && config.model_type != "gpt_oss" &&
      store_.find(name_ + "_bias") == nullptr) {
    return {0, rows / 2};
  }
  if (leaf() != "qkv_proj" || config.model_type != "phi3") return {};
  constexpr std::string_view query_key[] = {"num_attention_heads"};
  constexpr std::string_view value_key[] = {"num_key_value_heads"};
  const std::int64_t queries = settings.count(query_key).value_or(0);
  const std::int64_t values = settings.count(value_key).value_or(queries);
  if (queries == 0 || values == 0 || rows % (queries + 2 * values) != 0) return {};
  const std::int64_t head = rows / (queries + 2 * values);
  return {0, queries * head, (queries + values) * head};
}

StoredWeights StoredModule::weights(Format format, const Shape& shape, std::int64_t group,
                                    StoredWeights::Reader reader) const {
  return {&data, format, shape, group, std::move(reader), taken_};
}

void StoredModule::refuse(std::string_view scheme) const {
  fail("unsupported quantization scheme: ", quote(name_), " uses ", printable(scheme));
}

void StoredModule::fail_missing(std::string_view what, Suffixes suffixes) const {
  fail(data.label(), " is quantized, but its ", what, " missing: there is no tensor such as ",
       quote(name_ + std::string(*suffixes.begin())));
}

void StoredModule::fail_misfit(const StoredTensor& tensor, std::string_view what) const {
  fail("the checkpoint is inconsistent: the ", what, ' ', tensor.label(),
       " do not fit the weights ", data.label());
}

Shape shape_of(const StoredTensor& tensor, const Dimensions& sizes) {
  if (sizes.size() < 2 || sizes.size() > 3 || tensor.elements() == 0) {
    fail(tensor.label(), " is not a matrix of weights, nor a stack of them");
  }
  return sizes.size() == 2 ? Shape{sizes[0], sizes[1]} : Shape{sizes[0], sizes[1], sizes[2]};
}

bool has_shape(const Dimensions& sizes, const Shape& shape, std::int64_t columns) {
  Dimensions expected = {shape.rows, columns};
  if (shape.rank == 3) expected.insert(expected.begin(), shape.matrices);
  if (sizes == expected) return true;
  expected.pop_back();
  return columns == 1 && sizes == expected;
}

void RowBytes::copy(const RowSpan& rows, void* out, std::int64_t size) const {
  const std::int64_t pitch = std::ssize(tensor->bytes) / (shape.matrices * shape.rows);
  Bytes bytes = tensor->bytes.subspan(rows.matrix * shape.rows * pitch, shape.rows * pitch);
  auto* to = static_cast<std::byte*>(out);
  if (turned == 0) {
    bytes = bytes.subspan(rows.first * pitch, rows.count * pitch);
    for (std::int64_t row = 0; row < rows.count; ++row) {
      std::memcpy(to + row * size, &bytes[row * pitch], size);
    }
  } else {
    (turned == 1 ? copy_columns<1> : copy_columns<4>)(bytes.data(), shape.rows, rows, to,
                                                      size / turned);
  }
  tensor->release(bytes);
}

void RowBytes::copy(const RowSpan& rows, const MutableView& out) const {
  copy(rows, out.data, elements_per_row(out.format, out.shape.columns));
}

Dimensions turn(Dimensions sizes, bool turned) {
  if (turned && sizes.size() > 1) std::swap(sizes.back(), sizes[sizes.size() - 2]);
  return sizes;
}

std::int64_t Grid::block_row(std::int64_t row) const {
  std::int64_t before = 0;
  std::int64_t start = 0;
  for (const std::int64_t next : parts) {
    if (next > row) break;
    before += divide_up(next - start, height);
    start = next;
  }
  return before + (row - start) / height;
}

void Grid::read(const RowSpan& rows, void* out) const {
  const std::int64_t begin = index(rows.matrix, rows.first, 0);
  std::vector<float> values(index(rows.matrix, rows.first + rows.count - 1, columns - 1) + 1 -
                            begin);
  const std::int64_t size = std::ssize(tensor->bytes) / tensor->elements();
  const Bytes bytes = tensor->bytes.subspan(begin * size, values.size() * size);
  if (size == 1) {
    std::ranges::transform(bytes, values.begin(), from_e8m0);
  } else {
    tensor->read_floats(begin, values);
  }
  tensor->release(bytes);
  auto* next = static_cast<float*>(out);
  for (std::int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const float* from = &values[index(rows.matrix, row, 0) - begin];
    for (std::int64_t column = 0; column < columns; ++column) {
      *next++ = from[column * strides.column];
    }
  }
}

std::optional<Grid> find_grid(const std::set<ScaleBlock>& stated, const StoredTensor& tensor,
                              Dimensions sizes, const Shape& shape, const Dimensions& parts) {
  // ModelOpt keeps the dimensions that it has reduced.
  if (shape.rank == 2 && sizes.size() == 4 && sizes[1] == 1 && sizes[3] == 1) {
    sizes = {sizes[0], sizes[2]};
  }
  for (const ScaleBlock& block : stated.empty() ? plain_blocks(sizes, shape.columns) : stated) {
    Shape blocks = shape;
    const std::int64_t columns = block.columns == 0 ? 1 : divide_up(shape.columns, block.columns);
    Grid grid{&tensor,
              block.rows == 0 ? shape.rows : block.rows,
              columns == 1 ? 0 : block.columns,
              columns,
              {},
              parts};
    blocks.rows = grid.block_row(shape.rows - 1) + 1;
    const std::int64_t count = blocks.rows * columns;
    const bool one_for_all = count == 1 && tensor.elements() == 1;
    if (one_for_all || (count == 1 && tensor.elements() == shape.matrices) ||
        (has_shape(sizes, blocks, columns) &&
         (block.rows <= 1 || std::ssize(sizes) == shape.rank))) {
      grid.strides = {one_for_all ? 0 : count, columns, 1};
      return grid;
    }
  }
  return std::nullopt;
}

Grid grid_of_scales(const StoredModule& module, const StoredTensor& scales, const Shape& shape,
                    bool turned) {
  // One scale for each row of a stack is [E, N] in either orientation.
  turned = turned && std::ssize(scales.shape) == shape.rank;
  const Dimensions sizes = turn(scales.shape, turned);
  const std::set<ScaleBlock>& stated = module.config.scale_blocks;
  std::optional<Grid> grid = find_grid(stated, scales, sizes, shape);
  if (!grid) grid = find_grid(stated, scales, sizes, shape, module.parts(shape.rows));
  if (!grid) module.fail_misfit(scales, "scales");
  if (turned) grid->strides = {grid->strides.matrix, 1, grid->block_row(shape.rows - 1) + 1};
  return *grid;
}

GlobalScales::GlobalScales(const StoredModule& module, const StoredTensor* tensor,
                           const Shape& shape, bool divides) {
  if (tensor == nullptr) return;
  const std::set<ScaleBlock> whole = {{0, 0}};
  std::optional<Grid> grid = find_grid(whole, *tensor, tensor->shape, shape);
  if (!grid) grid = find_grid(whole, *tensor, tensor->shape, shape, module.parts(shape.rows));
  if (!grid) module.fail_misfit(*tensor, "global scales");
  grid_ = *grid;
  factors_ = tensor->to_floats().values;
  tensor->release(tensor->bytes);
  for (float& factor : factors_) {
    const float stored = factor;
    if (divides) factor = 1 / factor;
    if (!(factor > 0 && std::isfinite(factor))) {
      fail("the global scale ", tensor->label(), " is ", stored,
           ", and must be positive and finite");
    }
  }
}

float GlobalScales::at(std::int64_t matrix, std::int64_t row) const {
  return factors_[grid_.index(matrix, row, 0)];
}

void GlobalScales::read(const RowSpan& rows, const MutableView& out) const {
  for (std::int64_t row = 0; row < rows.count; ++row) {
    static_cast<float*>(out.extras)[row] = at(rows.matrix, rows.first + row);
  }
}

void take_zero_offsets(StoredModule& module) {
  const Suffixes suffixes = {".weight_zero_point", ".weight_offset", ".qzeros", "_zero_point"};
  const StoredTensor* offsets = module.take(suffixes);
  if (offsets != nullptr && !offsets->is_zero()) {
    module.refuse("nonzero zero points (" + offsets->name + ')');
  }
}

}  // namespace tilefold::detail
