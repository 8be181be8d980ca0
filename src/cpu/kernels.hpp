// What an instruction set provides: a table of stateless functions on raw memory. Everything above
// this table is compiled once and knows no instructions. Everything in it is written once, in
// tile/ and vector/, and compiled for each instruction set over that set's few primitives.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "cpu/tile_basics.hpp"
#include "formats/precise.hpp"
#include "plan/hardware.hpp"
#include "plan/path.hpp"
#include "tilefold/epilogue.hpp"
#include "tilefold/quantize.hpp"

namespace tilefold::detail {

/// Some blocks of a panel.
struct Piece {
  const Panel* panel;
  Range blocks;
  /// What `expand` made of them, for the tiles that read that.
  const Word* expanded;
};

/// Adds `a @ w.T` over a piece of K to the sums of a few rows and one panel.
struct TileJob {
  /// Word rows of the activations, with one word for each row of the tile.
  const Word* a;
  Piece w;
  /// `[rows][32]`, int32 or float32.
  void* sums;
  /// For each row, the bits that its sums start from. Null continues from `sums`.
  const std::int32_t* start;
  Fetch fetch;
};

/// Higher digits of four neighbouring activations, of which the tile could not take at least one.
struct WideWord {
  std::uint32_t row : 8;
  /// Along K, at `wide_words` to a block.
  std::uint32_t word : 24;
  Word digits;
};

/// Ends a list of wide words.
inline constexpr WideWord last_wide_word = {0, (1 << 24) - 1, 0};

/// The tiles for one way of reading the weights.
struct Tiles {
  /// Indexed by the number of rows, less one.
  std::array<void (*)(const TileJob&), max_tile_rows> multiply;
  /// Adds the products of the wide words that fall in a piece, which starts at their block `first`.
  /// Returns the first word that lies beyond it.
  const WideWord* (*add_wide)(const WideWord* words, Index first, const Piece& w,
                              std::int32_t* sums);
};

/// Adds the products of a few rows of A and of a panel's float weights, which lie in rows. Each
/// lane of a vector keeps its own sum, of every so many words of both rows.
struct LengthwiseJob {
  /// The rows take turns with a vector each.
  const Word* a;
  /// Where each of the 32 rows of weights starts.
  const std::byte* const* w;
  Index blocks;
  /// `[rows][32]` vectors. They start from zero unless the job `continues`.
  float* sums;
  bool continues;
  /// Rows to fetch meanwhile, each as long as those of `w`.
  std::span<const std::byte* const> ahead;
};

inline constexpr Index lengthwise_rows = 6;

struct LengthwiseTiles {
  Index lanes;
  /// For each format of the weights, indexed by the number of rows less one.
  using ByHeight = std::array<void (*)(const LengthwiseJob&), lengthwise_rows>;
  ByHeight bfloat16, float16, float32;
  /// Adds up the lanes of each vector, in order. `count` is a multiple of `lanes`.
  void (*add_lanes)(const float* sums, Index count, float* totals);
};

/// How an instruction set runs one Engine.
struct EngineKernels {
  TileShape shape;
  RowForm form;
  /// Writes `shape.expanded_words` word rows for each block.
  void (*expand)(const Piece& w, Word* out);
  Tiles packed;
  Tiles expanded;
  /// For dense rows, tiles that read A as word rows of int16 and need no sparse pass.
  Tiles widened = {};
  /// For mxfp8_e4m3, mxfp8_e5m2 and fp8_e4m3, tiles that read packed weights for up to `fp8_rows`.
  std::array<Tiles, 3> fp8 = {};
  Index fp8_rows = 0;
  LengthwiseTiles lengthwise = {};

