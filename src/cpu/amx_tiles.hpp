// The table of Intel's matrix unit, which takes the int8 products of many rows.
//
// It has eight registers of 16 rows by 64 bytes. Four hold the sums of 32 rows and one panel, two
// hold activations, and two hold weights. One instruction multiplies two of them over a step of 64
// values of K. Expanded weights are word rows, which is the form that the instruction wants.
#pragma once

#include <array>

#include "cpu/kernels.hpp"

namespace tilefold::detail {

inline constexpr Index amx_rows = 16;
inline constexpr Index amx_step_blocks = 2;
/// The words of a row in a step, and of a whole register.
inline constexpr Index amx_row_words = amx_step_blocks * digit_words;
inline constexpr Index amx_words = amx_rows * amx_row_words;

/// The shapes of the registers, as LDTILECFG reads them. Palette 0 means that they are not in use.
struct alignas(cache_line) AmxConfig {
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

struct AmxTable {
  /// Whether the system lets this process use the registers. The first call asks it.
  bool (*is_permitted)();
  /// Configures this thread's registers for `multiply`, and returns the configuration that it had.
  AmxConfig (*acquire)();
  /// Gives that back, or releases the registers if the thread had none.
  void (*release)(const AmxConfig& before);

  /// Splits a row into the digits of `value = low + 256 * high`, each at the row's place in its
  /// first step. Returns the number of words of `high` that are not zero.
  Index (*stage)(const std::int16_t* values, Index blocks, Word* low, Word* high);
  /// Lists those words of some rows, step by step, and returns the end of the list.
  WideWord* (*list_wide)(const Word* high, Index rows, Index steps, WideWord* list);
  /// Write word rows of unsigned bytes, from int8 and from folded MXFP4.
  void (*expand_int8)(const Piece& w, Fetch fetch, Word* out);
  void (*expand_mxfp4)(const Piece& w, Fetch fetch, Word* out);
  /// For the first of a job's `a`, and for both.
  std::array<void (*)(const AmxJob&), 2> multiply;
  /// As that of Tiles, on expanded weights.
  decltype(Tiles::add_wide) add_wide;
  /// sums += 256 * high, for `[16][32]`.
  void (*add_high)(const Word* high, Word* sums);
};

/// Makes `kernels` those of Isa::amx, so that tests can run a model of the instructions. Null
/// restores the processor's own.
void substitute_amx(const Kernels* kernels);

}  // namespace tilefold::detail
