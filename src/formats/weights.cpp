#include "formats/weights.hpp"

#include <algorithm>

#include "formats/codec.hpp"

namespace tilefold::detail {
namespace {

Index side_bytes_per_column(Format stored, Index k, Index group) {
  if (is_scaled_blocks(stored)) {
    const BlockLayout layout = block_layout(stored);
    const Index blocks = k / mx_block;
    return blocks * layout.record_bytes() + divide_up(blocks, span_blocks) * layout.header_bytes();
  }
  if (stored == Format::int8) return scales_per_row(stored, k, group) * Index{sizeof(float)};
  return stored == Format::mxfp4 ? sizeof(float) : 0;
}

Index group_of(Format stored, Index group) {
  if (traits(stored).packs_to != Format::int8) return 0;
  return is_blocks(stored) ? traits(stored).block_values : group;
}

/// Value `index` of a word, without its scale.
float decode_word(Format format, Word word, Index index) {
  switch (format) {
    case Format::float32:
      return float_of(word);
    case Format::bfloat16:
      return from_bfloat16(word >> (16 * index));
    case Format::float16:
      return from_float16(word >> (16 * index));
    case Format::int8:
      return static_cast<float>(int(word >> (8 * index) & 0xff) - weight_offset);
    case Format::mxfp4:
      return element_type(format).decode(word >> (8 * (index % 4) + 4 * (index / 4)));
    default:
      return element_type(format).decode(word >> (8 * index));
  }
}

double block_scale(const Panel& panel, Index column, Index block) {
  if (!is_mx(panel.layout->format)) return 1;
  const std::uint8_t byte = panel.scale_bytes(block)[column];
  if (!panel.notes->folded) return decode_scale(byte);
  return double{panel.scales()[column]} * (2 << (byte >> 4));
}

}  // namespace

PanelLayout::PanelLayout(Format its_stored, Index k, Index its_group, Index panels,
                         const Tuning& tuning)
    : stored(its_stored),
      format(traits(stored).packs_to),
      group(its_group > 0 && its_group < k ? its_group : k + 1),
      side_bytes(side_bytes_per_column(stored, k, its_group) * panel_width),
      block_bytes(words_per_block(stored) / strands * word_row_bytes) {
  const Index blocks = divide_up(k, mx_block);
  side_rate = divide_up(side_bytes, std::max<Index>(blocks, 1));
  panel_bytes = blocks * block_bytes;
  if (is_mx(format)) {
    scale_gap = tuning.merged_scale_loads ? cache_line : 0;
    first_scale = tuning.merged_scale_loads ? 0 : panel_bytes;
    scale_stride = cache_line + (tuning.merged_scale_loads ? 8 * block_bytes : 0);
    panel_bytes += divide_up(blocks, 8) * cache_line;
  }
  strand_bytes = panels * panel_bytes;
  // Strands that lie whole pages apart would all cross into a new page, and use the same cache set,
  // at once.
  constexpr Index page = 4096;
  if (tuning.bank_aware_buffers && strand_bytes >= 16 * page && strand_bytes % page == 0) {
    strand_bytes += 9 * cache_line;
  }
}

Weights::Weights(Format its_stored, const Shape& its_shape, Index its_group, Gated its_gated,
                 const Tuning& tuning)
    : stored(is_scaled_blocks(its_stored) ? its_stored : traits(its_stored).packs_to),
      format(traits(stored).packs_to),
      shape(its_shape),
      group(group_of(stored, its_group)),
      gated(its_gated),
      order{shape.rows, gated == Gated::halves},
      layout(stored, shape.columns, group, order.panels(), tuning),
      storage(shape.matrices *
              (strands * layout.strand_bytes + order.panels() * layout.side_bytes)),
      notes(shape.matrices * order.panels()) {}

void Weights::summarize() {
  const auto folded = std::ranges::count(notes, true, &PanelNotes::folded);
  mostly_folded = format != Format::mxfp4 || 2 * folded >= std::ssize(notes);
  has_corrections = std::ranges::any_of(
      notes, [](const PanelNotes& panel) { return !panel.corrections.empty(); });
}

std::size_t Weights::size_bytes() const {
  std::size_t total = storage.size();
  for (const PanelNotes& panel : notes) {
    total += sizeof panel + panel.corrections.capacity() * sizeof(Correction);
  }
  return total;
}

void unpack_column(const Panel& panel, Index column, Index k, double* values) {
  const Format format = panel.layout->format;
  for (Index i = 0; i < k; ++i) {
    const Index row = i % mx_block / values_per_word(format);
    const Word word = panel.words(i / mx_block, row)[column];
    values[i] = decode_word(format, word, i % values_per_word(format)) *
                block_scale(panel, column, i / mx_block);
  }
  for (const Correction& correction : panel.notes->corrections) {
    if (correction.column == column && correction.k < k) {
      values[correction.k] = correction.value * double{panel.scales()[column]};
    }
  }
}

}  // namespace tilefold::detail
