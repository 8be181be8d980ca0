// Dot products of queries with a chunk of keys, by three routes that round alike.
#pragma once

#include "cpu/attention/cache.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

// For a few queries, the lanes of a vector are the chains of one or two dot products.

/// The keys that `score_some` copies at a time.
inline constexpr Index piece_keys = 8;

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

#if TILEFOLD_LANES <= 8

inline constexpr Index chain_vectors = dot_chains / lanes;
/// The dot products of a tile.
inline constexpr Index tile_dots = 8;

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
            sum = fused_multiply_add(load<F32>(queries + row * keys.width + column + v * lanes), x,
                                     sum);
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

#else

inline constexpr Index key_pairs = piece_keys / 2;

/// Writes a piece of keys as `[step][key][chain]`, so that a vector holds a step of two keys.
template <Format F>
[[gnu::noinline]] void interleave_keys(const ChunkRows keys, float* to) {
  for (Index key = 0; key < piece_keys; ++key, to += dot_chains) {
    for_each_vector<F>(
        row_or_last(keys, key), keys.width, [to](Index column, F32 x) TILEFOLD_LAMBDA {
          store(to + column * piece_keys, _mm512_castps512_ps256(x));
          store(to + (column + dot_chains) * piece_keys, _mm512_extractf32x8_ps(x, 1));
        });
  }
}

/// Where `add_fours` of two rows left the low or high four chains of each of their dot products.
template <Word High>
constexpr Word half_of_dot(std::size_t i) {
  return i / piece_keys * lanes + i % 2 * dot_chains + High * 4 + i % piece_keys / 2;
}

template <Index Rows>
TILEFOLD_INLINE void store_dots(const F32 (&sums)[Rows][key_pairs], float* scores) {
  TILEFOLD_UNROLL
  for (Index row = 0; row < Rows; row += 2) {
    const F32 a = add_fours(sums[row]);
    const F32 b = Rows > 1 ? add_fours(sums[(row + 1) % Rows]) : a;
    const F32 dots = shuffle<half_of_dot<0>>(a, b) + shuffle<half_of_dot<1>>(a, b);
    store(scores + row * chunk_keys, _mm512_castps512_ps256(dots));
    if (Rows > 1) store(scores + (row + 1) * chunk_keys, _mm512_extractf32x8_ps(dots, 1));
  }
}

/// One step of the chains of two keys.
template <Format F>
TILEFOLD_INLINE F32 load_pair(const std::byte* first, const std::byte* second) {
  if constexpr (F == Format::float32) {
    return _mm512_insertf32x8(_mm512_castps256_ps512(load<__m256>(first)), load<__m256>(second), 1);
  } else {
    const __m256i halves = _mm256_set_m128i(load<__m128i>(second), load<__m128i>(first));
    return load_as<F>(&halves);
  }
}

template <Format F, Index Rows>
[[gnu::noinline]] void score_rows(const ChunkRows keys, const float* queries, float* scores) {
  constexpr Index size = element_size(F);
  for (Index first = 0; first < keys.count; first += piece_keys) {
    const std::byte* key[piece_keys];
    TILEFOLD_UNROLL
    for (Index k = 0; k < piece_keys; ++k) key[k] = row_or_last(keys, first + k);
    F32 sums[Rows][key_pairs] = {};
    for (Index column = 0; column < keys.width; column += width_step) {
      if (column * size % cache_line == 0) {
        TILEFOLD_UNROLL
        for (const std::byte* each : key) fetch_ahead(each + column * size, keys.ahead);
      }
      TILEFOLD_UNROLL
      for (Index at = column; at != column + width_step; at += dot_chains) {
        TILEFOLD_UNROLL
        for (Index pair = 0; pair < key_pairs; ++pair) {
          const F32 x = load_pair<F>(key[2 * pair] + at * size, key[2 * pair + 1] + at * size);
          TILEFOLD_UNROLL
          for (Index row = 0; row < Rows; ++row) {
            const F32 q = _mm512_broadcast_f32x8(load<__m256>(queries + row * keys.width + at));
            sums[row][pair] = fused_multiply_add(q, x, sums[row][pair]);
          }
        }
      }
    }
    store_dots(sums, scores + first);
  }
}

/// Meanwhile it fetches the memory that lies ahead of the keys of `fetched`.
template <Index Rows>
[[gnu::noinline]] void score_pairs(const float* keys, const float* queries,
                                   const ChunkRows& fetched, float* scores) {
  const Index width = fetched.width;
  const Index count = fetched.count;
  const Index stride = fetched.stride;
  const Index step_bytes = row_bytes(fetched.format, 2 * width_step) / 2;
  std::uintptr_t ahead = address_ahead(fetched);
  F32 sums[Rows][key_pairs] = {};
  for (Index column = 0; column < width; column += width_step, ahead += step_bytes) {
    for (Index key = 0; key < count; ++key) prefetch_to_l2(ahead + key * stride);
    TILEFOLD_UNROLL
    for (Index step = 0; step < width_step; step += dot_chains) {
      TILEFOLD_UNROLL
      for (Index row = 0; row < Rows; ++row) {
        const F32 q = _mm512_broadcast_f32x8(load<__m256>(queries + row * width + column + step));
        TILEFOLD_UNROLL
        for (Index pair = 0; pair < key_pairs; ++pair) {
          const F32 x = load<F32>(keys + (column + step) * piece_keys + pair * lanes);
          sums[row][pair] = fused_multiply_add(q, x, sums[row][pair]);
        }
      }
    }
  }
  store_dots(sums, scores);
}

