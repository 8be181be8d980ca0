#include "cpu/row_codec.hpp"

#include <algorithm>

#include "cpu/block_rows.hpp"
#include "formats/access.hpp"
#include "formats/nvfp4.hpp"

namespace tilefold::detail {
namespace {

/// Strided elements pass through a buffer of this many on the stack.
constexpr Index buffered = 256;

/// The codes of a row of int4, uint4 or fp8_e4m3.
void decode_codes(const View& view, Index row, float* to) {
  const bool nibbles = has_nibbles(view.format);
  for (Index k = 0; k < view.shape.columns; ++k) {
    const auto byte = read<std::uint8_t>(element_address(view, row, k >> int{nibbles}));
    to[k] = nibbles ? float(byte >> (4 * (k & 1)) & 15) : e4m3_values[byte];
  }
}

int zero_point(const View& view, Index row, Index index) {
  if (view.format == Format::uint4) return read<std::uint8_t>(extra_address(view, row, index));
  return view.format == Format::int4 ? int4_offset : 0;
}

}  // namespace

void load_floats(const Kernels& kernels, const View& view, Index row, float* to) {
  const Index columns = view.shape.columns;
  if (columns == 0) return;
  if (view.strides.column == 1) {
    return kernels.row.load(view.format, element_address(view, row), columns, to);
  }
  for (Index first = 0; first < columns; first += buffered) {
    std::array<Word, buffered> buffer;
    const Index count = std::min(buffered, columns - first);
    copy_items(buffer.data(), 1, element_address(view, row, first), view.strides.column, count,
               element_size(view.format));
    kernels.row.load(view.format, buffer.data(), count, to + first);
  }
}

void store_floats(const Kernels& kernels, const float* from, const MutableView& view, Index row) {
  const Index columns = view.shape.columns;
  if (columns == 0) return;
  if (view.strides.column == 1) {
    return kernels.row.store(view.format, from, columns, element_address(view, row));
  }
  for (Index first = 0; first < columns; first += buffered) {
    std::array<Word, buffered> buffer;
    const Index count = std::min(buffered, columns - first);
    kernels.row.store(view.format, from + first, count, buffer.data());
    copy_items(element_address(view, row, first), view.strides.column, buffer.data(), 1, count,
               element_size(view.format));
  }
}

Fetch next_row(const View& view, Index row) {
  if (row + 1 >= view.shape.rows || view.strides.column != 1 || view.shape.columns == 0) return {};
  return Fetch::of(element_address(view, row + 1), mx_block * element_size(view.format));
}

RowCodec::RowCodec(Arena& arena, const Kernels& kernels, Index columns, Format format)
    : kernels_(kernels),
      columns_(columns),
      floats_(arena.take<float>(padded(columns))),
      codes_(arena.take<std::int8_t>(format == Format::int8 ? padded(columns) : 0)),
      scales_(arena.take<float>(format == Format::int8 ? padded(columns) : 0)),
      mx_(arena, format, is_mx(format) ? columns : 0) {}

FloatRow RowCodec::read(const View& view, Index row) {
  const bool readable = view.format == Format::float32 || view.format == Format::bfloat16;
  if (readable && view.strides.column == 1 && columns_ % mx_block == 0 && columns_ > 0) {
    return {element_address(view, row), view.format};
  }
  return {dequantize(view, row)};
}

float* RowCodec::dequantize(const View& view, Index row) {
  if (const Format format = view.format; is_mx(format)) {
    mx_.load(view, row);
    kernels_.row.load_mx(format, mx_.codes(), mx_.scales(), mx_.blocks(), floats_);
  } else if (format == Format::nvfp4) {
    decode_nvfp4(view, row, floats_);
  } else if (is_blocks(view.format)) {
    decode_blocks(kernels_, view, row, floats_);
  } else if (is_weights_only(format)) {
    decode_codes(view, row, floats_);
  } else {
    load_floats(kernels_, view, row, floats_);
  }
  if (is_grouped(view.format)) {
    const Index span = view.group > 0 ? view.group : columns_;
    for (Index first = 0, index = 0; first < columns_; first += span, ++index) {
      const auto scale = detail::read<float>(scale_address(view, row, index));
      const Index end = first + std::min(span, columns_ - first);
      const auto zero = float(zero_point(view, row, index));
      for (Index i = first; i < end; ++i) floats_[i] = (floats_[i] - zero) * scale;
    }
  }
  std::fill(floats_ + columns_, floats_ + round_up(columns_, mx_block), 0.0F);
  return floats_;
}

const float* RowCodec::in_scratch(FloatRow x) {
  if (x.data != floats_) kernels_.row.load(x.format, x.data, columns_, floats_);
  return floats_;
}

void RowCodec::write(FloatRow x, const MutableView& out, Index row, ScaleRule rule, Fetch fetch) {
  if (out.format == Format::int8) return write_int8(x, out, row, fetch);
  if (is_mx(out.format)) return write_mx(x, out, row, rule, fetch);
  const bool is_float32 = x.format == Format::float32;
  store_floats(kernels_, is_float32 ? static_cast<const float*>(x.data) : in_scratch(x), out, row);
}

void RowCodec::write_int8(FloatRow x, const MutableView& out, Index row, Fetch fetch) {
  const Index group = out.group > 0 ? std::min(out.group, columns_) : columns_;
  const bool whole_blocks = group % mx_block == 0 && columns_ % mx_block == 0;
  const bool in_place = out.strides.column == 1 && columns_ > 0 && whole_blocks;
  auto* codes = in_place ? reinterpret_cast<std::int8_t*>(element_address(out, row)) : codes_;
  if (!whole_blocks) x = {in_scratch(x)};
  kernels_.row.quantize_int8(x, columns_, group, codes, scales_, fetch);
  if (const Index count = scales_per_row(out.format, columns_, out.group); count > 0) {
    copy_items(scale_address(out, row), out.scale_strides.column, scales_, 1, count, sizeof(float));
  }
  if (!in_place && columns_ > 0) {
    copy_items(element_address(out, row), out.strides.column, codes, 1, columns_, 1);
  }
}

void RowCodec::write_mx(FloatRow x, const MutableView& out, Index row, ScaleRule rule,
                        Fetch fetch) {
  if (columns_ == 0) return;
  const bool in_place = out.strides.column == 1 && columns_ % mx_block == 0;
  auto* codes = in_place ? reinterpret_cast<std::uint8_t*>(element_address(out, row)) : mx_.codes();
  kernels_.row.quantize_mx(out.format, rule, x, mx_.blocks(), codes, mx_.scales(), fetch);
  copy_items(scale_address(out, row), out.scale_strides.column, mx_.scales(), 1, mx_.blocks(), 1);
  if (!in_place) {
    copy_items(element_address(out, row), out.strides.column, codes, 1,
               elements_per_row(out.format, columns_), 1);
  }
}

}  // namespace tilefold::detail
