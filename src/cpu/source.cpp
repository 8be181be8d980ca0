#include "cpu/source.hpp"

#include <algorithm>

#include "formats/access.hpp"

namespace tilefold::detail {
namespace {

/// 12 << 11 is the largest folded value that 16 bits hold.
constexpr int max_activation_shift = 11;
/// From this shift on, most words of a block need the sparse pass.
constexpr int wide_shift = 5;
/// With more than one such block in this many, a scale per block is faster than the fold.
constexpr Index blocks_per_wide_block = 4;

Index header_bytes(const Path& path, Index k) {
  const Index scales =
      path.precise ? 1 + divide_up(k, mx_block) : scales_per_row(path.a, k, path.a_group);
  return round_up((1 + std::max<Index>(scales, 1)) * Index{sizeof(float)}, cache_line);
}

bool is_worth_folding(const MxRow& row, int base) {
  Index mass = 0;
  Index wide_blocks = 0;
  for (Index block = 0; block < row.blocks(); ++block) {
    const int shift = row.scales()[block] - base;
    mass += mx_block * 12 << shift;
    wide_blocks += shift >= wide_shift ? 1 : 0;
  }
  return mass < max_row_mass && wide_blocks * blocks_per_wide_block <= row.blocks();
}

}  // namespace

EncodedRow::EncodedRow(std::byte* memory, const Path& path, Index k)
    : memory_(memory), values_(reinterpret_cast<std::int16_t*>(memory + header_bytes(path, k))) {}

Index EncodedRow::bytes(const Path& path, Index k) {
  return header_bytes(path, k) + round_up(k, mx_block) * Index{sizeof(std::int16_t)};
}

RowReader::RowReader(Arena& arena, const Kernels& kernels, const Path& path, Index k, bool fold)
    : kernels_(kernels),
      path_(path),
      k_(k),
      blocks_(divide_up(k, mx_block)),
      fold_(fold && !path.grouped() && path.engine != Engine::scaled),
      codec_(arena, kernels, k, path.a),
      codes_(arena.take<std::int8_t>(path.a == Format::int8 ? padded(k) : 0)),
      scales_(arena.take<float>(std::max(blocks_, scales_per_row(path.a, k, path.a_group)) +
                                max_lanes)),
      encoded_(arena.take<std::byte>(path.on_integers() ? EncodedRow::bytes(path, k) : 0)),
      joined_elements_(arena.take<Word>(padded(k))),
      joined_scales_(arena.take<Word>(scales_per_row(path.a, k, path.a_group))) {}

const Source& RowReader::joined(const Source& source, Index row) {
  if (source.slices.empty()) return source;  // NOLINT(bugprone-return-const-ref-from-parameter)
  const View& a = source.view;
  MutableView whole(a.format, a.shape, joined_elements_, joined_scales_, a.group);
  whole.strides.row = whole.scale_strides.row = 0;
  Index first = 0;
  for (const View& slice : source.slices) {
    const MutableView part = whole.columns(first, slice.shape.columns);
    copy_elements(slice, row, part.data);
    copy_scales(slice, row, part.scales);
    first += slice.shape.columns;
  }
  joined_ = {whole, source.scale_rule};
  return joined_;
}

/// Leaves the codes in `codes_`. Floats get a scale for each `group`, or with 0 one for the row.
void RowReader::read_int8(const View& view, Index row, Index group, float* scales) {
  if (is_float(view.format)) {
    // The quantizer reads each group in whole blocks, which only the scratch row has room for.
    const FloatRow x =
        group % mx_block == 0 ? codec_.read(view, row) : FloatRow{codec_.dequantize(view, row)};
    kernels_.row.quantize_int8(x, k_, group > 0 ? group : k_, codes_, scales_, next_row(view, row));
    if (scales != scales_) std::copy_n(scales_, scales_per_row(Format::int8, k_, group), scales);
  } else {
    copy_elements(view, row, codes_);
    copy_scales(view, row, scales);
  }
  std::fill(codes_ + k_, codes_ + blocks_ * mx_block, 0);
}

MxRow& RowReader::read_mx(const Source& source, Index row) {
  MxRow& mx = codec_.mx();
  if (is_float(source.view.format)) {
    kernels_.row.quantize_mx(path_.a, source.scale_rule, codec_.read(source.view, row), blocks_,
                             mx.codes(), mx.scales(), next_row(source.view, row));
  } else {
    mx.load(source.view, row);
  }
  return mx;
}

void RowReader::encode_mxfp4(MxRow& mx, const EncodedRow& out) const {
  constexpr int none = -1;
  const int base = fold_ ? mx.fold_base(max_activation_shift).value_or(none) : none;
  out.folded() = base != none && is_worth_folding(mx, base);
  kernels_.stage.fold(mx.codes(), mx.scales(), blocks_, out.folded() ? base : none, out.values());
  if (out.folded()) {
    std::fill_n(out.scales(), std::max<Index>(blocks_, 1), fold_unit(base));
  } else {
    std::transform(mx.scales(), mx.scales() + blocks_, out.scales(), fold_unit);
  }
}

void RowReader::encode(const Source& given, Index row, const EncodedRow& out) {
  const Source& source = joined(given, row);
  if (path_.a == Format::mxfp4) return encode_mxfp4(read_mx(source, row), out);
  out.folded() = true;
  if (!path_.precise) {
    read_int8(source.view, row, path_.a_group, out.scales());
  } else if (const std::optional<float> scale =
                 kernels_.row.quantize_precise(codec_.read(source.view, row), k_, out.values(),
                                               scales_, next_row(source.view, row))) {
    out.scales()[0] = *scale;
    std::fill(out.values() + k_, out.values() + blocks_ * mx_block, 0);
    return;
  } else {
    out.folded() = false;
    out.scales()[0] = 1;
    read_int8(source.view, row, mx_block, out.scales() + 1);
  }
  kernels_.stage.widen(codes_, blocks_, out.values());
}

EncodedRow RowReader::integers(const Source& source, Index row) {
  if (source.encoded != nullptr) {
    return {source.encoded + row * EncodedRow::bytes(path_, k_), path_, k_};
  }
  const EncodedRow result(encoded_, path_, k_);
  encode(source, row, result);
  return result;
}

RowReader::Floats RowReader::floats(const Source& given, Index row, bool applies_all) {
  const Source& source = joined(given, row);
  float* values = codec_.floats();
  if (path_.a == Format::int8) {
    read_int8(source.view, row, path_.a_group, scales_);
    kernels_.row.load(Format::int8, codes_, blocks_ * mx_block, values);
    if (!applies_all) return {values, scales_, false};
    const Index group = path_.a_group;
    for (Index k = 0; k < k_; ++k) values[k] *= scales_[group == 0 ? 0 : k / group];
    return {values, nullptr, false};
  }
  if (is_mx(path_.a)) {
    const MxRow& mx = read_mx(source, row);
    kernels_.row.load_mx(path_.a, mx.codes(), mx.scales(), blocks_, values);
    return {values, nullptr, mx.has_extreme_scale()};
  }
  codec_.dequantize(source.view, row);
  if (path_.a == Format::bfloat16 && source.view.format != Format::bfloat16) {
    kernels_.stage.round_to_bfloat16(values, blocks_);
  }
  return {values, nullptr, false};
}

void RowReader::exact_values(const Source& source, Index row, double* values) {
  if (is_mx(path_.a)) {
    const MxRow& mx = read_mx(joined(source, row), row);
    for (Index k = 0; k < k_; ++k) values[k] = mx.value(k);
  } else {
    std::copy_n(floats(source, row).values, k_, values);
  }
}

}  // namespace tilefold::detail
