// What the tiles for scores and for values share.
#pragma once

#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// `a * b + c` with one rounding, even where the processor has no instruction for it.
TILEFOLD_INLINE F32 fused(F32 a, F32 b, F32 c) {
#ifdef TILEFOLD_UNFUSED
  for (Index i = 0; i < lanes; ++i) c[i] = std::fma(a[i], b[i], c[i]);
  return c;
#else
  return multiply_add(a, b, c);
#endif
}

/// How many vectors wide a tile of `rows` rows is. AVX2 has only 16 registers.
constexpr Index vectors_across(Index rows) { return lanes == 8 && rows > 2 ? 2 : 4; }

template <typename Body>
TILEFOLD_INLINE void with_float_format(Format format, const Body& body) {
  with_format<Format::float32, Format::bfloat16, Format::float16>(format, body);
}

TILEFOLD_INLINE void fetch_ahead(const std::byte* address, Index ahead) {
  prefetch(reinterpret_cast<std::uintptr_t>(address) + ahead);
}

/// Row `index`, or the last one where a tile reaches past it.
TILEFOLD_INLINE const std::byte* row_or_last(const ChunkRows& rows, Index index) {
  return rows.data + rows.indices[index < rows.count ? index : rows.count - 1] * rows.stride;
}

}  // namespace tilefold::detail::TILEFOLD_ISA
