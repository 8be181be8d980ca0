#include "formats/mx_row.hpp"

#include <algorithm>
#include <array>

#include "formats/access.hpp"
#include "formats/codec.hpp"

namespace tilefold::detail {

MxRow::MxRow(Arena& arena, Format format, Index columns)
    : format_(format),
      blocks_(divide_up(columns, mx_block)),
      codes_(arena.take<std::uint8_t>(blocks_ * block_bytes())),
      scales_(arena.take<std::uint8_t>(round_up(blocks_, cache_line))) {}

void MxRow::load(const View& view, Index row) {
  const Index columns = view.shape.columns;
  const Index used = elements_per_row(format_, columns);
  copy_elements(view, row, codes_);
  copy_scales(view, row, scales_);
  std::fill(codes_ + used, codes_ + blocks_ * block_bytes(), 0);
  if (format_ == Format::mxfp4 && columns % 2 != 0) codes_[used - 1] &= 0x0f;
}

double MxRow::value(Index k) const {
  const unsigned code = format_ == Format::mxfp4 ? codes_[k / 2] >> (4 * (k % 2)) : codes_[k];
  return double{element_type(format_).decode(code)} * decode_scale(scales_[k / mx_block]);
}

bool MxRow::is_zero(Index block) const {
  const std::uint64_t magnitudes =
      format_ == Format::mxfp4 ? 0x7777777777777777U : 0x7f7f7f7f7f7f7f7fU;
  std::uint64_t any = 0;
  for (Index i = 0; i < block_bytes(); i += 8) {
    any |= read<std::uint64_t>(codes_ + block * block_bytes() + i);
  }
  return (any & magnitudes) == 0;
}

bool MxRow::has_extreme_scale() const {
  for (Index block = 0; block < blocks_; ++block) {
    const std::uint8_t byte = scales_[block];
    if (!is_ordinary_scale(byte) && (byte == nan_scale || !is_zero(block))) return true;
  }
  return false;
}

std::optional<int> MxRow::fold_base(int max_shift) {
  int lowest = nan_scale;
  int highest = 0;
  bool has_zero_block = false;
  for (Index block = 0; block < blocks_; ++block) {
    const int byte = scales_[block];
    if (byte == nan_scale) return std::nullopt;
    if (is_zero(block)) {
      has_zero_block = true;
    } else {
      lowest = std::min(lowest, byte);
      highest = std::max(highest, byte);
    }
  }
  if (lowest == nan_scale) lowest = highest = scale_bias;
  if (!can_fold(lowest, highest, max_shift)) return std::nullopt;
  for (Index block = 0; has_zero_block && block < blocks_; ++block) {
    if (is_zero(block)) scales_[block] = lowest;
  }
  return lowest;
}

}  // namespace tilefold::detail
