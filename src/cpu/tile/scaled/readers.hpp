// How the scaled tiles get at a span of weights. A reader hands out vectors of unsigned codes, by
// block and word row, and of float32 factors, by step. Both count from the start of the span.
#pragma once

#include "cpu/tile/fallbacks.hpp"
#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// How a step's sum S joins the total, as docs/numerics.md defines it.
enum class Totals : std::uint8_t {
  scaled,        ///< fma(S, scale, total)
  with_minimum,  ///< The same, and then fma(the sum of the activations, minimum, total)
  int8_groups,   ///< total + (S * scale) * the activations' scale
  float64,       ///< The same in float64
};

/// All that the arithmetic of a tile depends on. Formats that agree in it share expanded tiles.
struct Coding {
  /// Of a code as a reader hands it out.
  int bits;
  int offset;
  /// The words of A that are summed in registers: a step, or a block of a longer step.
  Index words;
  Totals totals;
  /// Whether a step may have several blocks.
  bool long_steps = false;

  constexpr Index factors() const { return totals == Totals::with_minimum ? 2 : 1; }
};

#ifdef __x86_64__
inline constexpr Index vector_registers = lanes == 16 ? 32 : 16;
#else
inline constexpr Index vector_registers = 32;
#endif

/// Bytes that are dealt to strands.
class ByteCodes {
 public:
  TILEFOLD_INLINE ByteCodes(const std::byte* bytes, Index strand_bytes)
      : bytes_(bytes), strand_bytes_(strand_bytes) {}

  TILEFOLD_INLINE ByteCodes(const Panel& panel, const Span& span)
      : ByteCodes(panel.bytes + span.blocks.begin * block_bytes, panel.layout->strand_bytes) {}

  TILEFOLD_INLINE U32 codes(Index block, Index row, Index column) const {
    return load<U32>(bytes_ + block * block_bytes + (row & 3) * strand_bytes_ +
                     (row >> 2) * word_row_bytes + column * sizeof(Word));
  }

  static constexpr bool unpacks = false;
  static constexpr Index block_bytes = digit_words / strands * word_row_bytes;

 private:
  const std::byte* bytes_;
  Index strand_bytes_;
};

/// What `expand_span` wrote.
template <Coding C>
class ExpandedBlocks {
 public:
  static constexpr Coding coding = C;
  static constexpr bool unpacks = false;

  TILEFOLD_INLINE explicit ExpandedBlocks(const ScaledJob& job)
      : codes_(job.expanded->codes), factors_(job.expanded->factors) {}

  TILEFOLD_INLINE U32 codes(Index block, Index row, Index column) const {
    return load<U32>(codes_ + (block * digit_words + row) * panel_width + column);
  }

  TILEFOLD_INLINE F32 factor(Index step, Index which, Index column) const {
    return load<F32>(factors_ + (step * C.factors() + which) * panel_width + column);
  }

 private:
  const Word* codes_;
  const float* factors_;
};

/// int8, or q8_0, whose groups may be longer than a step.
template <Index Words>
class PackedInt8 : public ByteCodes {
 public:
  static constexpr Coding coding = {8, weight_offset, Words, Totals::int8_groups,
                                    Words == digit_words};

  TILEFOLD_INLINE PackedInt8(const Panel& panel, const Span& span)
      : ByteCodes(panel, span),
        scales_(panel.side),
        first_(Word(span.blocks.begin * mx_block)),
        step_(Word(Words * sizeof(Word)) << span.step_shift),
        group_(Word(panel.layout->group)),
        halves_(panel.layout->stored == Format::q8_0) {}

  TILEFOLD_INLINE explicit PackedInt8(const ScaledJob& job) : PackedInt8(*job.panel, job.span) {}

  TILEFOLD_INLINE F32 factor(Index step, Index /*which*/, Index column) const {
    const Index i = Index{(first_ + Word(step) * step_) / group_} * panel_width + column;
    return halves_ ? load_float16(scales_ + 2 * i) : load<F32>(scales_ + 4 * i);
  }

 private:
  const std::byte* scales_;
  Word first_;
  Word step_;
  Word group_;
  bool halves_;
};

/// A panel of MXFP4 that is not folded.
class PackedMxfp4 {
 public:
  static constexpr Coding coding = {5, raised_e2m1[0], digit_words, Totals::float64};
  static constexpr bool unpacks = true;

  TILEFOLD_INLINE PackedMxfp4(const Panel& panel, const Span& span)
      : panel_(panel),
        first_(span.blocks.begin),
        bytes_(panel.bytes + panel.layout->block_offset(first_)),
        strand_bytes_(panel.layout->strand_bytes) {}

  TILEFOLD_INLINE explicit PackedMxfp4(const ScaledJob& job) : PackedMxfp4(*job.panel, job.span) {}

  TILEFOLD_INLINE U32 codes(Index block, Index row, Index column) const {
    const U32 words = load<U32>(bytes_ + block * word_row_bytes + (row >> 1) * strand_bytes_ +
                                column * sizeof(Word));
    return look_up(raised_e2m1, words >> Word(4 * (row & 1)) & 15 * each_byte);
  }

  TILEFOLD_INLINE F32 factor(Index step, Index /*which*/, Index column) const {
    return decode_scales(panel_.scale_bytes(first_ + step) + column) * 0.5F;
  }

