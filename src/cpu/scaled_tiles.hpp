// What an instruction set provides for weights whose scales change along K: ggml's types, int4,
// NVFP4 and int8 in groups.
//
// Every such weight is `scale * (code - offset) + minimum`, and the 32 or 16 neighbours that share
// a scale are a *step*. A format's reader turns its bytes into vectors of codes and scales, with
// one column of the result in each lane. A few rows of A are multiplied by those vectors at once.
// For more rows they are stored as an ExpandedChunk, and from there on all formats share the same
// tiles.
//
//   bytes -> reader -> multiply_directly             -> totals
//                   -> ExpandedChunk -> tiles or AMX -> totals
//                                    -> decode       -> the float tiles
//
// A step's integer sum is exact, so a reader may hand out a step's codes in any order that suits
// it. The activations are staged in the same order.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/kernels.hpp"

namespace tilefold::detail {

/// A reader of ggml's types takes 256 values at a time, which is called a span.
inline constexpr Index span_blocks = 8;
inline constexpr Index span_values = span_blocks * mx_block;
inline constexpr Index chunk_blocks = 2 * span_blocks;
inline constexpr Index shortest_step = 16;
inline constexpr Index max_chunk_steps = chunk_blocks * mx_block / shortest_step;
inline constexpr Index scaled_tile_rows = 6;

/// How a step's sum S joins the total.
enum class Scaling : std::uint8_t {
  /// `fma(S * scale, a_scale, total)`, where `sum_bias` times any finite scale is exact in float32.
  biased,
  /// The same for any scale.
  converted,
  /// `total + (S * scale) * a_scale`, which is how int8 in groups is defined.
  unfused,
};

/// All that the arithmetic needs to know of a format.
struct Coding {
  /// What a step has besides its scale.
  enum class Second : std::uint8_t {
    none,
    minimum,
    zero_point,  ///< Its negative, as a float. The minimum is this times the scale.
  };

  /// Codes are unsigned bytes up to this.
  int largest;
  int offset = 0;
  Index step = mx_block;
  Second second = Second::none;
  Scaling scaling = Scaling::biased;

  constexpr Index words() const { return step / Index{sizeof(Word)}; }
  constexpr Index steps_in(Index blocks) const { return step == mx_block ? blocks : 2 * blocks; }
  /// The steps that some values of K touch.
  constexpr Range steps_of(Range k) const {
    if (step == mx_block) return blocks_of(k);
    return {k.begin / shortest_step, divide_up(k.end, shortest_step)};
  }
  /// What the tiles depend on. Formats that agree in this share them.
  constexpr Coding arithmetic() const { return {0, 0, step, second, scaling}; }
};

/// A sum that starts from the bits of this float can be read as the float `sum_bias + sum`. One
/// fused multiply-add then converts it and applies a scale that has few bits.
inline constexpr float sum_bias = 0x1.8p23F;

/// For each byte of a block's eight words of codes, which of the block's values it holds. The
/// pattern repeats every four blocks. The last row only pads the table for vector loads.
using CodeOrder = std::array<std::array<std::uint8_t, mx_block>, 5>;

/// Fetches weights in the background, along several streams that lie `stride` bytes apart.
struct Streams {
  /// Progress is counted in these fractions of a byte.
  static constexpr Index unit = 256;

  /// An integer, because it may lie outside any object.
  std::uintptr_t next = 0;
  Index stride = 0;
  /// 4, 8 or 16, or 0 to fetch nothing.
  Index count = 0;
  /// How far each stream moves in one call of `advance`, and how far behind it is.
  Index rate = 0;
  Index owed = 0;
  /// The first stream that has not fetched the line at `next` yet.
  Index turn = 0;
};

/// Some blocks of the columns that one call reads.
struct Columns {
  /// For weights in rows: the first lane's row from the start of a span on, and the distance in
  /// bytes to the next lane's. One call takes one vector of columns.
  const std::byte* bytes = nullptr;
  Index stride = 0;
  /// For weights in panels, of which one call takes all the columns.
  const Panel* panel = nullptr;
  Range blocks;
};

/// Some blocks of 32 columns, which many rows of A share.
struct ExpandedChunk {
  /// Word rows of codes.
  Word codes[chunk_blocks * digit_words * panel_width];
  /// The scales as `[step][32]`, and then the seconds in the same way.
  float factors[2 * max_chunk_steps * panel_width];

