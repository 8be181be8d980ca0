// The short convolution on a strip of channels.
#pragma once

#include "cpu/vector/activation.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

TILEFOLD_INTERLEAVED inline void convolve(const ConvolutionWindow& window, Index oldest,
                                          float* out) {
  const auto [width, taps, weights, bias, inputs, has_silu] = window;
  for (Index i = 0; i < width; i += state_step) {
    F32 sums[state_step / lanes];
    TILEFOLD_UNROLL
    for (Index v = 0; v < state_step / lanes; ++v) sums[v] = load<F32>(bias + i + v * lanes);
    for (Index tap = 0, row = oldest; tap < taps; ++tap, row = row + 1 < taps ? row + 1 : 0) {
      TILEFOLD_UNROLL
      for (Index v = 0; v < state_step / lanes; ++v) {
        sums[v] = fused_multiply_add(load<F32>(weights + tap * width + i + v * lanes),
                                     load<F32>(inputs + row * width + i + v * lanes), sums[v]);
      }
    }
    TILEFOLD_UNROLL
    for (Index v = 0; v < state_step / lanes; ++v) store(out + i + v * lanes, sums[v]);
  }
  for (Index i = 0; has_silu && i < width; i += lanes) store(out + i, silu(load<F32>(out + i)));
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
