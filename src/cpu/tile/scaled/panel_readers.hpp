// The readers of int8, int4 and NVFP4, which are packed in panels and need no transposing. One
// stands at a block, and `read(column, take)` hands out a vector of its columns as the readers of
// ../blocks/lanes.hpp do.
#pragma once

#include "cpu/tile/blocks/lanes.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// A block's word rows, which are dealt to the strands.
class PanelBlock {
 public:
  TILEFOLD_INLINE PanelBlock(const Panel& panel, Index block)
      : bytes_(panel.bytes + block * panel.layout->block_bytes),
        strand_bytes_(panel.layout->strand_bytes) {}

 protected:
  TILEFOLD_INLINE U32 word(Index row, Index column) const {
    return load<U32>(bytes_ + row % strands * strand_bytes_ + row / strands * word_row_bytes +
                     column * sizeof(Word));
  }

  /// The codes of a word, in the low nibbles.
  TILEFOLD_INLINE U32 nibbles(Index i, Index column) const {
    return word(i / 2, column) >> Word(i % 2 * 4);
  }

  /// The side data of the group that holds `k`.
  TILEFOLD_INLINE static const std::byte* group_at(const Panel& panel, Index k) {
    return panel.side + Index{Word(k) / Word(panel.layout->group)} * panel.layout->group_bytes;
  }

 private:
  const std::byte* bytes_;
  Index strand_bytes_;
};

template <Index Step>
class Int8Block : PanelBlock {
 public:
  static constexpr Coding coding = {
      .largest = 255, .offset = weight_offset, .step = Step, .scaling = Scaling::unfused};

  TILEFOLD_INLINE Int8Block(const Panel& panel, Index block) : PanelBlock(panel, block) {
    for (Index step = 0; step < mx_block / Step; ++step) {
      groups_[step] =
          group_at(panel, std::min(block * mx_block + step * Step, panel.layout->last_k));
    }
  }

  template <typename Take>
  TILEFOLD_INLINE void read(Index column, Take& take) const {
    TILEFOLD_UNROLL
    for (Index step = 0; step < mx_block / Step; ++step) {
      take(
          step, [&](Index i) TILEFOLD_LAMBDA { return word(4 * step + i, column); },
          load<F32>(groups_[step] + 4 * column));
    }
  }

 private:
  const std::byte* groups_[mx_block / Step];
};

template <bool HasZeroPoints>
class Int4Block : PanelBlock {
 public:
  static constexpr Coding coding = {
      .largest = 15,
      .offset = HasZeroPoints ? 0 : int4_offset,
      .second = HasZeroPoints ? Coding::Second::zero_point : Coding::Second::none,
      .scaling = Scaling::converted};

  TILEFOLD_INLINE Int4Block(const Panel& panel, Index block)
      : PanelBlock(panel, block),
        group_(group_at(panel, block * mx_block)),
        zero_points_(group_ + panel.layout->group_bytes - panel_width),
        format_(panel.layout->scale_format) {}

  template <typename Take>
  TILEFOLD_INLINE void read(Index column, Take& take) const {
    const F32 scale = format_ == Format::float16    ? load_float16(group_ + 2 * column)
                      : format_ == Format::bfloat16 ? load_as<Format::bfloat16>(group_ + 2 * column)
                                                    : load<F32>(group_ + 4 * column);
    take(
        0, [&](Index i) TILEFOLD_LAMBDA { return nibbles(i, column) & 15 * each_byte; }, scale,
        HasZeroPoints ? to_float(-load_widened<std::uint8_t>(zero_points_ + column)) : F32{});
  }

 private:
  const std::byte* group_;
  const std::byte* zero_points_;
  Format format_;
};

/// As formats/nvfp4.hpp lays it out.
class Nvfp4Block : PanelBlock {
 public:
  static constexpr bool looks_up = true;
  static constexpr Coding coding = {.largest = 24, .offset = 12, .step = nv_block};

  TILEFOLD_INLINE Nvfp4Block(const Panel& panel, Index block)
      : PanelBlock(panel, block), scales_(panel.side + word_row_bytes + 2 * block * panel_width) {}

  template <typename Take>
  TILEFOLD_INLINE void read(Index column, Take& take) const {
    TILEFOLD_UNROLL
    for (Index step = 0; step < 2; ++step) {
      const auto codes = [&](Index i) TILEFOLD_LAMBDA {
        return look_up_nibbles(raised_e2m1, nibbles(4 * step + i, column));
      };
      const I32 bytes = load_widened<std::uint8_t>(scales_ + step * panel_width + column);
      take(step, codes, half_of_e4m3(as<U32>(bytes)));
    }
  }

 private:
  const std::byte* scales_;
};

}  // namespace tilefold::detail::TILEFOLD_ISA
