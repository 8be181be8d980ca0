#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// A Dot adds to each lane the products of a word of weights and a word of activations. Either word
/// is prepared once and then used many times.
template <typename D>
concept Dot = requires(typename D::Sum sum, U32 words) {
  sum = D::add(sum, D::weights(words), D::activations(words));
};

/// The base of a Dot whose instruction takes the words as they are.
template <typename SumType>
struct WholeWordDot {
  using Sum = SumType;
  TILEFOLD_INLINE static U32 weights(U32 words) { return words; }
  TILEFOLD_INLINE static U32 activations(U32 words) { return words; }
};

}  // namespace tilefold::detail::TILEFOLD_ISA