#endif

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

#if TILEFOLD_LANES <= 8

inline void score_some(const ChunkRows& keys, const float* queries, Index rows, float* scratch,
                       float* scores) {
  for (Index first = 0; first < keys.count; first += piece_keys) {
    const ChunkRows piece = keys.from(first, piece_keys);
    decode(piece, scratch);
    score_in_place<Format::float32>(ChunkRows::of_floats(scratch, piece.count, keys.width), queries,
                                    rows, scores + first);
  }
}

inline constexpr Index least_for_some = many_queries;
inline constexpr Index least_for_many = many_queries;

#else

inline void score_some(const ChunkRows& keys, const float* queries, Index rows, float* scratch,
                       float* scores) {
  const Index share = divide_up(piece_keys, divide_up(rows, 4));
  for (Index first = 0; first < keys.count; first += piece_keys) {
    const ChunkRows piece = keys.from(first, piece_keys);
    with_cache_format(keys.format, [&](auto f) { interleave_keys<f()>(piece, scratch); });
    for (Index row = 0, fetched = 0; row < rows; fetched += share) {
      const Index height = std::bit_floor(std::size_t(std::min<Index>(rows - row, 4)));
      const auto tile = height == 4   ? score_pairs<4>
                        : height == 2 ? score_pairs<2>
                                      : score_pairs<1>;
      tile(scratch, queries + row * keys.width, piece.from(fetched, share),
           scores + row * chunk_keys + first);
      row += height;
    }
  }
}

inline constexpr Index least_for_some = 5;
inline constexpr Index least_for_many = 2 * many_queries;

#endif

// For many queries, the lanes are keys, and the chains run one after another.

inline constexpr Index key_vectors = vectors_across(query_tile);
inline constexpr Index tile_keys = key_vectors * lanes;

/// Writes a vector's worth of a tile's keys, which are stored as `[chain][step][key]`.
template <Format F>
[[gnu::noinline]] void transpose_keys(const ChunkRows keys, float* to) {
  const Index steps = keys.width / dot_chains;
  for (Index column = 0; column < keys.width; column += lanes) {
    U32 square[lanes];
    TILEFOLD_UNROLL
    for (Index i = 0; i < lanes; ++i) {
      square[i] = as<U32>(load_as<F>(row_or_last(keys, i) + column * element_size(F)));
    }
    transpose(square);
    float* corner = to + (column % dot_chains * steps + column / dot_chains) * tile_keys;
    TILEFOLD_UNROLL
    for (Index i = 0; i < lanes; ++i) {
      store(corner + (i % dot_chains * steps + i / dot_chains) * tile_keys, square[i]);
    }
  }
}

/// Meanwhile it fetches the memory that lies ahead of the keys of `fetched`, a part for each chain.
[[gnu::noinline]] inline void score_tile(const float* keys, const float* queries,
                                         const ChunkRows& fetched, float* scores) {
  const Index width = fetched.width;
  const Index part = divide_up(row_bytes(fetched.format, width), dot_chains);
  // The totals of one, two and four chains that wait for their partners.
  F32 waiting[3][query_tile][key_vectors];
  TILEFOLD_UNROLL
  for (Index chain = 0; chain < dot_chains; ++chain) {
    fetch_columns(fetched, {chain * part, (chain + 1) * part});
    F32 sums[query_tile][key_vectors] = {};
    const float* query = queries + chain;
    const float* end = keys + width / dot_chains * tile_keys;
    do {
      TILEFOLD_UNROLL
      for (Index row = 0; row < query_tile; ++row) {
        const F32 q = splat(query[row * width]);
        TILEFOLD_UNROLL
        for (Index v = 0; v < key_vectors; ++v) {
          sums[row][v] = fused_multiply_add(q, load<F32>(keys + v * lanes), sums[row][v]);
        }
      }
      keys += tile_keys;
      query += dot_chains;
    } while (keys != end);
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
  const Index share = divide_up(tile_keys, divide_up(rows, query_tile));
  for (Index first = 0; first < keys.count; first += tile_keys) {
    for (Index key = 0; key < tile_keys; key += lanes) {
      ChunkRows some = keys.from(std::min(first + key, keys.count - 1), lanes);
      if (!is_float(some.format)) {
        float* floats = scratch + tile_keys * keys.width;
        with_cache_format(some.format, [&](auto f) { decode_rows<f(), false>(some, floats); });
        some = ChunkRows::of_floats(floats, some.count, keys.width);
      }
      with_float_format(some.format, [&](auto f) { transpose_keys<f()>(some, scratch + key); });
    }
    const ChunkRows tile = keys.from(first, tile_keys);
    for (Index row = 0, fetched = 0; row < rows; row += query_tile, fetched += share) {
      score_tile(scratch, queries + row * keys.width, tile.from(fetched, share),
                 scores + row * chunk_keys + first);
    }
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
