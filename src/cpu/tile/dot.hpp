#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// A Dot adds to each lane the products of a word of weights and a word of activations. Either word
/// is prepared once and then used many times.
template <typename D>
concept OneStageDot = requires(typename D::Sum sum, U32 words) {
  sum = D::add(sum, D::weights(words), D::activations(words));
};

/// One that multiplies and adds apart. Tiles issue two of the first and then two of the second,
/// which keeps the multipliers busier.
template <typename D>
concept TwoStageDot = requires(typename D::Sum sum, U32 words) {
  sum = D::accumulate(sum, D::multiply(words, words));
};

/// One that takes its word of activations from a lane of a vector, which then serves all the rows.
template <typename D>
concept LaneDot = requires(typename D::Sum sum, U32 words) {
  sum = D::template add_lane<0>(sum, words, words);
};

template <typename D>
concept Dot = OneStageDot<D> || TwoStageDot<D>;

/// The base of a Dot whose instruction takes the words as they are.
template <typename SumType>
struct WholeWordDot {
  using Sum = SumType;
  TILEFOLD_INLINE static U32 weights(U32 words) { return words; }
  TILEFOLD_INLINE static U32 activations(U32 words) { return words; }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
