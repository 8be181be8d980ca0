// The register tiles that add a chunk of weighted values to the running sums.
#pragma once

#include "cpu/attention/cache.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// The columns that are converted at a time, which stay in L1 for all the queries.
inline constexpr Index strip_columns = 64;

/// Where a tile's values come from, and how it fetches the next chunk's.
enum class Reading : std::uint8_t {
  in_place,        ///< It fetches what lies `ahead` of each address that it reads.
  strip_fetching,  ///< It fetches one line of each row.
  strip,
};

/// The lines of the next chunk that the tiles have yet to fetch.
struct NextLines {
  std::uintptr_t first;
  Index stride;
  Index count;
};

template <Format F, Index Rows, Index Vectors, Reading How>
[[gnu::noinline]] void add_tile(const ChunkRows& values, Index column, const float* weights,
                                float* sums, Index sum_stride, const NextLines& next) {
  constexpr Index size = element_size(F);
  constexpr bool in_place = How == Reading::in_place;
  const auto [data, stride, indices, count, width, format, ahead] = values;
  const auto [line, line_stride, lines] = next;
  F32 tile[Rows][Vectors];
  TILEFOLD_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v)
      tile[row][v] = load<F32>(sums + row * sum_stride + v * lanes);
  }
  for (Index key = 0; key < count; ++key) {
    const std::byte* from = data + (in_place ? indices[key] : key) * stride + column * size;
    if (How == Reading::strip_fetching) prefetch_to_l2(line + key * line_stride);
    F32 x[Vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) {
      if (in_place && v * lanes * size % cache_line == 0)
        fetch_ahead(from + v * lanes * size, ahead);
      x[v] = load_as<F>(from + v * lanes * size);
    }
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      const F32 weight = splat(weights[row * chunk_keys + key]);
      TILEFOLD_UNROLL
      for (Index v = 0; v < Vectors; ++v)
        tile[row][v] = fused_multiply_add(weight, x[v], tile[row][v]);
    }
  }
  TILEFOLD_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) store(sums + row * sum_stride + v * lanes, tile[row][v]);
  }
}

/// Takes tiles of `Rows` rows, and then lower ones.
template <Format F, Index Rows, Reading How>
TILEFOLD_INLINE void add_rows(const ChunkRows& values, const float* weights, Index rows,
                              float* sums, Index sum_stride, NextLines& next) {
  constexpr Index vectors = vectors_across(Rows);
  constexpr Reading fetching = How == Reading::strip ? Reading::strip_fetching : How;
  for (; rows >= Rows; rows -= Rows, weights += Rows * chunk_keys, sums += Rows * sum_stride) {
    Index column = 0;
    for (; column + vectors * lanes <= values.width; column += vectors * lanes) {
      if (next.count <= 0) {
        add_tile<F, Rows, vectors, How>(values, column, weights, sums + column, sum_stride, next);
        continue;
      }
      add_tile<F, Rows, vectors, fetching>(values, column, weights, sums + column, sum_stride,
                                           next);
      next = {next.first + cache_line, next.stride, next.count - 1};
    }
    for (; column < values.width; column += width_step) {
      add_tile<F, Rows, width_step / lanes, How>(values, column, weights, sums + column, sum_stride,
                                                 next);
    }
  }
  if constexpr (Rows > 1) {
    add_rows<F, (Rows > 2 ? Rows - 2 : 1), How>(values, weights, rows, sums, sum_stride, next);
  }
}

inline void add_to_running_sums(const ChunkRows& values, const float* weights, Index rows,
                                float* scratch, float* sums) {
  NextLines next = {address_ahead(values), values.stride, 0};
  if (is_float(values.format) && rows < many_queries) {
    return with_float_format(values.format, [&](auto f) {
      add_rows<f(), 4, Reading::in_place>(values, weights, rows, sums, values.width, next);
    });
  }
  next.count = divide_up(row_bytes(values.format, values.width), cache_line);
  for (Index column = 0; column < values.width; column += strip_columns) {
    ChunkRows strip = values;
    strip.data += row_bytes(values.format, column);
    strip.width = std::min(strip_columns, values.width - column);
    with_cache_format(values.format, [&](auto f) { decode_rows<f(), false>(strip, scratch); });
    add_rows<Format::float32, query_tile, Reading::strip>(
        ChunkRows::of_floats(scratch, strip.count, strip.width), weights, rows, sums + column,
        values.width, next);
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
