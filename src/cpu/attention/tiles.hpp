// What the tiles for scores and for values share.
#pragma once

#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// How many vectors wide a tile of `rows` rows is. AVX2 has only 16 registers.
constexpr Index vectors_across(Index rows) { return lanes == 8 && rows > 2 ? 2 : 4; }

constexpr bool is_one_tile(Index rows) { return rows <= 2 || rows == 4; }

template <typename Body>
TILEFOLD_INLINE void with_float_format(Format format, const Body& body) {
  with_format<Format::float32, Format::bfloat16, Format::float16>(format, body);
}

TILEFOLD_INLINE void fetch_ahead(const std::byte* address, Index ahead) {
  prefetch(reinterpret_cast<std::uintptr_t>(address) + ahead);
}

/// Converting a value, and bounding a float, take as long as so many multiply-adds.
inline constexpr Index bound_work = 1;
inline constexpr Index copy_work = 2;

template <Word Odd>
constexpr Word alternate_within_fours(std::size_t i) {
  return i / 4 * 4 + i % 2 * 2 + Odd + i % 4 / 2 * lanes;
}

TILEFOLD_INLINE F32 add_neighbours(F32 a, F32 b) {
  return shuffle<alternate_within_fours<0>>(a, b) + shuffle<alternate_within_fours<1>>(a, b);
}

template <Word Least = 1, typename Vector>
TILEFOLD_INLINE Vector totals_of(Vector x) {
  return fold_lanes<Least>(x, [](Vector a, Vector b) TILEFOLD_LAMBDA { return a + b; });
}

/// Row `index`, or the last one where a tile reaches past it.
TILEFOLD_INLINE const std::byte* row_or_last(const ChunkRows& rows, Index index) {
  return rows.data + rows.indices[index < rows.count ? index : rows.count - 1] * rows.stride;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
