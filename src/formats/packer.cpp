#include "formats/packer.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "formats/access.hpp"
#include "formats/codec.hpp"
#include "formats/nvfp4.hpp"

namespace tilefold::detail {
namespace {

constexpr int largest_code_value = 12;

/// The magnitudes of a row of activations add up to less than 2^24, and none exceeds 32512. With
/// table values of at most 96, a column's corrections may add up to this before int32 overflows.
constexpr int max_correction_mass = ((1U << 31) - 1 - (96U << 24)) / 32512;
constexpr int max_weight_shift = 14;

/// With more corrections than this a panel outgrows 1.1 times its source, and the fold stops
/// paying.
constexpr Index blocks_per_correction = 6;

/// From the order of a checkpoint, where neighbours share a byte, to that of a word.
constexpr Word spread_nibbles(Word word) {
  const Word bytes = (word ^ word >> 8) & 0x0000ff00U;
  word ^= bytes | bytes << 8;
  const Word nibbles = (word ^ word >> 4) & 0x00f000f0U;
  return word ^ (nibbles | nibbles << 4);
}
static_assert(spread_nibbles(0x76543210) == 0x73625140);

/// Calls `visit(k, value)` for each nonzero value of a block, in the unit of the scale `base`.
template <typename Visit>
void for_each_value(const MxRow& row, Index block, int base, const Visit& visit) {
  const int factor = 1 << (row.scales()[block] - base);
  for (Index k = block * mx_block; k < (block + 1) * mx_block; ++k) {
    const int value = doubled_e2m1(row.codes()[k / 2] >> (4 * (k % 2))) * factor;
    if (value != 0) visit(k, value);
  }
}

bool fits_table(int value) { return std::abs(value) <= largest_code_value << max_table_shift; }

/// Lists the values of a column that the table cannot hold. False if they could overflow a sum.
bool list_corrections(const MxRow& row, int base, Index column, std::vector<Correction>& list) {
  std::int64_t mass = 0;
  for (Index block = 0; block < row.blocks() && mass <= max_correction_mass; ++block) {
    if (row.scales()[block] - base <= max_table_shift) continue;
    for_each_value(row, block, base, [&](Index k, int value) {
      if (fits_table(value)) return;
      mass += std::abs(value);
      list.push_back({std::int32_t(k), std::int16_t(column), std::int16_t(value)});
    });
  }
  return mass <= max_correction_mass;
}

/// Turns scales into shifts. A block above the table's range is recoded at the top of that range,
/// which is exact because doubling an E2M1 value gives another one, or else a correction.
void shift_blocks(const MxRow& row, int base) {
  for (Index block = 0; block < row.blocks(); ++block) {
    const int shift = row.scales()[block] - base;
    if (shift > max_table_shift) {
      std::array<std::uint8_t, mx_block / 2> codes{};
      for_each_value(row, block, base, [&](Index k, int value) {
        if (!fits_table(value)) return;
        const float element = static_cast<float>(value) / (2 << max_table_shift);
        codes[k % mx_block / 2] |= element_type(Format::mxfp4).encode(element) << (4 * (k % 2));
      });
      write(row.codes() + block * row.block_bytes(), codes);
    }
    row.scales()[block] = std::min(shift, max_table_shift) << 4;
  }
}

/// Whether any of the fields of `words` has all the bits of `field` set.
template <typename Field>
bool any_field_full(const Word* words, Index count, Field field) {
  const auto* bytes = reinterpret_cast<const std::byte*>(words);
  Field found = 0;
  for (Index i = 0; i < count * Index{sizeof(Word)}; i += sizeof(Field)) {
    found |= Field((read<Field>(bytes + i) & field) == field);
  }
  return found != 0;
}

}  // namespace

Packer::Packer(Weights& weights, const Tuning& tuning)
    : weights_(weights),
      fold_(tuning.fold),
      words_per_column_(divide_up(weights.shape.columns, mx_block) *
                        words_per_block(weights.format)) {
  Arena counter;
  carve(counter);
  memory_ = Pages(counter.size());
  Arena arena(memory_.bytes());
  carve(arena);
}

void Packer::carve(Arena& arena) {
  for (Index column = 0; column < panel_width; ++column) {
    if (is_mx(weights_.format)) {
      mx_[column] = MxRow(arena, weights_.format, weights_.shape.columns);
      words_[column] = reinterpret_cast<Word*>(mx_[column].codes());
    } else {
      words_[column] = arena.take<Word>(words_per_column_ + cache_line / Index{sizeof(Word)});
    }
  }
}

void Packer::pack(const View& source, Index matrix, Index panel) {
  PanelNotes& notes = weights_.notes[weights_.index(matrix, panel)];
  std::byte* const side = weights_.side_bytes(matrix, panel);
  std::fill_n(side, weights_.layout.side_bytes, std::byte{});
  const PanelColumns columns = weights_.order.columns(panel);
  for (Index column = 0; column < panel_width; ++column) {
    load(source, columns.row_of(column), column, side, notes);
    if (is_extreme(column)) notes.extreme_columns |= 1U << column;
  }
  notes.folded =
      fold_ && weights_.format == Format::mxfp4 && fold(notes, reinterpret_cast<float*>(side));
  transpose(weights_.panel_bytes(matrix, panel));
}

/// A `row` of -1 pads the panel with zeros.
void Packer::load(const View& source, Index row, Index column, std::byte* side, PanelNotes& notes) {
  if (row < 0) {
    std::fill_n(words_[column], words_per_column_, 0);
    std::fill_n(mx_[column].scales(), mx_[column].blocks(), 0);
  } else if (is_mx(weights_.format)) {
    mx_[column].load(source, row);
  } else if (weights_.format == Format::nvfp4) {
    pack_nvfp4(source, row, words_[column], side, column);
  } else {
    const Index whole_words = source.shape.columns / values_per_word(source.format);
    std::fill(words_[column] + whole_words, words_[column] + words_per_column_, 0);
    copy_elements(source, row, words_[column]);
    load_scales(source, row, column, side, notes);
  }
}

void Packer::load_scales(const View& source, Index row, Index column, std::byte* side,
                         PanelNotes& notes) const {
  const Index groups = scales_per_row(source.format, source.shape.columns, source.group);
  for (Index group = 0; group < groups; ++group, side += weights_.layout.group_bytes) {
    const auto scale = read<float>(scale_address(source, row, group));
    write(side + column * sizeof scale, scale);
    if (!is_int4(source.format)) continue;
    if (source.format == Format::uint4)
      side[word_row_bytes + column] = *extra_address(source, row, group);
    notes.fits_bfloat16 &= (bits_of(scale) & 0xffff) == 0;
    notes.fits_float16 = notes.fits_float16 && from_float16(to_float16(scale)) == scale;
  }
}

bool Packer::is_extreme(Index column) const {
  if (is_mx(weights_.format) && mx_[column].has_extreme_scale()) return true;
  const Word* words = words_[column];
  switch (weights_.format) {
    case Format::float32:
      return any_field_full<std::uint32_t>(words, words_per_column_, infinity_bits);
    case Format::bfloat16:
      return any_field_full<std::uint16_t>(words, words_per_column_, infinity_bits >> 16);
    case Format::float16:
      return any_field_full<std::uint16_t>(words, words_per_column_, 0x7c00);
    case Format::mxfp8_e4m3:
    case Format::fp8_e4m3:
      return any_field_full<std::uint8_t>(words, words_per_column_, 0x7f);
    case Format::mxfp8_e5m2:
      return any_field_full<std::uint8_t>(words, words_per_column_, 0x7c);
    default:
      return false;
  }
}

bool Packer::fold(PanelNotes& notes, float* units) {
  const auto limit = std::size_t(panel_width * mx_[0].blocks() / blocks_per_correction);
  std::array<int, panel_width> bases{};
  corrections_.clear();
  for (Index column = 0; column < panel_width; ++column) {
    const std::optional<int> base = mx_[column].fold_base(max_weight_shift);
    if (!base || !list_corrections(mx_[column], *base, column, corrections_)) return false;
    if (corrections_.size() > limit) return false;
    bases[column] = *base;
  }
  for (Index column = 0; column < panel_width; ++column) {
    shift_blocks(mx_[column], bases[column]);
    units[column] = fold_unit(bases[column]);
  }
  std::sort(corrections_.begin(), corrections_.end(),
            [](const Correction& a, const Correction& b) { return a.k < b.k; });
  notes.corrections = corrections_;
  return true;
}

void Packer::transpose(std::byte* bytes) const {
  const PanelLayout& layout = weights_.layout;
  const Index rows = words_per_block(layout.format);
  for (Index i = 0; i < words_per_column_; ++i) {
    auto* row = reinterpret_cast<Word*>(bytes + layout.block_offset(i / rows) +
                                        layout.row_offset(i % rows));
    for (Index column = 0; column < panel_width; ++column) row[column] = words_[column][i];
    if (layout.format == Format::int8) {
      std::transform(row, row + panel_width, row, [](Word word) { return word ^ 0x80808080U; });
    } else if (has_nibbles(layout.format)) {
      std::transform(row, row + panel_width, row, spread_nibbles);
    } else if (is_fp8(layout.format)) {
      std::array<std::uint16_t, 2 * panel_width> halves;
      for (Index column = 0; column < panel_width; ++column) {
        halves[column] = row[column];
        halves[panel_width + column] = row[column] >> 16;
      }
      write(row, halves);
    }
  }
  for (Index block = 0; block < mx_[0].blocks(); ++block) {
    auto* row = reinterpret_cast<std::uint8_t*>(bytes + layout.scale_offset(block));
    for (Index column = 0; column < panel_width; ++column)
      row[column] = mx_[column].scales()[block];
  }
}

}  // namespace tilefold::detail