  float* scales() { return factors; }
  float* seconds() { return factors + max_chunk_steps * panel_width; }
  const float* scales() const { return factors; }
  const float* seconds() const { return factors + max_chunk_steps * panel_width; }
};

/// How a tile wants its rows of A. For each step, a tile of R rows has these arrays in turn:
///
///   codes    R x `words` words
///   scales   R floats
///   starts   R int32, which the sums start from, if it `has_starts`
///   halves   R pairs of int16, which sums of 16 bits start from, if there is a `center`
///   sums     R floats, each a row's sum times its scale, if the weights have minimums
struct StepForm {
  Index words;
  /// Whether a word of codes is staged as two: its magnitudes, and a mask that makes the weights
  /// signed and inverts those that meet a negative activation.
  bool moves_signs = false;
  /// What the tile takes away from each code by itself.
  int removed = 0;
  /// Not zero if the tile does that through the start of its 16-bit sums.
  int center = 0;
  bool has_starts = true;
  bool has_sums = false;

  constexpr Index row_words() const {
    return words + 1 + Index{has_starts} + Index{center != 0} + Index{has_sums};
  }
  constexpr StepForm with(Coding::Second second) const {
    return {words, moves_signs, removed, center, has_starts, second != Coding::Second::none};
  }
};

/// Adds the products of some steps to the totals of a tile.
struct ChunkJob {
  const Word* a;
  const ExpandedChunk* w;
  Index steps;
  /// `[rows][32]`
  float* totals;
  Streams* streams;
};

/// The same for weights that have not been expanded.
struct DirectJob {
  Columns w;
  const Word* a;
  Index rows;
  /// `[rows][32]`
  float* totals;
  Streams* streams;
};

using DirectTile = void (*)(const DirectJob&);

inline constexpr Index max_direct_rows = 4;

struct ScaledTiles {
  Coding coding;
  /// Null if the codes come in their own order.
  const CodeOrder* order;
  StepForm form;
  /// The height of the tallest tile, and its multiply-adds per cycle.
  Index rows;
  Index rate;
  /// Fills `to` from block `block` and column `column` on. It advances the streams once a block.
  void (*expand)(const Columns& from, ExpandedChunk& to, Index block, Index column,
                 Streams& streams);
  /// Indexed by the number of rows less one, up to `direct_rows`. A height that is null takes the
  /// next.
  Index direct_rows;
  std::array<DirectTile, max_direct_rows> multiply_directly;
  /// Indexed by the number of rows, less one. Each advances the streams by their rate for every
  /// step and every two vectors of columns.
  std::array<void (*)(const ChunkJob&), scaled_tile_rows> multiply;
};

struct ScaledTable {
  Index lanes;
  /// Those of int8 are for steps of 32.
  std::array<ScaledTiles, formats().size()> by_format;
  ScaledTiles short_int8;
  /// The `split` of a RowForm.
  decltype(RowForm::split) split;
  /// Writes a tile from rows of bytes, which it reorders in place and reads a vector of blocks
  /// beyond. Each row has a scale for each step, and those lie as far apart as the rows.
  void (*arrange)(const ScaledTiles& tiles, const SplitRows& rows, const float* scales,
                  Index height, Word* tile);
  /// Writes `[blocks * 32][32]` weights as float32.
  void (*decode)(const ScaledTiles& tiles, const ExpandedChunk& from, Index blocks, float* to);
  /// Writes word rows of one vector of columns, from whole blocks of bfloat16 in rows.
  void (*copy_pairs)(const Columns& from, Word* to, Streams& streams);
  /// `line[lane * count + i]` becomes a lane of vector `first + i` of the totals. Panels lie
  /// `stride` floats apart. It writes up to a vector too far.
  void (*untangle)(const float* totals, Index stride, Index first, Index count, float* line);

  constexpr const ScaledTiles& of(Format format) const { return by_format[std::size_t(format)]; }
  /// This table with the tiles of a richer instruction set, as far as that has its own.
  ScaledTable with(const ScaledTable& richer) const;
};

}  // namespace tilefold::detail
