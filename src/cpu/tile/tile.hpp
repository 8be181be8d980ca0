// The multiply-accumulate on registers: a few rows of activations against one panel.
#pragma once

#include "cpu/tile/dot.hpp"
#include "cpu/tile/readers.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Sums in registers, for `Rows` rows and `Vectors` vectors of columns.
template <Dot D, Index Rows, Index Vectors>
struct Sums {
  using Sum = typename D::Sum;
  Sum sums[Rows * Vectors];

  /// Where sum `i` lies among the `[rows][32]` sums of a tile.
  static constexpr Index offset(Index i) { return i / Vectors * panel_width + i % Vectors * lanes; }

  /// Gives all the sums of each row that row's word.
  TILEFOLD_INLINE void fill(const void* words) {
    TILEFOLD_UNROLL
    for (Index i = 0; i < Rows * Vectors; ++i) {
      sums[i] = as<Sum>(splat(static_cast<const Word*>(words)[i / Vectors]));
    }
  }

  TILEFOLD_INLINE void load_from(const Word* memory) {
    TILEFOLD_UNROLL
    for (Index i = 0; i < Rows * Vectors; ++i) sums[i] = load<Sum>(memory + offset(i));
  }

  TILEFOLD_INLINE void store_to(Word* memory) const {
    TILEFOLD_UNROLL
    for (Index i = 0; i < Rows * Vectors; ++i) store(memory + offset(i), sums[i]);
  }

  template <std::size_t... I>
  TILEFOLD_INLINE void add_lanes(U32 a, const U32* weights, std::index_sequence<I...>) {
    ((sums[I] = D::template add_lane<I / Vectors>(sums[I], weights[I % Vectors], a)), ...);
  }

  /// Adds the products of word row `row` of each operand. The first may take the place of the sums.
  template <bool First = false, typename R>
  TILEFOLD_INLINE void add(const Word* a, const R& read, Index row, Index column) {
    decltype(D::weights(U32{})) weights[Vectors];
    TILEFOLD_UNROLL
    for (Index v = 0; v < Vectors; ++v) weights[v] = D::weights(read(row, column + v * lanes));
    if constexpr (LaneDot<D>) {
      return add_lanes(load<U32>(a + row * Rows), weights,
                       std::make_index_sequence<Rows * Vectors>{});
    }
    TILEFOLD_UNROLL
    for (Index i = 0; i < Rows; ++i) {
      if constexpr (Vectors == 1)
        sums[i] = D::add_broadcast(sums[i], weights[0], a[row * Rows + i]);
      const auto activations = D::activations(splat(a[row * Rows + i]));
      TILEFOLD_UNROLL
      for (Index v = 0; v + 1 < Vectors; v += 2) {
        Sum* const two = sums + i * Vectors + v;
        if constexpr (TwoStageDot<D>) {
          const auto left = D::multiply(weights[v], activations);
          const auto right = D::multiply(weights[v + 1], activations);
          two[0] = First ? left : D::accumulate(two[0], left);
          two[1] = First ? right : D::accumulate(two[1], right);
        } else {
          two[0] = D::add(two[0], weights[v], activations);
          two[1] = D::add(two[1], weights[v + 1], activations);
        }
      }
    }
  }
};

/// The tile that gives each word of a Reader to a Dot.
template <Dot D, Reader R>
struct DotTile {
  using Weights = R;
  static constexpr Index wide_words = digit_words;

  template <Index Rows>
  static void multiply(const TileJob& job) {
    constexpr Index vectors = tile_vectors(Rows);
    constexpr Index unrolled = 4;
    Fetcher<strands, panel_vectors / vectors> fetcher(job.fetch, job.w.panel->layout->strand_bytes);
    R read(job.w);
    TILEFOLD_NO_UNROLL
    for (Index column = 0; column < panel_width; column += vectors * lanes) {
      Word* const memory = static_cast<Word*>(job.sums) + column;
      Sums<D, Rows, vectors> sums;
      job.start != nullptr ? sums.fill(job.start) : sums.load_from(memory);
      const Word* a = job.a;
      for (Index block = 0; block < job.w.blocks.size(); ++block) {
        read.seek(block);
        fetcher.advance();
        TILEFOLD_NO_UNROLL
        for (const Word* const end = a + R::rows * Rows; a != end; a += unrolled * Rows) {
          TILEFOLD_UNROLL
          for (Index row = 0; row < unrolled; ++row) sums.add(a, read, row, column);
          read.skip_four_rows();
        }
      }
      sums.store_to(memory);
    }
  }

  /// What a word of high digits adds to one vector of sums.
  TILEFOLD_INLINE static U32 wide_products(U32 a, const R& read, Index word, Index column) {
    return D::add(U32{}, D::weights(read(word, column)), D::activations(a)) << 8;
  }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
