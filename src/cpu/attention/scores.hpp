// Dot products of queries with a chunk of keys, by three routes that round alike.
#pragma once

#include "cpu/attention/cache.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

enum class ScoreRoute : std::uint8_t {
  few,   ///< The keys are read where they lie.
  some,  ///< Through a copy of a few keys at a time.
  many,  ///< Through a transposed copy.
};

// For a few queries, the lanes of a vector are the chains of one or two dot products.

/// The keys that `score_some` copies at a time.
inline constexpr Index piece_keys = 8;
/// Up to this width, a piece and a tile's queries stay in L1.
inline constexpr Index widest_piece = 640;

template <Word High>
constexpr Word same_fours(std::size_t i) {
  return High * 4 + i % 4 + i / 4 * lanes;
}

/// In each four lanes, the totals of those lanes of four vectors.
TILEFOLD_INLINE F32 add_fours(const F32* x) {
  return add_neighbours(add_neighbours(x[0], x[1]), add_neighbours(x[2], x[3]));
}

#if TILEFOLD_LANES <= 8

inline constexpr Index chain_vectors = dot_chains / lanes;

/// The keys of a tile. Twelve sums leave no register for a block's scale, and float32 comes in
/// pieces that three does not divide.
constexpr Index keys_across(Format format, Index rows) {
  return lanes == 8 && rows == 4 && is_float(format) && format != Format::float32 ? 3 : 8 / rows;
}

template <Index Dots>
TILEFOLD_INLINE void add_chains(const F32 (&sums)[chain_vectors][Dots], float* dots) {
  TILEFOLD_UNROLL
  for (Index i = 0; i < Dots; i += lanes) {
    const F32 a = add_fours(sums[0] + i);
#if TILEFOLD_LANES == 8
    const F32 b = i + 4 < Dots ? add_fours(sums[0] + i + 4) : a;
    store(dots + i, shuffle<same_fours<0>>(a, b) + shuffle<same_fours<1>>(a, b));
#else
    store(dots + i, a + add_fours(sums[1] + i));
#endif
  }
}

template <Format F, Index Rows>
[[gnu::noinline]] void score_rows(const ChunkRows keys, const float* queries, float* scores,
                                  Upcoming& upcoming) {
  constexpr Index across = keys_across(F, Rows);
  // With more steps in a turn, GCC spills some of twelve sums.
  constexpr Index columns = Rows * across > 8 ? dot_chains : step_columns(F);
  constexpr Index step_bytes = row_bytes(F, columns);
  // The shorter side of the tile stays in registers.
  constexpr bool holds_keys = across < Rows;
  constexpr Index shorter = std::min(across, Rows);
  constexpr Index longer = std::max(across, Rows);
  PacedFetch<across * step_bytes> fetch(upcoming, Rows * across * columns);
  // The last tile overlaps the one before, so as to write nothing past a piece.
  const Index last = std::max<Index>(keys.count - across, 0);
  for (Index next = 0; next < keys.count; next += across) {
    const Index first = std::min(next, last);
    const std::byte* key[across];
    TILEFOLD_UNROLL
    for (Index k = 0; k < across; ++k) key[k] = row_or_last(keys, first + k);
    F32 sums[chain_vectors][Rows * across] = {};
    Index column = 0;
    Index at = 0;
    do {
      fetch();
      TILEFOLD_UNROLL
      for (Index v = 0; v < columns / lanes; ++v) {
        const auto query = [&](Index row) TILEFOLD_LAMBDA {
          return in_its_turn(load<F32>(queries + row * keys.width + column + v * lanes));
        };
        const auto value = [&](Index k)
                               TILEFOLD_LAMBDA { return load_values<F>(key[k] + at, v * lanes); };
        F32 held[shorter];
        TILEFOLD_UNROLL
        for (Index i = 0; i < shorter; ++i) held[i] = holds_keys ? value(i) : query(i);
        TILEFOLD_UNROLL
        for (Index j = 0; j < longer; ++j) {
          const F32 other = holds_keys ? query(j) : value(j);
          TILEFOLD_UNROLL
          for (Index i = 0; i < shorter; ++i) {
            F32& sum = sums[v % chain_vectors][holds_keys ? j * across + i : i * across + j];
            sum = fused_multiply_add(held[i], other, sum);
          }
        }
      }
      at += step_bytes;
      column += columns;
    } while (column < keys.width);
    float dots[round_up(Rows * across, lanes)];
    add_chains(sums, dots);
    TILEFOLD_UNROLL
    for (Index row = 0; row < Rows; ++row) {
      // GCC would copy three floats through the stack.
      constexpr Index run = across == 3 ? 1 : across;
      TILEFOLD_UNROLL
      for (Index k = 0; k < across; k += run)
        std::memcpy(scores + row * chunk_keys + first + k, dots + row * across + k,
                    run * sizeof(float));
    }
  }
}

#else

