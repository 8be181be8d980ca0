// The table look-ups of the readers, for instruction sets that cannot permute bytes across a whole
// vector. See also ../avx512/permuting_look_ups.hpp.
#pragma once

#include "cpu/vector/vector.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// Replaces each byte by the entry of `table` that its low nibble names.
TILEFOLD_INLINE U32 look_up_nibbles(const std::uint8_t* table, U32 x) {
  return look_up(table, x & 0x0f0f0f0fU);
}

/// The 16-bit entries that bytes 0 and 2 of each lane name, and those of bytes 1 and 3.
struct Entries {
  U32 even;
  U32 odd;
};

template <typename Half, std::size_t... I>
TILEFOLD_INLINE auto side_by_side(Half low, Half high, std::index_sequence<I...>) {
  return __builtin_shufflevector(low, high, I...);
}

/// `Count` vectors of eight halves as one.
template <Index Count, typename Eight>
TILEFOLD_INLINE auto joined(const Eight* parts) {
  if constexpr (Count == 1) {
    return *parts;
  } else {
    return side_by_side(joined<Count / 2>(parts), joined<Count / 2>(parts + Count / 2),
                        std::make_index_sequence<8 * Count>{});
  }
}

/// One by one, because gather instructions are slower than this on many processors.
template <Index Size>
TILEFOLD_INLINE U32 look_up_halves(const CodeBook<Size>& grid, U32 indices) {
  using Eight [[gnu::vector_size(16)]] = std::uint16_t;
  std::uint16_t names[2 * lanes];
  store(names, indices);
  asm("" : "+m"(names));  // Loads are cheaper than moving each lane out of the register.
  Eight parts[lanes / 4] = {};
  TILEFOLD_UNROLL
  for (Index i = 0; i < 2 * lanes; ++i) {
    Eight& part = parts[i / 8];
    part[i % 8] = grid.entries[names[i]];
#ifdef __x86_64__
    asm("" : "+x"(part));  // Keeps this one insertion from memory.
#endif
  }
  return as<U32>(joined<lanes / 4>(parts));
}

/// Each byte of `low` and the same byte of `high` make an index.
template <Index Size>
TILEFOLD_INLINE Entries look_up_entries(const CodeBook<Size>& grid, U32 low, U32 high) {
  return {look_up_halves(grid, (low & 0x00ff00ffU) | as<U32>(as<U16>(high) << 8)),
          look_up_halves(grid, as<U32>(as<U16>(low) >> 8) | (high & 0xff00ff00U))};
}

}  // namespace tilefold::detail::TILEFOLD_ISA
