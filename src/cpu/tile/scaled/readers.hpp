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

  /// What a step's second factor is, if it is not a minimum.
  enum class Second : std::uint8_t {
    none,
    zero_point,     ///< An int32, which multiplies `offset`.
    integer_scale,  ///< The first factor in its column's unit, as a Dot's `add_weighted` takes it.
  } second = Second::none;

  constexpr Index factors() const {
    return totals == Totals::with_minimum || second != Second::none ? 2 : 1;
  }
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

/// Nibbles that are dealt to strands.
class NibbleCodes {
 public:
  static constexpr bool unpacks = true;

  TILEFOLD_INLINE NibbleCodes(const Panel& panel, const Span& span)
      : bytes_(panel.bytes + panel.layout->block_offset(span.blocks.begin)),
        strand_bytes_(panel.layout->strand_bytes) {}

  TILEFOLD_INLINE U32 codes(Index block, Index row, Index column) const {
    const U32 words = load<U32>(bytes_ + block * word_row_bytes + (row >> 1) * strand_bytes_ +
                                column * sizeof(Word));
    return words >> Word(4 * (row & 1)) & 15 * each_byte;
  }

 private:
  const std::byte* bytes_;
  Index strand_bytes_;
};

/// The same as doubled E2M1 values.
struct E2m1Codes : NibbleCodes {
  TILEFOLD_INLINE E2m1Codes(const Panel& panel, const Span& span) : NibbleCodes(panel, span) {}

  TILEFOLD_INLINE U32 codes(Index block, Index row, Index column) const {
    return look_up(raised_e2m1, NibbleCodes::codes(block, row, column));
  }
};

/// A grouped format, or q8_0. Its groups may be longer than a step.
template <typename Codes, Coding C>
class PackedGroups : public Codes {
 public:
  static constexpr Coding coding = C;

  TILEFOLD_INLINE PackedGroups(const Panel& panel, const Span& span)
      : Codes(panel, span),
        side_(panel.side),
        first_(Word(span.blocks.begin * mx_block)),
        step_(Word(C.words * sizeof(Word)) << span.step_shift),
        group_(Word(panel.layout->group)),
        group_bytes_(panel.layout->group_bytes),
        format_(panel.layout->scale_format) {}

  TILEFOLD_INLINE explicit PackedGroups(const ScaledJob& job)
      : PackedGroups(*job.panel, job.span) {}

  TILEFOLD_INLINE F32 factor(Index step, Index which, Index column) const {
    const std::byte* const own =
        side_ + Index{(first_ + Word(step) * step_) / group_} * group_bytes_;
    if (which == 1) {
      return as<F32>(load_widened<std::uint8_t>(own + group_bytes_ - panel_width + column));
    }
    if (format_ == Format::float16) return load_float16(own + 2 * column);
    if (C.bits == 4 && format_ == Format::bfloat16)
      return load_as<Format::bfloat16>(own + 2 * column);
    return load<F32>(own + 4 * column);
  }

 private:
  const std::byte* side_;
  Word first_;
  Word step_;
  Word group_;
  Index group_bytes_;
  Format format_;
};

template <Index Words>
using PackedInt8 = PackedGroups<ByteCodes, Coding{8, weight_offset, Words, Totals::int8_groups,
                                                  Words == digit_words}>;
using PackedInt4 =
    PackedGroups<NibbleCodes, Coding{4, int4_offset, digit_words, Totals::scaled, true}>;
using PackedUint4 = PackedGroups<NibbleCodes, Coding{4, 1, digit_words, Totals::scaled, true,
                                                     Coding::Second::zero_point}>;

/// A panel of MXFP4 that is not folded.
class PackedMxfp4 : public E2m1Codes {
 public:
  static constexpr Coding coding = {5, raised_e2m1[0], digit_words, Totals::float64};

  TILEFOLD_INLINE PackedMxfp4(const Panel& panel, const Span& span)
      : E2m1Codes(panel, span), panel_(panel), first_(span.blocks.begin) {}

  TILEFOLD_INLINE explicit PackedMxfp4(const ScaledJob& job) : PackedMxfp4(*job.panel, job.span) {}

  TILEFOLD_INLINE F32 factor(Index step, Index /*which*/, Index column) const {
    return decode_scales(panel_.scale_bytes(first_ + step) + column) * 0.5F;
  }

 private:
  const Panel& panel_;
  Index first_;
};

/// NVFP4, as formats/nvfp4.hpp lays it out. With `Paired`, an integer scale fills both halves of
/// its lane.
template <bool Paired>
class PackedNvfp4 : public E2m1Codes {
 public:
  static constexpr Coding coding = {
      5, raised_e2m1[0], digit_words / 2, Totals::float64, false, Coding::Second::integer_scale};

  TILEFOLD_INLINE PackedNvfp4(const Panel& panel, const Span& span)
      : E2m1Codes(panel, span),
        units_(panel.scales() + panel_width),
        scales_(panel.side + nv_header_bytes + 2 * span.blocks.begin * panel_width) {}

  TILEFOLD_INLINE explicit PackedNvfp4(const ScaledJob& job) : PackedNvfp4(*job.panel, job.span) {}

  TILEFOLD_INLINE F32 factor(Index step, Index which, Index column) const {
    const U32 bytes = as<U32>(load_widened<std::uint8_t>(scales_ + step * panel_width + column));
    const U32 scale = (bytes & 15) << (bytes >> 4);
    if (which == 1) return as<F32>(Paired ? scale | scale << 16 : scale);
    return to_float(as<I32>(scale)) * load<F32>(units_ + column);
  }

 private:
  const float* units_;
  const std::byte* scales_;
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
        const auto second = [&]() TILEFOLD_LAMBDA {
          return read.factor(row / coding.words, 1, column);
        };
        const F32 minimum = coding.totals == Totals::with_minimum ? second() : splat(-0.0F);
        const I32 offset =
            coding.second == Coding::Second::zero_point ? as<I32>(second()) : splat(coding.offset);
        TILEFOLD_UNROLL
        for (Word i = 0; i < 4; ++i) {
          const I32 values = as<I32>(codes >> (8 * i) & 0xff) - offset;
          store(out + i * panel_width + column, to_float(values) * scale + minimum);
        }
      }
    }
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
