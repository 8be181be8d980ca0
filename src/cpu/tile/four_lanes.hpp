// The primitives that all instruction sets with four lanes share.
#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Loads four or eight words from `row(lane)` for each lane. Vector i gets word i of every row.
template <Index Count, typename Row>
TILEFOLD_INLINE void load_transposed(const Row& row, U32* out) {
  TILEFOLD_UNROLL
  for (Index first = 0; first < Count; first += 4) {
    TILEFOLD_UNROLL
    for (Index i = 0; i < 4; ++i) out[first + i] = load<U32>(row(i) + 4 * first);
    transpose(out + first);
  }
}

}  // namespace tilefold::detail::TILEFOLD_ISA
