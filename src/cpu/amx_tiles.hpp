// The table of Intel's matrix unit, which takes the int8 products of many rows, and bfloat16.
//
// It has eight registers of 16 rows by 64 bytes. Four hold the sums of 32 rows and one panel, two
// hold activations, and two hold weights. One instruction multiplies two of them over a step of 64
// values of K. Expanded weights are word rows, which is the form that the instruction wants.
#pragma once

#include <array>

#include "cpu/kernels.hpp"
#include "cpu/scaled_tiles.hpp"

namespace tilefold::detail {

inline constexpr Index amx_rows = 16;
inline constexpr Index amx_step_blocks = 2;
/// The words of a row in a step, and of a whole register.
inline constexpr Index amx_row_words = amx_step_blocks * digit_words;
inline constexpr Index amx_words = amx_rows * amx_row_words;

/// Rows that fit one vector tile read the packed weights once, and memory limits them.
inline constexpr Index fewest_amx_rows = 13;
/// The scaled kernel's steps go through the registers in fours, and so do its rows.
inline constexpr Index amx_scaled_steps = 4;
inline constexpr Index amx_row_quantum = 4;

/// The shapes of the registers, as LDTILECFG reads them. Palette 0 means that they are not in use.
struct AmxConfig {
  std::uint8_t palette = 0;
  std::uint8_t start_row = 0;
  std::array<std::uint8_t, 14> reserved{};
  std::array<std::uint16_t, 16> row_bytes{};
  std::array<std::uint8_t, 16> rows{};
};

/// One digit of 16 rows of activations, and their sums.
struct AmxRows {
  /// `[step][16][16]`
  const Word* digits;
  /// `[16][16]`, which both halves of the sums start from. Null continues from `sums`.
  const Word* start;
  /// `[16][32]`
  Word* sums;
};

/// Adds the products of a piece of expanded weights. Where the piece ends within a step, the digits
/// are zero and the weights may be anything.
struct AmxJob {
  std::array<AmxRows, 2> a;
  Piece w;
  Fetch fetch;
};

/// Adds the products of some blocks of bfloat16 to the `[16][32]` totals of one tile or two.
struct AmxFloatJob {
  /// `[block][16][16]` words for each tile, with the second `tile_words` after the first.
  const Word* a;
  Index tile_words;
  /// Word rows.
  const Word* w;
  Index blocks;
  float* totals;
  /// They advance once a block.
  Streams* streams;
};

struct AmxTable {
  /// Whether the system lets this process use the registers. The first call asks it.
  bool (*is_permitted)();
  /// Configures this thread's registers for `multiply`, and returns the configuration that it had.
  AmxConfig (*acquire)();
  /// Gives that back, or releases the registers if the thread had none.
  void (*release)(const AmxConfig& before);

  /// The rows that `multiply` takes.
  RowForm digits;
  /// Write word rows of unsigned bytes, from int8 and from folded MXFP4.
  void (*expand_int8)(const Piece& w, Fetch fetch, Word* out);
  void (*expand_mxfp4)(const Piece& w, Fetch fetch, Word* out);
  /// For the first of a job's `a`, and for both.
  std::array<void (*)(const AmxJob&), 2> multiply;
  /// As that of Tiles, on expanded weights.
  decltype(Tiles::add_wide) add_wide;
  /// sums += 256 * high, for `[16][32]`.
  void (*add_high)(const Word* high, Word* sums);

  /// For the scaled kernel: as `acquire`, and a pass that makes a chunk's codes signed.
  AmxConfig (*acquire_scaled)();
  void (*remove_offset)(ExpandedChunk& chunk, Index steps, int offset);
  /// It advances the streams once for every four steps of half a panel.
  using ScaledTile = void (*)(const ChunkJob& job, Index tiles, Index tile_words);
  ScaledTile (*scaled_tile)(const Coding& coding, Index rows);
  /// For one tile and for two, after `acquire`.
  std::array<void (*)(const AmxFloatJob&), 2> multiply_bfloat16;
  /// For bfloat16 weights where they lie, and fewer than `fewest_amx_rows` rows, staged as word
  /// rows.
  AmxConfig (*acquire_exchanged)(Index rows);
  DirectTile multiply_exchanged;
};

/// Makes `kernels` those of Isa::amx, so that tests can run a model of the instructions. Null
/// restores the processor's own.
void substitute_amx(const Kernels* kernels);

}  // namespace tilefold::detail
