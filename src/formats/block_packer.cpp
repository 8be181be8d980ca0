#include "formats/block_packer.hpp"

#include "formats/blocks/all.hpp"
#include "formats/codec.hpp"

namespace tilefold::detail {
namespace {

/// Run `index` of 32 values in a row of blocks.
template <Format F>
CodeRun read_run(const std::byte* row, Index index) {
  constexpr FormatTraits its = traits(F);
  constexpr std::size_t runs = its.block_values / mx_block;
  return Blocks<F>::read(row + index / runs * its.block_elements, Index(index % runs));
}

/// Writes a run to its places: `words` is its first word row, and `side` its panel's side data.
template <Format F>
void put_run(const CodeRun& run, Index block, Index column, std::byte* words, Index strand_bytes,
             std::byte* side) {
  constexpr BlockLayout layout = Blocks<F>::layout;
  const auto put = [column](std::byte* row, auto value) {
    write(row + column * Index{sizeof value}, value);
  };
  static constexpr auto sources = code_terms(layout.bits);
  std::array<Word, layout.bits> stored{};
#pragma GCC unroll 8
  for (Index row = 0; row < 8; ++row) {
    const auto& [count, terms] = sources[row];
    Word missing = run.codes[row];
#pragma GCC unroll 3
    for (int i = 0; i < count; ++i) missing ^= stored[terms[i].word] >> terms[i].shift;
#pragma GCC unroll 3
    for (int i = 0; i < count; ++i) {
      stored[terms[i].word] |= (missing & terms[i].spare * each_byte) << terms[i].shift;
    }
  }
  std::byte* const record = side + layout.record_offset(block) * panel_width;
  for (Index row = 0; row < layout.strand_words(); ++row) {
    put(words + row % strands * strand_bytes + row / strands * word_row_bytes, stored[row]);
  }
  for (Index row = 0; row < layout.side_words(); ++row) {
    put(record + row * word_row_bytes, stored[layout.strand_words() + row]);
  }
  for (Index factor = 0; factor < layout.factors(); ++factor) {
    if constexpr (layout.has_sub_scales) {
      put(side + (layout.header_offset(block) + 2 * factor) * panel_width, run.factors[factor]);
      for (Index step = 0; step < layout.steps(); ++step) {
        put(record + layout.factor_offset(step, factor) * panel_width,
            run.sub_scales[step][factor]);
      }
    } else {
      put(record + layout.factor_offset(0, factor) * panel_width, run.factors[factor]);
    }
  }
}

/// A span at a time, so that the words that it scatters stay in L1.
template <Format F>
void pack_panel(const View& source, Index matrix, Index panel, Weights& weights) {
  constexpr BlockLayout layout = Blocks<F>::layout;
  constexpr Index span_bytes = elements_per_row(F, span_blocks * mx_block);
  constexpr std::uint16_t exponent = 0x7c00;
  const PanelLayout places = weights.layout;
  const PanelColumns columns = weights.order.columns(panel);
  std::byte* const bytes = weights.panel_bytes(matrix, panel);
  std::byte* const side = weights.side_bytes(matrix, panel);
  const Range all = blocks_of({0, source.shape.columns});
  std::uint32_t extreme = 0;
  for (Index span = 0; span * span_blocks < all.end; ++span) {
    const Range blocks = all.chunk(span, span_blocks);
    for (Index column = 0; column < panel_width; ++column) {
      const Index row = columns.row_of(column);
      const std::byte* const from = row < 0 ? nullptr : element_address(source, row);
      for (Index i = 0; from != nullptr && blocks.end < all.end && i < span_bytes;
           i += cache_line) {
        __builtin_prefetch(from + blocks.end / span_blocks * span_bytes + i);
      }
      for (Index block = blocks.begin; block < blocks.end; ++block) {
        const CodeRun run = from == nullptr ? CodeRun{} : read_run<F>(from, block);
        put_run<F>(run, block, column, bytes + block * places.block_bytes, places.strand_bytes,
                   side);
        for (Index factor = 0; factor < layout.factors(); ++factor) {
          extreme |= std::uint32_t{(run.factors[factor] & exponent) == exponent} << column;
        }
      }
    }
  }
  weights.notes[weights.index(matrix, panel)].extreme_columns = extreme;
}

template <Format F>
void decode_row(const std::byte* row, Index blocks, float* values) {
  constexpr BlockLayout layout = Blocks<F>::layout;
  for (Index block = 0; block < blocks; ++block) {
    const CodeRun run = read_run<F>(row, block);
    const auto codes = std::bit_cast<std::array<std::uint8_t, mx_block>>(run.codes);
    for (Index step = 0; step < layout.steps(); ++step) {
      const auto factor = [&](Index which) {
        return from_float16(run.factors[which]) *
               (layout.has_sub_scales ? float(run.sub_scales[step][which]) : 1.0F);
      };
      const float scale = factor(0);
      const float minimum = layout.has_minimums ? factor(1) : -0.0F;
      for (Index i = step * layout.step; i < (step + 1) * layout.step; ++i) {
        int code = codes[i];
        if constexpr (layout.table != nullptr) code = (*layout.table)[code];
        *values++ = scale * float(code - layout.offset) + minimum;
      }
    }
  }
}

}  // namespace

void pack_blocks(const View& source, Index matrix, Index panel, Weights& weights) {
  with_scaled_format(source.format,
                     [&](auto format) { pack_panel<format()>(source, matrix, panel, weights); });
}

void decode_blocks(const View& view, Index row, float* values) {
  if (view.shape.columns == 0) return;
  with_scaled_format(view.format, [&](auto format) {
    decode_row<format()>(element_address(view, row), view.shape.columns / mx_block, values);
  });
}

}  // namespace tilefold::detail
