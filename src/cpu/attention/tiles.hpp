// What the tiles for scores and for values share.
#pragma once

#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// How many vectors wide a tile of `rows` rows is. AVX2 has only 16 registers.
constexpr Index vectors_across(Index rows) { return lanes == 8 && rows > 2 ? 2 : 4; }

template <typename Body>
TILEFOLD_INLINE void with_float_format(Format format, const Body& body) {
  with_format<Format::float32, Format::bfloat16, Format::float16>(format, body);
}

TILEFOLD_INLINE void fetch_ahead(const std::byte* address, Index ahead) {
  prefetch(reinterpret_cast<std::uintptr_t>(address) + ahead);
}

/// What lies `ahead` of the first row.
TILEFOLD_INLINE std::uintptr_t address_ahead(const ChunkRows& rows) {
  return reinterpret_cast<std::uintptr_t>(rows.data) + rows.indices[0] * rows.stride + rows.ahead;
}

/// Fetches the lines that begin within some bytes of each row that lies `ahead`.
TILEFOLD_INLINE void fetch_columns(const ChunkRows& rows, Range bytes) {
  for (Index at = round_up(bytes.begin, cache_line); at < bytes.end; at += cache_line) {
    const std::uintptr_t first = address_ahead(rows) + at;
    for (Index i = 0; i < rows.count; ++i) prefetch_to_l2(first + i * rows.stride);
  }
}

/// Row `index`, or the last one where a tile reaches past it.
TILEFOLD_INLINE const std::byte* row_or_last(const ChunkRows& rows, Index index) {
  return rows.data + rows.indices[index < rows.count ? index : rows.count - 1] * rows.stride;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
