#include "formats/weights.hpp"

#include <algorithm>

#include "formats/codec.hpp"

namespace tilefold::detail {
namespace {

Index scales_per_panel(Format format, Index k, Index group) {
  if (format == Format::int8) return panel_width * scales_per_row(format, k, group);
  return format == Format::mxfp4 ? panel_width : 0;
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
  return double{panel.scales[column]} * (2 << (byte >> 4));
}

}  // namespace

PanelLayout::PanelLayout(Format its_format, Index k, Index panels, const Tuning& tuning)
    : format(its_format), block_bytes(words_per_block(format) / strands * word_row_bytes) {
  const Index blocks = divide_up(k, mx_block);
  panel_bytes = blocks * block_bytes;
  if (is_mx(format)) {
    scale_gap = tuning.merged_scale_loads ? cache_line : 0;
    first_scale = tuning.merged_scale_loads ? 0 : panel_bytes;
    scale_stride = cache_line + (tuning.merged_scale_loads ? 8 * block_bytes : 0);
    panel_bytes += divide_up(blocks, 8) * cache_line;
  }
  strand_bytes = panels * panel_bytes;
}

Weights::Weights(Format its_format, const Shape& its_shape, Index its_group, Gated its_gated,
                 const Tuning& tuning)
    : format(its_format),
      shape(its_shape),
      group(its_group),
      gated(its_gated),
      order{shape.rows, gated == Gated::halves},
      layout(format, shape.columns, order.panels(), tuning),
      scale_count(scales_per_panel(format, shape.columns, group)),
      storage(shape.matrices * strands * layout.strand_bytes),
      scales(shape.matrices * order.panels() * scale_count),
      notes(shape.matrices * order.panels()) {}

void Weights::summarize() {
  const auto folded = std::ranges::count(notes, true, &PanelNotes::folded);
  mostly_folded = format != Format::mxfp4 || 2 * folded >= std::ssize(notes);
  has_corrections = std::ranges::any_of(
      notes, [](const PanelNotes& panel) { return !panel.corrections.empty(); });
}

std::size_t Weights::size_bytes() const {
  std::size_t total = storage.size() + scales.size() * sizeof(float);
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
      values[correction.k] = correction.value * double{panel.scales[column]};
    }
  }
}

}  // namespace tilefold::detail
