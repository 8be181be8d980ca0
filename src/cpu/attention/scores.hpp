// Dot products of queries with a chunk of keys, by two routes that round alike.
#pragma once

#include "cpu/attention/tiles.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

// For a few queries, the lanes of a vector are the chains of one dot product.
#if TILEFOLD_LANES <= 8

inline constexpr Index chain_vectors = dot_chains / lanes;
/// The dot products of a tile.
inline constexpr Index tile_dots = 8;

template <Word Odd>
constexpr Word alternate_within_fours(std::size_t i) {
  return i / 4 * 4 + i % 2 * 2 + Odd + i % 4 / 2 * lanes;
}
template <Word High>
constexpr Word same_fours(std::size_t i) {
  return High * 4 + i % 4 + i / 4 * lanes;
}

TILEFOLD_INLINE F32 add_neighbours(F32 a, F32 b) {
  return shuffle<alternate_within_fours<0>>(a, b) + shuffle<alternate_within_fours<1>>(a, b);
}

/// In each four lanes, the totals of those lanes of four vectors.
TILEFOLD_INLINE F32 add_fours(const F32* x) {
  return add_neighbours(add_neighbours(x[0], x[1]), add_neighbours(x[2], x[3]));
}

TILEFOLD_INLINE void add_chains(const F32 (&sums)[chain_vectors][tile_dots], float* dots) {
#if TILEFOLD_LANES == 8
  const F32 a = add_fours(sums[0]);
  const F32 b = add_fours(sums[0] + 4);
  store(dots, shuffle<same_fours<0>>(a, b) + shuffle<same_fours<1>>(a, b));
#else
  store(dots, add_fours(sums[0]) + add_fours(sums[1]));
  store(dots + 4, add_fours(sums[0] + 4) + add_fours(sums[1] + 4));
#endif
}

template <Format F, Index Rows>
[[gnu::noinline]] void score_rows(const ChunkRows keys, const float* queries, float* scores) {
  constexpr Index across = tile_dots / Rows;
  constexpr Index size = element_size(F);
  for (Index first = 0; first < keys.count; first += across) {
    const std::byte* key[across];
    TILEFOLD_UNROLL
    for (Index k = 0; k < across; ++k) key[k] = row_or_last(keys, first + k);
    F32 sums[chain_vectors][tile_dots] = {};
    for (Index column = 0; column < keys.width; column += width_step) {
      TILEFOLD_UNROLL
      for (Index v = 0; v < width_step / lanes; ++v) {
        TILEFOLD_UNROLL
        for (Index k = 0; k < across; ++k) {
          if (v == 0) fetch_ahead(key[k] + column * size, keys.ahead);
          const F32 x = load_as<F>(key[k] + (column + v * lanes) * size);
          TILEFOLD_UNROLL
          for (Index row = 0; row < Rows; ++row) {
            F32& sum = sums[v % chain_vectors][row * across + k];
            sum = fused(load<F32>(queries + row * keys.width + column + v * lanes), x, sum);
          }
        }
      }
    }
    float dots[tile_dots];
    add_chains(sums, dots);
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      std::memcpy(scores + row * chunk_keys + first, dots + row * across, across * sizeof(float));
    }
  }
}

template <Format F, Index Rows = 4>
TILEFOLD_INLINE void score_in_place(const ChunkRows& keys, const float* queries, Index rows,
                                    float* scores) {
  for (; rows >= Rows; rows -= Rows, queries += Rows * keys.width, scores += Rows * chunk_keys) {
    score_rows<F, Rows>(keys, queries, scores);
  }
  if constexpr (Rows > 1) score_in_place<F, Rows / 2>(keys, queries, rows, scores);
}

inline void score_few(const ChunkRows& keys, const float* queries, Index rows, float* scores) {
  with_float_format(keys.format, [&](auto f) { score_in_place<f()>(keys, queries, rows, scores); });
}

#else
inline constexpr std::nullptr_t score_few = nullptr;
#endif

// For many queries, the lanes are keys, and the chains run one after another.

inline constexpr Index key_vectors = vectors_across(query_tile);
inline constexpr Index tile_keys = key_vectors * lanes;

/// Writes a tile's keys, from `first` on, as `[chain][step][key]`.
template <Format F>
[[gnu::noinline]] void transpose_keys(const ChunkRows keys, Index first, float* to) {
  const Index steps = keys.width / dot_chains;
  for (Index k = 0; k < tile_keys; k += lanes) {
    for (Index column = 0; column < keys.width; column += lanes) {
      U32 square[lanes];
      TILEFOLD_UNROLL
      for (Index i = 0; i < lanes; ++i) {
        const std::byte* from = row_or_last(keys, first + k + i) + column * element_size(F);
        fetch_ahead(from, keys.ahead);
        square[i] = as<U32>(load_as<F>(from));
      }
      transpose(square);
      float* corner = to + (column % dot_chains * steps + column / dot_chains) * tile_keys + k;
      TILEFOLD_UNROLL
      for (Index i = 0; i < lanes; ++i) {
        store(corner + (i % dot_chains * steps + i / dot_chains) * tile_keys, square[i]);
      }
    }
  }
}

[[gnu::noinline]] inline void score_tile(const float* keys, const float* queries, Index width,
                                         float* scores) {
  // The totals of one, two and four chains that wait for their partners.
  F32 waiting[3][query_tile][key_vectors];
  TILEFOLD_UNROLL
  for (Index chain = 0; chain < dot_chains; ++chain) {
    F32 sums[query_tile][key_vectors] = {};
    const float* end = queries + width / dot_chains;
    do {
      TILEFOLD_UNROLL
      for (Index row = 0; row < query_tile; ++row) {
        const F32 q = splat(queries[row * width]);
        TILEFOLD_UNROLL
        for (Index v = 0; v < key_vectors; ++v) {
          sums[row][v] = fused(q, load<F32>(keys + v * lanes), sums[row][v]);
        }
      }
      keys += tile_keys;
    } while (++queries != end);
    const int levels = std::countr_one(unsigned(chain));
    TILEFOLD_UNROLL
    for (Index row = 0; row < query_tile; ++row) {
      TILEFOLD_UNROLL
      for (Index v = 0; v < key_vectors; ++v) {
        F32 sum = sums[row][v];
        for (int level = 0; level < levels; ++level) sum += waiting[level][row][v];
        if (chain + 1 < dot_chains) {
          waiting[levels][row][v] = sum;
        } else {
          store(scores + row * chunk_keys + v * lanes, sum);
        }
      }
    }
  }
}

inline void score_many(const ChunkRows& keys, const float* queries, Index rows, float* scratch,
                       float* scores) {
  for (Index first = 0; first < keys.count; first += tile_keys) {
    with_float_format(keys.format, [&](auto f) { transpose_keys<f()>(keys, first, scratch); });
    for (Index row = 0; row < rows; row += query_tile) {
      score_tile(scratch, queries + row * keys.width, keys.width,
                 scores + row * chunk_keys + first);
    }
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
