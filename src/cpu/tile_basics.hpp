// What all the tables of vector functions share.
#pragma once

#include <cstdint>

#include "formats/weights.hpp"

namespace tilefold::detail {

inline constexpr Index max_tile_rows = 12;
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

}  // namespace tilefold::detail
