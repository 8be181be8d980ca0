// The short convolution on a strip of channels.
#pragma once

#include "cpu/attention/pointwise.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

TILEFOLD_INTERLEAVED inline void convolve(const ConvolutionWindow& shared, Index oldest, float* out,
                                          Upcoming& next_in, Upcoming& next_out) {
  // A copy, which no store can change.
  const ConvolutionWindow window = shared;
  const Index width = window.width;
  next_in.spread_over(width);
  next_out.spread_over(width);
  PacedFetch<vector_bytes> fetch_in(next_in, lanes);
  PacedFetch<vector_bytes> fetch_out(next_out, lanes);
  in_runs(width, [&](Index i, auto count) TILEFOLD_LAMBDA {
    F32 sums[count()];
    TILEFOLD_UNROLL
    for (Index v = 0; v < count.value; ++v) {
      fetch_in();
      fetch_out();
      sums[v] = load<F32>(window.bias + i + v * lanes);
    }
    for (Index tap = 0, row = oldest; tap < window.taps;
         ++tap, row = row + 1 < window.taps ? row + 1 : 0) {
      TILEFOLD_UNROLL
      for (Index v = 0; v < count.value; ++v) {
        sums[v] =
            fused_multiply_add(load<F32>(window.weights + tap * width + i + v * lanes),
                               load<F32>(window.inputs + row * width + i + v * lanes), sums[v]);
      }
    }
    if (window.silu) {
      TILEFOLD_UNROLL
      for (Index v = 0; v < count.value; ++v) sums[v] = silu(sums[v]);
    }
    TILEFOLD_UNROLL
    for (Index v = 0; v < count.value; ++v) store(out + i + v * lanes, sums[v]);
  });
}

/// Where lane `i` of vector `Which` comes from, among `Count` vectors laid end to end.
template <bool Splits, Word Count, Word Which>
constexpr Word transposed_lane(std::size_t i) {
  const Word place = Which * lanes + i;
  return Splits ? i * Count + Which : place % Count * lanes + place / Count;
}

/// Takes from vector `Last` the lanes that come from it. The others are in place after the first.
template <auto Source, Word Last>
constexpr Word merge_lanes(std::size_t i) {
  if (Source(i) / lanes == Last) return lanes + Source(i) % lanes;
  return Last == 1 ? Source(i) % lanes : i;
}

template <auto Source, Word Last>
TILEFOLD_INLINE F32 collect_lanes(const F32* vectors) {
  if constexpr (Last == 0) {
    return vectors[0];
  } else {
    return shuffle<merge_lanes<Source, Last>>(collect_lanes<Source, Last - 1>(vectors),
                                              vectors[Last]);
  }
}

template <bool Splits, typename Byte, Word... Which>
TILEFOLD_INLINE void transpose_columns(Byte* joined, float* const* rows, Index width,
                                       std::integer_sequence<Word, Which...>) {
  constexpr Word count = sizeof...(Which);
  for (Index i = 0; i < width; i += lanes, joined += count * vector_bytes) {
    if constexpr (Splits) {
      const F32 vectors[] = {load<F32>(joined + Which * vector_bytes)...};
      (store(rows[Which] + i,
             collect_lanes<transposed_lane<true, count, Which>, count - 1>(vectors)),
       ...);
    } else {
      const F32 vectors[] = {load<F32>(rows[Which] + i)...};
      (store(joined + Which * vector_bytes,
             collect_lanes<transposed_lane<false, count, Which>, count - 1>(vectors)),
       ...);
    }
  }
}

template <bool Splits, typename Byte>
TILEFOLD_INLINE void transpose_columns(Byte* joined, float* const* rows, Index width, Index count) {
  if (count == 2)
    transpose_columns<Splits>(joined, rows, width, std::make_integer_sequence<Word, 2>{});
  if (count == 3)
    transpose_columns<Splits>(joined, rows, width, std::make_integer_sequence<Word, 3>{});
  if (count == 4)
    transpose_columns<Splits>(joined, rows, width, std::make_integer_sequence<Word, 4>{});
}

inline void split_columns(const std::byte* from, Index width, Index count, float* const* to) {
  transpose_columns<true>(from, to, width, count);
}

inline void join_columns(float* const* from, Index width, Index count, std::byte* to) {
  transpose_columns<false>(to, from, width, count);
}

}  // namespace tilefold::detail::TILEFOLD_ISA
