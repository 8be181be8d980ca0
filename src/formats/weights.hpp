// Weights as the kernels see them. The layout travels with the data, and is one of two.
//
// Weights *in rows* are a View of memory that someone keeps alive: ggml's types, and floats that
// were borrowed. Nothing is known of their values. All others are packed *in panels*, the same way
// for every instruction set.
//
// A matrix is cut along N into panels of 32 columns. Along K a panel is a run of word rows: one
// 32-bit word per column, holding as many consecutive values as fit. A word is what one lane of a
// dot-product instruction consumes.
//
//   int8       four values, each plus 128, because the instruction wants one unsigned operand
//   4 bits     eight values: the first four in the low nibbles, the others in the high nibbles
//   FP8        two values, for a half row of 16-bit words, which convert as float16 does
//   the rest   the values as they are
//
// The word rows are dealt in turn to four strands, each of which runs through all the panels of a
// matrix. A core that reads four distant streams gets about a third more bandwidth than from one.
// In the MX formats, every eight blocks follow a cache line of scale bytes in each strand. What
// else a panel needs, such as the scales of int8, is its side data, which is a fifth stream.
//
// An MXFP4 panel is folded if it can be (see mx_row.hpp). Its scale bytes then hold a shift of 0 to
// 3 in bits 4 and 5, so that shift and nibble together index one table of 64 int8 values. The few
// values too large for that table are stored as zero and listed as corrections.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "formats/access.hpp"
#include "support/arithmetic.hpp"
#include "support/pages.hpp"
#include "tilefold/pack.hpp"

namespace tilefold::detail {

using Word = std::uint32_t;

inline constexpr Index panel_width = 32;
inline constexpr Index half_panel = panel_width / 2;
inline constexpr Index word_row_bytes = panel_width * sizeof(Word);
inline constexpr Index strands = 4;
inline constexpr int weight_offset = 128;
inline constexpr int max_table_shift = 3;

constexpr Index values_per_word(Format format) {
  return has_nibbles(format) ? 8 : 4 / element_size(format);
}

/// In every format, K is padded with zeros to whole blocks of 32, and the kernels move by blocks.
constexpr Index words_per_block(Format format) { return mx_block / values_per_word(format); }
/// fp8_e4m3 is read as this fraction of itself, which is what its bits mean in a float16.
inline constexpr float e4m3_as_float16 = 0x1p-8F;

constexpr Range blocks_of(Range k) { return {k.begin / mx_block, divide_up(k.end, mx_block)}; }

/// A value of a folded panel that the table cannot hold, in its column's unit.
struct Correction {
  std::int32_t k;
  std::int16_t column;
  std::int16_t value;
};

/// What packing found out about a panel.
struct PanelNotes {
  bool folded = false;
  /// A bit for each column that the float tiles cannot take: it holds Inf, NaN or an extreme scale.
  std::uint32_t extreme_columns = 0;
  /// For int4 and uint4, whether these types hold all the scales.
  bool fits_bfloat16 = true;
  bool fits_float16 = true;
  /// In order of k.
  std::vector<Correction> corrections;
};

/// Where things are, in bytes from the start of a panel in the first strand.
struct PanelLayout {
  Format format = Format::int8;
  /// The last value of a row, or 0 if there is none.
  Index last_k = 0;
  /// The values that share a scale of a grouped format, which may be more than K.
  Index group = 0;
  /// Each group's side data is its 32 scales, in this type, and then any zero points.
  Format scale_format = Format::float32;
  Index group_bytes = 0;
  /// A panel's side data, and about how much of it goes with each block.
  Index side_bytes = 0;
  Index side_rate = 0;
  Index strand_bytes = 0;
  /// These are within one strand.
  Index panel_bytes = 0;
  Index block_bytes = 0;
  Index scale_gap = 0;
  Index first_scale = 0;
  Index scale_stride = 0;

  PanelLayout() = default;
  PanelLayout(Format its_format, Index k, Index its_group, Index panels, const Tuning& tuning);

  void set_scale_format(Format its_format, Index k);

  Index block_offset(Index block) const {
    return block * block_bytes + ((block >> 3) + 1) * scale_gap;
  }
  /// From the start of a block.
  Index row_offset(Index row) const {
    return (row & 3) * strand_bytes + (row >> 2) * word_row_bytes;
  }
  Index scale_offset(Index block) const {
    return first_scale + (block >> 3) * scale_stride + (block >> 1 & 3) * strand_bytes +
           (block & 1) * panel_width;
  }
  /// How far a block moves along a strand, with its share of the scales.
  Index block_stride() const { return block_bytes + scale_gap / 8; }
};

struct Panel {
  const PanelLayout* layout;
  const std::byte* bytes;
  const PanelNotes* notes;
  const std::byte* side;

