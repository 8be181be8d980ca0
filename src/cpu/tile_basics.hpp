// What all the tables of vector functions share.
#pragma once

#include <cstdint>

#include "formats/weights.hpp"

namespace tilefold::detail {

inline constexpr Index max_tile_rows = 16;
/// Vector code may read, and on scratch rows also write, this many elements past the end.
inline constexpr Index max_lanes = 16;

/// Memory to fetch in the background while a function works.
struct Fetch {
  /// An integer, because it may lie outside any object.
  std::uintptr_t from = 0;
  /// Bytes to fetch for every 32 values of K.
  Index rate = 0;

  static Fetch of(const void* memory, Index rate) {
    return {reinterpret_cast<std::uintptr_t>(memory), rate};
  }
  Fetch after(Index blocks) const { return {from + blocks * rate, rate}; }
  Fetch shared_by(Index calls) const { return {from, divide_up(rate, calls)}; }
};

/// The words in a block of 8-bit digits.
inline constexpr Index digit_words = mx_block / sizeof(Word);

struct ScaledTiles;

/// What a tile gets if it has too many wide words to list: its int16 values, or all its high
/// digits.
enum class Dense : std::uint8_t { values, digits };

/// How some tiles want their rows of A.
struct RowForm {
  /// Turns blocks of one row, int16 or float, into `block_words` words each. Returns whether those
  /// leave anything out, which `high` holds at `wide_words` to a block.
  bool (*split)(const void* values, Index blocks, Word* words, Word* high);
  Index block_words;
  /// The height of the tallest tile. Tiles are of nearly equal height, unless all are padded to
  /// one.
  Index rows;
  Index padding = 0;
  /// The rows of a tile take turns with so many words each: one, or whole vectors.
  Index run = 1;
  /// If there are any, the StepForm of these tiles arranges the words instead.
  const ScaledTiles* scaled = nullptr;
  /// The words of a block and a row in the tile.
  Index tile_words = block_words;
  /// The number of the first staged block, and the count of them, are multiples of these.
  Index first_block = 1;
  Index blocks = 1;
  /// What the tiles add to each weight, which the start of the sums must make up for.
  int weight_offset = 0;
  Index wide_words = 0;
  /// A tile is dense once more than one of so many words of high digits is not zero.
  Index wide_limit = 1;
  Dense dense = Dense::values;
};

/// Rows of `words` words each, which lie `stride` words apart.
struct SplitRows {
  Word* first;
  Index stride;
  Index count;
  Index words;
};

}  // namespace tilefold::detail
