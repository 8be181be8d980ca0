#include "reference/elements.hpp"

#include <cstring>

#include "reference/codecs.hpp"

namespace tilefold::reference {
namespace {

std::int64_t row_offset(const Shape& shape, const Strides& strides, std::int64_t row) {
  if (shape.rank < 3) return row * strides.row;
  return row / shape.rows * strides.matrix + row % shape.rows * strides.row;
}

std::int64_t data_offset(const View& view, std::int64_t row, std::int64_t column) {
  const std::int64_t element = has_nibbles(view.format) ? column / 2 : column;
  return (row_offset(view.shape, view.strides, row) + element * view.strides.column) *
         element_bytes(view.format);
}

std::int64_t scale_offset(const View& view, std::int64_t row, std::int64_t index) {
  return (row_offset(view.shape, view.scale_strides, row) + index * view.scale_strides.column) *
         scale_bytes(view.format);
}

std::int64_t extra_bytes(const View& view) { return view.format == Format::uint4 ? 1 : 4; }

std::int64_t extra_offset(const View& view, std::int64_t row, std::int64_t index) {
  return (row_offset(view.shape, view.extra_strides, row) + index * view.extra_strides.column) *
         extra_bytes(view);
}

template <typename Word>
std::uint32_t load_as(const void* address) {
  Word word;
  std::memcpy(&word, address, sizeof word);
  return word;
}

std::uint32_t load(const void* base, std::int64_t offset, std::int64_t size) {
  const void* address = static_cast<const std::byte*>(base) + offset;
  if (size == 1) return load_as<std::uint8_t>(address);
  return size == 2 ? load_as<std::uint16_t>(address) : load_as<std::uint32_t>(address);
}

void store(void* base, std::int64_t offset, std::int64_t size, std::uint32_t code) {
  std::memcpy(static_cast<std::byte*>(base) + offset, &code, size);  // little-endian
}

}  // namespace

GgmlWeight ggml_weight_at(const View& view, std::int64_t row, std::int64_t column) {
  const GgmlType& type = ggml_type(view.format);
  const std::int64_t offset = data_offset(view, row, column / type.block_values * type.block_bytes);
  return type.weight(static_cast<const std::uint8_t*>(view.data) + offset,
                     static_cast<int>(column % type.block_values));
}

std::uint32_t code_at(const View& view, std::int64_t row, std::int64_t column) {
  const std::uint32_t code =
      load(view.data, data_offset(view, row, column), element_bytes(view.format));
  return has_nibbles(view.format) ? (code >> (column % 2 * 4)) & 0xF : code;
}

void set_code(const MutableView& view, std::int64_t row, std::int64_t column, std::uint32_t code) {
  if (has_nibbles(view.format)) {
    const bool last = column + 1 == view.shape.columns;
    code = column % 2 == 1 ? code << 4 | code_at(view, row, column - 1)
                           : code | (last ? 0 : code_at(view, row, column + 1) << 4);
  }
  store(view.data, data_offset(view, row, column), element_bytes(view.format), code);
}

std::uint32_t scale_code_at(const View& view, std::int64_t row, std::int64_t index) {
  return load(view.scales, scale_offset(view, row, index), scale_bytes(view.format));
}

void set_scale_code(const MutableView& view, std::int64_t row, std::int64_t index,
                    std::uint32_t code) {
  store(view.scales, scale_offset(view, row, index), scale_bytes(view.format), code);
}

std::uint32_t extra_code_at(const View& view, std::int64_t row, std::int64_t index) {
  return load(view.extras, extra_offset(view, row, index), extra_bytes(view));
}

void set_extra_code(const MutableView& view, std::int64_t row, std::int64_t index,
                    std::uint32_t code) {
  store(view.extras, extra_offset(view, row, index), extra_bytes(view), code);
}

double global_scale(const View& view, std::int64_t row) {
  if (!is_nvfp4(view.format) || view.extras == nullptr) return 1;
  return decode(Format::float32, extra_code_at(view, row, 0));
}

double element_at(const View& view, std::int64_t row, std::int64_t column) {
  const double element = decode(view.format, code_at(view, row, column));
  if (view.format != Format::uint4) return element;
  return element - extra_code_at(view, row, view.group == 0 ? 0 : column / view.group);
}

double scale_at(const View& view, std::int64_t row, std::int64_t index) {
  const std::uint32_t code = scale_code_at(view, row, index);
  if (view.format == Format::nvfp4) return decode(Format::fp8_e4m3, code);
  return has_mx_scales(view.format) ? decode_scale(code) : decode(Format::float32, code);
}

double scale_of_column(const View& view, std::int64_t row, std::int64_t column) {
  if (!has_scales(view.format)) return 1;
  const std::int64_t span = scale_span(view);
  return scale_at(view, row, span == 0 ? 0 : column / span);
}

double value_at(const View& view, std::int64_t row, std::int64_t column) {
  if (family_of(view.format) == Family::ggml) {
    const auto [element, scale, minimum] = ggml_weight_at(view, row, column);
    return minimum ? static_cast<float>(element * scale + *minimum)
                   : element * scale * global_scale(view, row);
  }
  return element_at(view, row, column) * scale_of_column(view, row, column) *
         global_scale(view, row);
}

void set_element(const MutableView& view, std::int64_t row, std::int64_t column, double value) {
  set_code(view, row, column, encode(view.format, value));
}

std::vector<double> elements_of_row(const View& view, std::int64_t row) {
  std::vector<double> elements(view.shape.columns);
  for (std::int64_t k = 0; k < view.shape.columns; ++k) {
    elements[k] = element_at(view, row, k);
  }
  return elements;
}

void copy(const View& from, const MutableView& to) {
  const std::int64_t scales = scale_count(from);
  std::int64_t codes = from.shape.columns;
  if (family_of(from.format) == Family::ggml) {
    codes = codes / ggml_type(from.format).block_values * ggml_type(from.format).block_bytes;
  }
  for (std::int64_t row = 0; row < row_count(from.shape); ++row) {
    for (std::int64_t k = 0; k < codes; ++k) {
      set_code(to, row, k, code_at(from, row, k));
    }
    for (std::int64_t i = 0; i < scales; ++i) {
      set_scale_code(to, row, i, scale_code_at(from, row, i));
    }
    for (std::int64_t i = 0; i < extra_count(to); ++i) {
      set_extra_code(
          to, row, i,
          from.extras == nullptr ? encode(Format::float32, 1) : extra_code_at(from, row, i));
    }
  }
}

}  // namespace tilefold::reference
