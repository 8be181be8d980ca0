#include "formats/weights.hpp"

#include <algorithm>
#include <utility>

#include "formats/access.hpp"
#include "formats/codec.hpp"

namespace tilefold::detail {
namespace {

Index side_bytes_of(const PanelLayout& layout, Index k) {
  const Index blocks = divide_up(k, mx_block);
  if (is_grouped(layout.format))
    return std::max<Index>(divide_up(k, layout.group), 1) * layout.group_bytes;
  if (layout.format == Format::nvfp4) return word_row_bytes + 2 * blocks * panel_width;
  return layout.format == Format::mxfp4 ? word_row_bytes : 0;
}

/// The word of a column, as it was before the rows of FP8 were halved.
Word word_at(const Panel& panel, Index block, Index row, Index column) {
  const Word* const words = panel.words(block, row);
  if (!is_fp8(panel.layout->format)) return words[column];
  const auto halves = read<std::array<std::uint16_t, 2 * panel_width>>(words);
  return halves[column] | Word{halves[panel_width + column]} << 16;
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
  if (panel.layout->format == Format::fp8_e4m3) return e4m3_as_float16;
  if (!is_mx(panel.layout->format)) return 1;
  const std::uint8_t byte = panel.scale_bytes(block)[column];
  if (!panel.notes->folded) return decode_scale(byte);
  return double{panel.scales()[column]} * (2 << (byte >> 4));
}

}  // namespace

PanelLayout::PanelLayout(Format its_format, Index k, Index its_group, Index panels,
                         const Tuning& tuning)
    : format(its_format),
      last_k(std::max<Index>(k - 1, 0)),
      group(its_group > 0 && its_group < k ? its_group : k + 1),
      block_bytes(words_per_block(format) / strands * word_row_bytes) {
  const Index blocks = divide_up(k, mx_block);
  set_scale_format(Format::float32, k);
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

void PanelLayout::set_scale_format(Format its_format, Index k) {
  scale_format = its_format;
  group_bytes = (element_size(scale_format) + (format == Format::uint4 ? 1 : 0)) * panel_width;
  side_bytes = side_bytes_of(*this, k);
  side_rate = divide_up(side_bytes, std::max<Index>(divide_up(k, mx_block), 1));
}

Weights::Weights(Format its_format, const Shape& its_shape, Index its_group, Gated its_gated,
                 const Tuning& tuning)
    : format(its_format),
      shape(its_shape),
      group(is_grouped(format) ? its_group : 0),
      gated(its_gated),
      order{shape.rows, gated == Gated::halves},
      layout(format, shape.columns, group, order.panels(), tuning),
      storage(shape.matrices * strands * layout.strand_bytes),
      side(shape.matrices * order.panels() * layout.side_bytes),
      notes(shape.matrices * order.panels()) {}

Weights::Weights(const View& its_rows, Gated its_gated, std::shared_ptr<const void> its_owner)
    : format(its_rows.format),
      shape(its_rows.shape),
      group(0),
      gated(its_gated),
      order{shape.rows, gated == Gated::halves},
      rows(its_rows),
      owner(std::move(its_owner)) {}

void Weights::summarize() {
  const auto folded = std::ranges::count(notes, true, &PanelNotes::folded);
  mostly_folded = format != Format::mxfp4 || 2 * folded >= std::ssize(notes);
  all_folded = format != Format::mxfp4 || folded == std::ssize(notes);
  has_corrections = std::ranges::any_of(
      notes, [](const PanelNotes& panel) { return !panel.corrections.empty(); });
}

std::array<std::span<const std::byte>, strands> Weights::memory_of(Index matrix,
                                                                   Range panels) const {
  std::array<std::span<const std::byte>, strands> stretches;
  if (panels.empty()) return stretches;
  if (!is_in_rows()) {
    for (Index strand = 0; strand < strands; ++strand) {
      stretches[strand] = {panel_bytes(matrix, panels.begin) + strand * layout.strand_bytes,
                           std::size_t(panels.size() * layout.panel_bytes)};
    }
    return stretches;
  }
  const auto stretch = [&](Index first, Index end) {
    return bytes_spanned(rows.matrix(matrix).rows(first, end - first));
  };
  const PanelColumns first = order.columns(panels.begin);
  const PanelColumns last = order.columns(panels.end - 1);
  if (!order.paired) return {stretch(first.low.begin, last.high.end)};
  return {stretch(first.low.begin, last.low.end), stretch(first.high.begin, last.high.end)};
}

std::size_t Weights::size_bytes() const {
  if (is_in_rows()) {
    const Index extras = rows.extras == nullptr ? 0 : extra_size(format);
    return shape.matrices * shape.rows *
           (elements_per_row(format, shape.columns) * element_size(format) + extras);
  }
  std::size_t total = storage.size() + side.size();
  for (const PanelNotes& panel : notes) {
    total += sizeof panel + panel.corrections.capacity() * sizeof(Correction);
  }
  return total;
}

void unpack_column(const Panel& panel, Index column, Index k, double* values) {
  const Format format = panel.layout->format;
  for (Index i = 0; i < k; ++i) {
    const Index row = i % mx_block / values_per_word(format);
    const Word word = word_at(panel, i / mx_block, row, column);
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
