// The weighted sum of a chunk of values. Each column of each query is one chain through the keys.
#pragma once

#include "cpu/attention/tiles.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <Format F, Index Rows, Index Vectors, bool InPlace>
[[gnu::noinline]] void add_tile(const ChunkRows& values, Index column, const float* weights,
                                float* sums) {
  constexpr Index size = element_size(F);
  const auto [data, stride, indices, count, width, format, ahead] = values;
  F32 tile[Rows][Vectors];
  TILEFOLD_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) tile[row][v] = load<F32>(sums + row * width + v * lanes);
  }
  for (Index key = 0; key < count; ++key) {
    const std::byte* from = data + (InPlace ? indices[key] : key) * stride + column * size;
    F32 x[Vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) {
      if (InPlace && v * lanes * size % cache_line == 0)
        fetch_ahead(from + v * lanes * size, ahead);
      x[v] = load_as<F>(from + v * lanes * size);
    }
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      const F32 weight = splat(weights[row * chunk_keys + key]);
      TILEFOLD_UNROLL
      for (Index v = 0; v < Vectors; ++v) tile[row][v] = fused(weight, x[v], tile[row][v]);
    }
  }
  TILEFOLD_UNROLL
  for (Index row = 0; row < Rows; ++row) {
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) store(sums + row * width + v * lanes, tile[row][v]);
  }
}

/// Takes tiles of `Rows` rows, and then lower ones. The tallest reads only a copy, which is in
/// cache.
template <Format F, Index Rows>
TILEFOLD_INLINE void add_rows(const ChunkRows& values, const float* weights, Index rows,
                              float* sums) {
  constexpr Index vectors = vectors_across(Rows);
  constexpr bool in_place = Rows < query_tile;
  for (; rows >= Rows; rows -= Rows, weights += Rows * chunk_keys, sums += Rows * values.width) {
    Index column = 0;
    for (; column + vectors * lanes <= values.width; column += vectors * lanes) {
      add_tile<F, Rows, vectors, in_place>(values, column, weights, sums + column);
    }
    for (; column < values.width; column += width_step) {
      add_tile<F, Rows, width_step / lanes, in_place>(values, column, weights, sums + column);
    }
  }
  if constexpr (Rows > 1) add_rows<F, (Rows > 2 ? Rows - 2 : 1)>(values, weights, rows, sums);
}

/// A copy as floats, whose stride keeps a column of it out of a single cache set.
template <Format F>
TILEFOLD_INLINE ChunkRows copy_values(const ChunkRows values, float* to) {
  const Index stride = values.width + width_step;
  for (Index key = 0; key < values.count; ++key) {
    for (Index column = 0; column < values.width; column += lanes) {
      const std::byte* from = row_or_last(values, key) + column * element_size(F);
      fetch_ahead(from, values.ahead);
      store(to + key * stride + column, load_as<F>(from));
    }
  }
  const auto* data = reinterpret_cast<const std::byte*>(to);
  return {data,
          stride * Index{sizeof(float)},
          first_rows.data(),
          values.count,
          values.width,
          Format::float32,
          0};
}

inline void add_values(const ChunkRows& values, const float* weights, Index rows, float* scratch,
                       float* sums) {
  with_float_format(values.format, [&](auto f) {
    if (rows < many_queries) return add_rows<f(), 4>(values, weights, rows, sums);
    add_rows<Format::float32, query_tile>(copy_values<f()>(values, scratch), weights, rows, sums);
  });
}

}  // namespace tilefold::detail::TILEFOLD_ISA
