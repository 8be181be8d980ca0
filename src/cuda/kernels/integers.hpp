// Blocks of 32 int8 in registers, and how MXFP4 becomes one.
#pragma once

#include "cuda/kernels/instructions.hpp"
#include "formats/precise.hpp"

namespace tilefold::detail::gpu {

using Words = Pack<std::uint32_t, 4>;

struct Int8Block {
  Words halves[2];

  TILEFOLD_HD std::uint32_t& word(int i) { return halves[i / 4][i % 4]; }
  TILEFOLD_HD std::uint32_t word(int i) const { return halves[i / 4][i % 4]; }
};

/// Integers wider than int8 are held as two rows of int8, or planes: `low + 256 * high`.
inline constexpr int plane_weight = 256;
static_assert(max_wide_value <= 127 * plane_weight);

/// Twice an E2M1 value, shifted this far, still fits int8.
inline constexpr int max_window_shift = 3;

/// Twice the values of 32 E2M1 codes, times 2^shift. A shift outside the window gives zeros.
TILEFOLD_HD Int8Block expand(const Words& codes, int shift) {
  constexpr std::uint32_t top_bits = 0x80808080U;
  const bool inside = unsigned(shift) <= max_window_shift;
  const std::uint32_t low = inside ? 0x03020100U << shift : 0;
  const std::uint32_t high = inside ? 0x0c080604U << shift : 0;
  Int8Block block;
  TILEFOLD_UNROLLED
  for (int i = 0; i < 8; ++i) {
    // No magnitude has its top bit set, so a code's sign bit makes `permute` give zero.
    const std::uint32_t four = codes[i / 2] >> (16 * (i % 2));
    const std::uint32_t positive = permute(low, high, four);
    const std::uint32_t negative = permute(low, high, four ^ 0x8888);
    block.word(i) = positive | ((top_bits - negative) ^ top_bits);
  }
  return block;
}

TILEFOLD_HD std::int32_t dot(const Int8Block& a, const Int8Block& b) {
  std::int32_t sum = 0;
  TILEFOLD_UNROLLED
  for (int i = 0; i < 8; ++i) sum = dot4(a.word(i), b.word(i), sum);
  return sum;
}

/// Block number `index` with zeros in all but `columns`.
TILEFOLD_HD Int8Block keep_only(Int8Block block, Index index, Range columns) {
  const Index begin = columns.begin - index * mx_block;
  const Index end = columns.end - index * mx_block;
  if (begin <= 0 && end >= mx_block) return block;
  const auto first_bytes = [](Index count) {
    return count <= 0 ? 0 : count >= 4 ? ~0U : (1U << (8 * count)) - 1;
  };
  TILEFOLD_UNROLLED
  for (int i = 0; i < 8; ++i) {
    block.word(i) &= first_bytes(end - 4 * i) & ~first_bytes(begin - 4 * i);
  }
  return block;
}

/// Aligned rows, each with room for a whole number of blocks.
struct Rows {
  const void* data = nullptr;
  Index pitch = 0;  ///< In bytes.
  Index count = 0;

  template <typename T>
  TILEFOLD_HD T get(Index row, Index index) const {
    return load<T>(static_cast<const std::byte*>(data) + row * pitch + index * Index{sizeof(T)});
  }

  /// A block of int8 or, unshifted, of MXFP4.
  TILEFOLD_HD Int8Block block(Format format, Index row, Index index) const {
    if (format == Format::mxfp4) return expand(get<Words>(row, index), 0);
    return get<Int8Block>(row, index);
  }
};

}  // namespace tilefold::detail::gpu
