#include "cpu/block_rows.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/scaled_tiles.hpp"
#include "formats/access.hpp"

namespace tilefold::detail {
namespace {

constexpr Index largest_span_bytes = [] {
  Index largest = 0;
  for (const Format format : formats()) {
    if (is_blocks(format)) largest = std::max(largest, elements_per_row(format, span_values));
  }
  return largest;
}();

/// Writes the first `blocks` blocks of one column of a chunk.
void decode_column(const ScaledTiles& tiles, const ExpandedChunk& chunk, Index column, Index blocks,
                   float* values) {
  const Coding& coding = tiles.coding;
  for (Index word = 0; word < blocks * digit_words; ++word) {
    const Index block = word / digit_words;
    const Index step = word >> (coding.step == mx_block ? 3 : 2);
    const float scale = chunk.scales()[step * panel_width + column];
    const float minimum = coding.second == Coding::Second::none
                              ? -0.0F
                              : chunk.seconds()[step * panel_width + column];
    Word codes = chunk.codes[word * panel_width + column];
    for (Index slot = word % digit_words * 4, end = slot + 4; slot < end; ++slot, codes >>= 8) {
      const Index k = tiles.order == nullptr ? slot : (*tiles.order)[block % 4][slot];
      values[block * mx_block + k] = scale * float(int(codes & 0xff) - coding.offset) + minimum;
    }
  }
}

}  // namespace

/// Each lane takes one span of the row.
void decode_blocks(const Kernels& kernels, const View& view, Index row, float* values) {
  const Index columns = view.shape.columns;
  if (columns == 0) return;
  const std::byte* const bytes = element_address(view, row);
  if (view.format == Format::f8_e4m3) return kernels.row.load(view.format, bytes, columns, values);
  const ScaledTiles& tiles = kernels.scaled->of(view.format);
  const Index span_bytes = elements_per_row(view.format, span_values);
  const Index row_bytes = elements_per_row(view.format, columns);
  const Index lanes = kernels.scaled->lanes;
  std::array<std::byte, max_lanes * largest_span_bytes> copy;
  ExpandedChunk chunk;
  for (Index first = 0; first * span_values < columns; first += lanes) {
    const Index size = std::min(lanes * span_bytes, row_bytes - first * span_bytes);
    std::memcpy(copy.data(), bytes + first * span_bytes, size);
    std::fill_n(copy.data() + size, lanes * span_bytes - size, std::byte{});
    Streams none;
    tiles.expand({copy.data(), span_bytes, nullptr, {0, span_blocks}}, chunk, 0, 0, none);
    for (Index span = first; span < std::min(first + lanes, divide_up(columns, span_values));
         ++span) {
      decode_column(tiles, chunk, span - first,
                    blocks_of({0, columns}).chunk(span, span_blocks).size(),
                    values + span * span_values);
    }
  }
  if (extra_size(view.format) == 0 || view.extras == nullptr) return;
  const auto global = read<float>(extra_address(view, row));
  for (float& value : std::span(values, columns)) value *= global;
}

}  // namespace tilefold::detail