 private:
  const Panel& panel_;
  Index first_;
  const std::byte* bytes_;
  Index strand_bytes_;
};

/// A format of formats/blocks, as block.hpp lays it out.
template <Format F>
class PackedBlocks {
  static constexpr BlockLayout layout = Blocks<F>::layout;
  static constexpr auto sources = code_terms(layout.bits);

 public:
  static constexpr Coding coding = {layout.table != nullptr ? 8 : layout.bits, layout.offset,
                                    layout.step / Index{sizeof(Word)},
                                    traits(F).packs_to == Format::int8 ? Totals::int8_groups
                                    : layout.has_minimums              ? Totals::with_minimum
                                                                       : Totals::scaled};
  static constexpr bool unpacks = layout.bits < 8;

  TILEFOLD_INLINE PackedBlocks(const Panel& panel, const Span& span)
      : bytes_(panel.bytes + span.blocks.begin * block_bytes),
        strand_bytes_(panel.layout->strand_bytes),
        header_(panel.side + layout.header_offset(span.blocks.begin) * panel_width),
        records_(panel.side + layout.record_offset(span.blocks.begin) * panel_width) {}

  TILEFOLD_INLINE explicit PackedBlocks(const ScaledJob& job)
      : PackedBlocks(*job.panel, job.span) {}

  TILEFOLD_INLINE U32 codes(Index block, Index row, Index column) const {
    if constexpr (layout.bits == 8) {
      return ByteCodes(bytes_, strand_bytes_).codes(block, row, column);
    } else {
      const auto term = [&](const CodeTerms::Term& it) TILEFOLD_LAMBDA {
        const std::byte* const words = layout.side_words() == 0 || it.word < strands
                                           ? bytes_ + block * block_bytes + it.word * strand_bytes_
                                           : record(block) + (it.word - strands) * word_row_bytes;
        return load<U32>(words + column * sizeof(Word)) >> Word(it.shift);
      };
      const Index count = sources[row].count;
      const auto& terms = sources[row].terms;
      U32 codes = term(terms[0]);
      if (layout.bits > 4 && count > 1) codes ^= term(terms[1]);
      if (layout.bits > 4 && count > 2) codes ^= term(terms[2]);
      codes &= ((1U << layout.bits) - 1) * each_byte;
      if constexpr (layout.table != nullptr) return look_up(layout.table->data(), codes);
      return codes;
    }
  }

  TILEFOLD_INLINE F32 factor(Index step, Index which, Index column) const {
    constexpr Index last = layout.steps() - 1;
    const std::byte* const own = record(step >> last) +
                                 layout.factor_offset(step & last, which) * panel_width +
                                 column * layout.factor_bytes();
    if constexpr (layout.has_sub_scales) {
      return load_float16(header_ + 2 * (which * panel_width + column)) *
             to_float(load_widened<std::int8_t>(own));
    } else {
      return load_float16(own);
    }
  }

 private:
  static constexpr Index block_bytes = layout.strand_words() / strands * word_row_bytes;

  TILEFOLD_INLINE const std::byte* record(Index block) const {
    return records_ + block * layout.record_bytes() * panel_width;
  }

  const std::byte* bytes_;
  Index strand_bytes_;
  const std::byte* header_;
  const std::byte* records_;
};

/// Writes out what a packed reader makes of a span.
template <typename Packed>
void expand_span(const Panel& panel, const Span& span, ExpandedSpan& out) {
  constexpr Index count = Packed::coding.factors();
  const Packed read(panel, span);
  for (Index step = span.steps.begin, end = span.steps.end; step < end; ++step) {
    TILEFOLD_UNROLL
    for (Index i = 0; i < count * panel_width; i += lanes) {
      store(out.factors + step * count * panel_width + i,
            read.factor(step, i / panel_width, i % panel_width));
    }
  }
  for (Index block = 0, end = span.blocks.size(); block < end; ++block) {
    TILEFOLD_NO_UNROLL
    for (Index column = 0; column < panel_width; column += lanes) {
      // All of them are read before any is stored, so that the rows can share their loads.
      U32 words[digit_words];
      TILEFOLD_UNROLL
      for (Index row = 0; row < digit_words; ++row) words[row] = read.codes(block, row, column);
      TILEFOLD_UNROLL
      for (Index row = 0; row < digit_words; ++row) {
        store(out.codes + (block * digit_words + row) * panel_width + column, words[row]);
      }
    }
  }
}

template <typename Packed>
void decode_panel(const Panel& panel, Range blocks, float* out) {
  constexpr Coding coding = Packed::coding;
  for (Index block = blocks.begin; block < blocks.end; ++block) {
    const Packed read(panel, {{block, block + 1}, {}, 0});
    for (Index row = 0; row < digit_words; ++row, out += 4 * panel_width) {
      TILEFOLD_NO_UNROLL
      for (Index column = 0; column < panel_width; column += lanes) {
        const U32 codes = read.codes(0, row, column);
        const F32 scale = read.factor(row / coding.words, 0, column);
        const F32 minimum =
            coding.factors() == 2 ? read.factor(row / coding.words, 1, column) : splat(-0.0F);
        TILEFOLD_UNROLL
        for (Word i = 0; i < 4; ++i) {
          const I32 values = as<I32>(codes >> (8 * i) & 0xff) - coding.offset;
          store(out + i * panel_width + column, to_float(values) * scale + minimum);
        }
      }
    }
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