  /// `[groups][32]`: float32 scales, the units of folded MXFP4, or the global scales of NVFP4.
  const float* scales() const { return reinterpret_cast<const float*>(side); }
  const Word* words(Index block, Index row) const {
    return reinterpret_cast<const Word*>(bytes + layout->block_offset(block) +
                                         layout->row_offset(row));
  }
  const std::uint8_t* scale_bytes(Index block) const {
    return reinterpret_cast<const std::uint8_t*>(bytes + layout->scale_offset(block));
  }

  std::span<const Correction> corrections(Range blocks) const {
    const std::span<const Correction> all = notes->corrections;
    if (all.empty() || (blocks.begin == 0 && all.back().k < blocks.end * mx_block)) return all;
    const auto at = [all](Index block) {
      return std::ranges::lower_bound(all, block * mx_block, {}, &Correction::k);
    };
    return {at(blocks.begin), at(blocks.end)};
  }
};

/// The rows of the unpacked weights that fill the two halves of a panel.
struct PanelColumns {
  Range low;
  Range high;

  bool is_contiguous() const { return high.empty() || high.begin == low.begin + half_panel; }

  PanelColumns shifted(Index by) const {
    return {{low.begin + by, low.end + by}, {high.begin + by, high.end + by}};
  }

  /// The row that fills a column of the panel, or -1 if that is padding.
  Index row_of(Index column) const {
    const Range rows = column < half_panel ? low : high;
    const Index row = rows.begin + column % half_panel;
    return row < rows.end ? row : -1;
  }
};

/// The order of N columns in panels. Under Gated::halves, a panel holds 16 columns of the gate
/// beside the same 16 of up.
struct ColumnOrder {
  Index n = 0;
  bool paired = false;

  Index panels() const { return divide_up(n, panel_width); }

  PanelColumns columns(Index panel) const {
    if (!paired) {
      return {Range{0, n}.chunk(2 * panel, half_panel),
              Range{0, n}.chunk(2 * panel + 1, half_panel)};
    }
    return {Range{0, n / 2}.chunk(panel, half_panel), Range{n / 2, n}.chunk(panel, half_panel)};
  }

  /// Where a column stands, counting through all the panels.
  Index position(Index column) const {
    if (!paired) return column;
    const bool up = column >= n / 2;
    const Index within = up ? column - n / 2 : column;
    return within / half_panel * panel_width + (up ? half_panel : 0) + within % half_panel;
  }
};

struct Weights {
  /// Allocates panels. A packer fills them in, and `summarize` follows.
  Weights(Format its_format, const Shape& its_shape, Index its_group, Gated its_gated,
          const Tuning& tuning);
  /// Weights in rows, which `its_owner` keeps alive.
  Weights(const View& its_rows, Gated its_gated, std::shared_ptr<const void> its_owner);

  bool is_in_rows() const { return layout.block_bytes == 0; }
  void summarize();
  std::size_t size_bytes() const;

  /// Counts through the panels of all the matrices.
  Index index(Index matrix, Index panel) const { return matrix * order.panels() + panel; }

  std::byte* panel_bytes(Index matrix, Index panel) const {
    return storage.data() + matrix * strands * layout.strand_bytes + panel * layout.panel_bytes;
  }
  std::byte* side_bytes(Index matrix, Index panel) const {
    return side.data() + index(matrix, panel) * layout.side_bytes;
  }

  /// The stretches of memory that hold some panels, without their side data. Some may be empty.
  std::array<std::span<const std::byte>, strands> memory_of(Index matrix, Range panels) const;

  Panel panel(Index matrix, Index number) const {
    return {&layout, panel_bytes(matrix, number), &notes[index(matrix, number)],
            side_bytes(matrix, number)};
  }

  Format format;
  Shape shape;
  Index group;
  Gated gated;
  ColumnOrder order;

  /// For weights in rows.
  View rows;
  std::shared_ptr<const void> owner;

  /// For weights in panels.
  PanelLayout layout;
  /// The strands of each matrix.
  Pages storage;
  Pages side;
  std::vector<PanelNotes> notes;
  /// Weights that are not MXFP4 count as folded.
  bool mostly_folded = true;
  bool all_folded = true;
  bool has_corrections = false;
};

/// The exact values of one column of a panel, from 0 to `k`, as the float tiles read them: without
/// the scales of a grouped format. Not for int4 or NVFP4.
void unpack_column(const Panel& panel, Index column, Index k, double* values);

}  // namespace tilefold::detail
