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

/// Four indices into a code book for each lane. They are kept in memory, since loads are cheaper
/// than moving each lane out of a register.
class Indices {
 public:
  Indices() = default;
  /// Each byte of `low` and the same byte of `high` make an index.
  TILEFOLD_INLINE Indices(U32 low, U32 high)
      : Indices(Entries{(low & 0x00ff00ffU) | as<U32>(as<U16>(high) << 8),
                        as<U32>(as<U16>(low) >> 8) | (high & 0xff00ff00U)}) {}
  /// Each lies where its entry will.
  TILEFOLD_INLINE explicit Indices(const Entries& halves) {
    store(names_[0], halves.even);
    store(names_[1], halves.odd);
  }

  /// One by one, because gather instructions are slower than this on many processors.
  template <Index Size>
  TILEFOLD_INLINE U32 look_up(const CodeBook<Size>& grid, Index odd) const {
    using Eight [[gnu::vector_size(16)]] = std::uint16_t;
    using Four [[gnu::vector_size(16)]] = Word;
    Eight parts[lanes / 4] = {};
    std::uint64_t four = 0;
    TILEFOLD_UNROLL
    for (Index i = 0; i < 2 * lanes; ++i) {
      four = opaque(i % 4 == 0 ? load<std::uint64_t>(&names_[odd][i / 2]) : four >> 16);
      const std::uint16_t* const entry = &grid.entries[i % 4 < 3 ? four & 0xffff : four];
      Eight& part = parts[i / 8];
      if (i % 8 == 0) {
        part = as<Eight>(Four{load<Word>(entry)});  // The next entry overwrites the other half.
      } else {
        part[i % 8] = *entry;
      }
#ifdef __x86_64__
      asm("" : "+x"(part));  // Keeps this one insertion from memory.
#endif
    }
    return as<U32>(joined<lanes / 4>(parts));
  }

  template <Index Size>
  TILEFOLD_INLINE Entries look_up(const CodeBook<Size>& grid) const {
    return {look_up(grid, 0), look_up(grid, 1)};
  }

 private:
  Word names_[2][lanes];
};

}  // namespace tilefold::detail::TILEFOLD_ISA
