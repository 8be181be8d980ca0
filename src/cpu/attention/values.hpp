// The register tiles that add a chunk of weighted values to the running sums.
#pragma once

#include "cpu/attention/cache.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Floats are a strip of whole rows in a copy. Blocks lie in the cache.
template <Format F, Index Rows, Index Vectors>
[[gnu::noinline]] void add_tile(const ChunkRows& strip, Index column, const float* weights,
                                float* sums, Index sum_stride, Upcoming& upcoming) {
  constexpr Index step = step_columns(F);
  constexpr Index step_bytes = row_bytes(F, step);
  const auto [data, stride, indices, count, width, format] = strip;
  const std::byte* first = data + column / step * step_bytes;
  const Index within = Vectors * lanes < step ? column % step : 0;
  // The tallest tile has no time to spare, and little to fetch.
  constexpr bool is_tall = Rows == query_tile;
  if (is_tall) upcoming.advance(count * Rows * Vectors * lanes);
  PacedFetch<is_tall ? 0 : row_bytes(F, cache_block) * Vectors * lanes / cache_block> fetch(
      upcoming, Rows * Vectors * lanes);
  F32 tile[Rows][Vectors];
  TILEFOLD_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v)
      tile[row][v] = load<F32>(sums + row * sum_stride + v * lanes);
  }
  Index key = 0;
  do {
    fetch();
    const std::byte* from = first + (is_float(F) ? key : indices[key]) * stride;
    F32 x[Vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v)
      x[v] = load_values<F>(from + v * lanes / step * step_bytes, within + v * lanes % step);
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      const F32 weight = splat(weights[row * chunk_keys + key]);
      TILEFOLD_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        tile[row][v] = fused_multiply_add(weight, x[v], tile[row][v]);
    }
  } while (++key < count);
  TILEFOLD_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) store(sums + row * sum_stride + v * lanes, tile[row][v]);
  }
}

/// Takes tiles of `Rows` rows, and then lower ones.
template <Format F, Index Rows>
TILEFOLD_INLINE void add_rows(const ChunkRows& strip, const float* weights, Index rows, float* sums,
                              Index sum_stride, Upcoming& upcoming) {
  constexpr Index vectors = vectors_across(Rows);
  for (; rows >= Rows; rows -= Rows, weights += Rows * chunk_keys, sums += Rows * sum_stride) {
    for (Index column = 0; column < strip.width;) {
      const bool is_whole = column + vectors * lanes <= strip.width;
      const auto tile =
          is_whole ? add_tile<F, Rows, vectors> : add_tile<F, Rows, width_step / lanes>;
      tile(strip, column, weights, sums + column, sum_stride, upcoming);
      column += is_whole ? vectors * lanes : width_step;
    }
  }
  if constexpr (Rows > 1)
    add_rows<F, (Rows > 2 ? Rows - 2 : 1)>(strip, weights, rows, sums, sum_stride, upcoming);
}

/// How a chunk's values reach the tiles.
enum class ValueRoute : std::uint8_t {
  /// Floats are copied as they are bounded, since a cache's rows tend to share a few sets of L1.
  gathered,
  /// For q8_0, if one tile has all the queries.
  in_place,
  /// Each strip is converted to float32 once for all the queries.
  decoded,
};

constexpr ValueRoute value_route(Format format, Index rows) {
  if (is_float(format) && rows < many_queries) return ValueRoute::gathered;
  return format == Format::q8_0 && is_one_tile(rows) ? ValueRoute::in_place : ValueRoute::decoded;
}

/// Returns the bound of the values, and leaves in `strips` what `add_to_running_sums` needs.
inline float begin_chunk(const ChunkRows& values, Index rows, float* strips, Upcoming& upcoming) {
  const ValueRoute route = value_route(values.format, rows);
  const Index passes =
      (is_float(values.format) ? bound_work : 0) + (route == ValueRoute::decoded ? copy_work : 0);
  upcoming.spread_over(values.count * values.width * (rows + passes));
  return route == ValueRoute::gathered
             ? largest_float<true>(values, reinterpret_cast<std::byte*>(strips), upcoming)
             : bound(values, upcoming);
}

inline void add_to_running_sums(const ChunkRows& values, const float* weights, Index rows,
                                float* strips, float* sums, Upcoming& upcoming) {
  const ValueRoute route = value_route(values.format, rows);
  for (Index column = 0; column < values.width; column += strip_columns) {
    ChunkRows strip = values;
    strip.data += row_bytes(values.format, column);
    strip.width = std::min(strip_columns, values.width - column);
    if (route == ValueRoute::decoded) {
      decode(strip, strips, upcoming);
      add_rows<Format::float32, query_tile>(ChunkRows::of_floats(strips, strip.count, strip.width),
                                            weights, rows, sums + column, values.width, upcoming);
      continue;
    }
    if (route == ValueRoute::gathered) {
      strip.stride = row_bytes(values.format, strip_columns);
      strip.data = reinterpret_cast<const std::byte*>(strips) +
                   row_bytes(values.format, column) * chunk_keys;
    }
    with_tile_format(values.format, [&](auto f) {
      add_rows<f(), 4>(strip, weights, rows, sums + column, values.width, upcoming);
    });
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