inline constexpr Index key_pairs = piece_keys / 2;

/// Writes a piece of keys as `[step][key][chain]`, so that a vector holds a step of two keys.
template <Format F>
[[gnu::noinline]] void interleave_keys(const ChunkRows keys, float* to, Upcoming& upcoming) {
  PacedFetch<cache_line> fetch(upcoming, step_columns(F) * copy_work);
  for (Index key = 0; key < piece_keys; ++key, to += dot_chains) {
    for_each_vector<F>(
        row_or_last(keys, key), keys.width, fetch, [to](Index column, F32 x) TILEFOLD_LAMBDA {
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
[[gnu::noinline]] void score_rows(const ChunkRows keys, const float* queries, float* scores,
                                  Upcoming& upcoming) {
  constexpr Index size = element_size(F);
  PacedFetch<piece_keys * width_step * size> fetch(upcoming, Rows * piece_keys * width_step);
  for (Index first = 0; first < keys.count; first += piece_keys) {
    const std::byte* key[piece_keys];
    TILEFOLD_UNROLL
    for (Index k = 0; k < piece_keys; ++k) key[k] = row_or_last(keys, first + k);
    F32 sums[Rows][key_pairs] = {};
    for (Index column = 0; column < keys.width; column += width_step) {
      fetch();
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

template <Index Rows>
[[gnu::noinline]] void score_pairs(const float* keys, const float* queries, Index width,
                                   float* scores, Upcoming& upcoming) {
  F32 sums[Rows][key_pairs] = {};
  PacedFetch<4 * cache_line> fetch(upcoming, Rows * piece_keys * width_step);
  for (Index column = 0; column < width; column += width_step) {
    fetch();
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
                                    float* scores, Upcoming& upcoming) {
  for (; rows >= Rows; rows -= Rows, queries += Rows * keys.width, scores += Rows * chunk_keys) {
    score_rows<F, Rows>(keys, queries, scores, upcoming);
  }
  if constexpr (Rows > 1) score_in_place<F, Rows / 2>(keys, queries, rows, scores, upcoming);
}

/// Narrower vectors leave no registers for the scales of q8_0, and wider ones hold two keys.
inline constexpr bool scores_blocks = lanes == 8;

inline void score_few(const ChunkRows& keys, const float* queries, Index rows, float* scores,
                      Upcoming& upcoming) {
  with_tile_format(keys.format, [&](auto f) {
    if constexpr (scores_blocks || is_float(f()))
      score_in_place<f()>(keys, queries, rows, scores, upcoming);
  });
}

#if TILEFOLD_LANES <= 8

inline void score_some(const ChunkRows& keys, const float* queries, Index rows, float* scratch,
                       float* scores, Upcoming& upcoming) {
  for (Index first = 0; first < keys.count; first += piece_keys) {
    const ChunkRows piece = keys.from(first, piece_keys);
    decode(piece, scratch, upcoming);
    score_in_place<Format::float32>(ChunkRows::of_floats(scratch, piece.count, keys.width), queries,
                                    rows, scores + first, upcoming);
  }
}

constexpr ScoreRoute score_route(Format format, Index rows, Index width) {
  // For wide keys, adding up the chains costs less than transposing.
  const bool is_wide = lanes == 8 && width >= 256 && width <= widest_piece;
  if (rows >= (is_wide ? 2 * many_queries : many_queries)) return ScoreRoute::many;
  const bool in_place =
      is_float(format) || (scores_blocks && format == Format::q8_0 && is_one_tile(rows));
  return in_place ? ScoreRoute::few : ScoreRoute::some;
}

#else

inline void score_some(const ChunkRows& keys, const float* queries, Index rows, float* scratch,
                       float* scores, Upcoming& upcoming) {
  for (Index first = 0; first < keys.count; first += piece_keys) {
    const ChunkRows piece = keys.from(first, piece_keys);
    with_cache_format(keys.format, [&](auto f) { interleave_keys<f()>(piece, scratch, upcoming); });
    for (Index row = 0; row < rows;) {
      const Index height = std::bit_floor(std::size_t(std::min<Index>(rows - row, 4)));
      const auto tile = height == 4   ? score_pairs<4>
                        : height == 2 ? score_pairs<2>
                                      : score_pairs<1>;
      tile(scratch, queries + row * keys.width, keys.width, scores + row * chunk_keys + first,
           upcoming);
      row += height;
    }
  }
}

constexpr ScoreRoute score_route(Format format, Index rows, Index width) {
  const bool piece_fits = width <= widest_piece || !is_float(format);
  if (rows >= (piece_fits ? 2 * many_queries : many_queries)) return ScoreRoute::many;
  return !is_float(format) || (piece_fits && rows > 4) ? ScoreRoute::some : ScoreRoute::few;
}

#endif

// For many queries, the lanes are keys, and the chains run one after another.

inline constexpr Index key_vectors = vectors_across(query_tile);
inline constexpr Index tile_keys = key_vectors * lanes;
/// The chains that a tile runs together. With two it stores half as many sums at once, which AVX2
/// would otherwise wait for.
inline constexpr Index tile_chains = lanes == 8 ? 2 : 1;
inline constexpr Index tile_rows = query_tile / tile_chains;

/// Writes a vector's worth of a tile's keys, which are stored as `[pass][step][chain][key]`.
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
    const auto place = [steps](Index at) TILEFOLD_LAMBDA {
      const Index pass = at % dot_chains / tile_chains;
      return ((pass * steps + at / dot_chains) * tile_chains + at % tile_chains) * tile_keys;
    };
    float* corner = to + place(column);
    TILEFOLD_UNROLL
    for (Index i = 0; i < lanes; ++i) {
      store(corner + place(i), square[i]);
    }
  }
}

TILEFOLD_INLINE void score_tile(const float* keys, const float* queries, Index width,
                                float* scores) {
  constexpr Index passes = dot_chains / tile_chains;
  // The totals of one, two and four passes that wait for their partners.
  F32 memory[3][tile_rows][key_vectors];
  auto* waiting = opaque(&memory[0]);
  TILEFOLD_UNROLL
  for (Index pass = 0; pass < passes; ++pass) {
    F32 sums[tile_chains][tile_rows][key_vectors] = {};
    const float* query = queries + pass * tile_chains;
    const float* end = keys + width / passes * tile_keys;
    do {
      TILEFOLD_UNROLL
      for (Index chain = 0; chain < tile_chains; ++chain, keys += tile_keys) {
        F32 x[key_vectors];
        TILEFOLD_UNROLL
        for (Index v = 0; v < key_vectors; ++v) x[v] = in_its_turn(load<F32>(keys + v * lanes));
        TILEFOLD_UNROLL
        for (Index row = 0; row < tile_rows; ++row) {
          const F32 q = splat(query[row * width + chain]);
          TILEFOLD_UNROLL
          for (Index v = 0; v < key_vectors; ++v)
            sums[chain][row][v] = fused_multiply_add(q, x[v], sums[chain][row][v]);
        }
      }
      query += dot_chains;
    } while (keys != end);
    forget_memory();
    const int levels = std::countr_one(unsigned(pass));
    TILEFOLD_UNROLL
    for (Index row = 0; row < tile_rows; ++row) {
      TILEFOLD_UNROLL
      for (Index v = 0; v < key_vectors; ++v) {
        F32 sum = sums[0][row][v];
        if constexpr (tile_chains == 2) sum += sums[tile_chains - 1][row][v];
        for (int level = 0; level < levels; ++level) sum += waiting[level][row][v];
        if (pass + 1 < passes) {
          waiting[levels][row][v] = sum;
        } else {
          store(scores + row * chunk_keys + v * lanes, sum);
        }
      }
    }
  }
}

[[gnu::noinline]] inline void score_tiles(const float* keys, const float* queries, Index rows,
                                          Index width, float* scores, Upcoming& upcoming) {
  for (Index row = 0; row < rows; row += tile_rows) {
    upcoming.advance(tile_rows * tile_keys * width);
    score_tile(keys, queries + row * width, width, scores + row * chunk_keys);
  }
}

inline void score_many(const ChunkRows& keys, const float* queries, Index rows, float* scratch,
                       float* scores, Upcoming& upcoming) {
  for (Index first = 0; first < keys.count; first += tile_keys) {
    for (Index key = 0; key < tile_keys; key += lanes) {
      ChunkRows some = keys.from(std::min(first + key, keys.count - 1), lanes);
      if (!is_float(some.format)) {
        float* floats = scratch + tile_keys * keys.width;
        decode(some, floats, upcoming);
        some = ChunkRows::of_floats(floats, some.count, keys.width);
      }
      with_float_format(some.format, [&](auto f) { transpose_keys<f()>(some, scratch + key); });
    }
    score_tiles(scratch, queries, rows, keys.width, scores + first, upcoming);
  }
}

inline void score(const ChunkRows& keys, const float* queries, Index rows, float* scratch,
                  float* scores, Upcoming& upcoming) {
  const ScoreRoute route = score_route(keys.format, rows, keys.width);
  if (route == ScoreRoute::few) {
    upcoming.spread_over(keys.count * keys.width * rows);
    score_few(keys, queries, rows, scores, upcoming);
  } else if (route == ScoreRoute::some) {
    upcoming.spread_over(keys.count * keys.width * (rows + copy_work));
    score_some(keys, queries, rows, scratch, scores, upcoming);
  } else {
    upcoming.spread_over(round_up(keys.count, tile_keys) * keys.width *
                         (round_up(rows, tile_rows) + (is_float(keys.format) ? 0 : copy_work)));
    score_many(keys, queries, rows, scratch, scores, upcoming);
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