  const Tiles& packed_for(Format format) const {
    if (!is_fp8(format)) return packed;
    return fp8[format == Format::fp8_e4m3 ? 2 : format == Format::mxfp8_e5m2 ? 1 : 0];
  }
};

/// A few rows of 32 sums or results, and the factors for their columns and their rows.
struct ScaleJob {
  const void* sums;
  bool integers;
  Index rows;
  const float* column_scales;
  const float* row_scales;
};

/// These work on the sums of a tile.
struct SumKernels {
  /// Adds the products of some corrections. `a` is word rows of int16, and starts at their `first`.
  void (*add_corrections)(const Correction* corrections, Index count, Index first, const Word* a,
                          Index rows, std::int32_t* sums);
  /// Writes the 32 units of each block of MXFP4 that is not folded.
  void (*decode_scales)(const Piece& w, float* out);
  /// total += (sums * column_scales) * row_scales
  void (*add_scaled_float)(const ScaleJob& job, float* total);
  void (*add_scaled_double)(const ScaleJob& job, double* total);
  /// total += a @ w, in order and in float64, for one row of `count` values and `[count][32]`.
  void (*add_exact)(const double* a, const float* w, Index count, double* total);
  void (*round_to_float)(const double* total, Index rows, float* out);
};

/// These prepare activations for the tiles.
struct StageKernels {
  /// Lets the rows take turns with `run` words each. Only runs of vectors are padded to `height`.
  void (*interleave)(const SplitRows& rows, Index height, Index run, Word* to);
  /// The integers of MXFP4 blocks on the unit of the scale `base`, or with -1 each on its own unit.
  void (*fold)(const std::uint8_t* codes, const std::uint8_t* scales, Index blocks, int base,
               std::int16_t* out);
  void (*widen)(const std::int8_t* codes, Index blocks, std::int16_t* out);
  void (*round_to_bfloat16)(float* values, Index blocks);
  std::int32_t (*sum)(const std::int16_t* values, Index blocks);
  /// Lists the nonzero words of interleaved rows, which have `words` each. Returns the end of the
  /// list, or null if they do not fit.
  WideWord* (*list_wide)(const Word* high, Index height, Index run, Index words,
                         std::span<WideWord> list);
};

/// Contiguous float32 or bfloat16 values, padded with zeros to whole blocks.
struct FloatRow {
  const void* data;
  Format format = Format::float32;
};

/// These work on one row.
struct RowKernels {
  /// Converts between floats and contiguous data of a float format; `load` also reads int8 and
  /// f8_e4m3.
  void (*load)(Format format, const void* from, Index count, float* to);
  void (*store)(Format format, const float* from, Index count, void* to);
  void (*load_mx)(Format format, const std::uint8_t* codes, const std::uint8_t* scales,
                  Index blocks, float* to);
  /// Runs past the last group, to a whole block of codes and a whole vector of scales.
  void (*quantize_int8)(FloatRow x, Index count, Index group, std::int8_t* codes, float* scales,
                        Fetch fetch);
  /// Returns the scale, or nothing if the row needs one for each block.
  std::optional<float> (*quantize_precise)(FloatRow x, Index count, std::int16_t* codes,
                                           float* scratch, Fetch fetch);
  void (*quantize_mx)(Format format, ScaleRule rule, FloatRow x, Index blocks, std::uint8_t* codes,
                      std::uint8_t* scales, Fetch fetch);
  void (*multiply)(float* x, const float* factors, Index count);
  /// total += factor * x
  void (*add_scaled)(float* total, const float* x, float factor, Index count);
};

/// These work on `[rows][32]` floats. A gated activation leaves its results in the low half.
struct EpilogueKernels {
  /// out = (sums * column_scales) * row_scales + bias, where each of the three may be null.
  void (*dequantize)(const ScaleJob& job, const float* bias, float* out);
  /// Moves the even columns to the low half, and the odd ones to the high half.
  void (*separate)(float* values, Index rows);
  void (*activate)(const Activation& activation, float* values, Index rows);
  /// Writes `columns` columns of each row, contiguous, with the rows `stride` bytes apart.
  void (*store)(Format format, const float* values, Index rows, Index columns, std::byte* to,
                Index stride);
  /// `dequantize`, and `store` of all 32 columns.
  void (*write)(Format format, const ScaleJob& job, const float* bias, std::byte* to, Index stride);
};

struct AmxTable;
struct ScaledTable;

// Each is defined by its own file under tile/.
extern const ScaledTable portable_scaled, avx2_scaled, avx2_vnni_scaled, avx512_scaled,
    avx512_vbmi_scaled, neon_scaled;

struct Kernels {
  /// Indexed by Engine, up to the scaled one.
  std::array<EngineKernels, 4> engines;
  const ScaledTable* scaled;
  SumKernels sum;
  StageKernels stage;
  RowKernels row;
  EpilogueKernels epilogue;
  /// A tile that reads its weights once and in order fetches this many bytes ahead in each strand.
  Index streaming_distance;
  const AmxTable* amx = nullptr;

  const EngineKernels& operator[](Engine engine) const { return engines[std::size_t(engine)]; }
};

/// Null if this processor lacks the instruction set.
const Kernels* find_kernels(Isa isa);

}  // namespace tilefold::detail
