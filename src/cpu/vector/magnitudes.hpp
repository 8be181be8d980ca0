// Reads the rows that the quantizers take, and finds the largest magnitudes that set their scales.
#pragma once

#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// A FloatRow whose format is known at compile time.
template <Format F>
struct Floats {
  /// The bits of the magnitudes, which order as integers.
  using Magnitudes = std::conditional_t<F == Format::bfloat16, I16, I32>;
  static constexpr Index per_vector = vector_bytes / element_size(F);

  const std::byte* data;

  TILEFOLD_INLINE Floats from(Index i) const { return {data + i * element_size(F)}; }
  TILEFOLD_INLINE F32 values(Index i) const { return load_as<F>(from(i).data); }

  TILEFOLD_INLINE Magnitudes block_magnitudes(Index block) const {
    constexpr Word mask = F == Format::bfloat16 ? 0x7fff7fff : 0x7fffffff;
    Magnitudes largest = as<Magnitudes>(load<U32>(from(block * mx_block).data) & mask);
    TILEFOLD_UNROLL
    for (Index i = per_vector; i < mx_block; i += per_vector) {
      largest = max(largest, as<Magnitudes>(load<U32>(from(block * mx_block + i).data) & mask));
    }
    return largest;
  }

  /// The largest in each lane of 32 bits, as the bits of a float32.
  TILEFOLD_INLINE static I32 widen(Magnitudes x) {
    if constexpr (F != Format::bfloat16) return as<I32>(x);
    return max(as<I32>(x) << 16, as<I32>(x) & 0x7fff0000);
  }
};

template <typename Body>
TILEFOLD_INLINE void with_floats(FloatRow row, const Body& body) {
  with_format<Format::bfloat16, Format::float32>(
      row.format, [&](auto f) { body(Floats<f()>{static_cast<const std::byte*>(row.data)}); });
}

/// Walks a Fetch in step with a loop over the blocks of a row.
template <typename Row>
class RowFetcher {
 public:
  TILEFOLD_INLINE explicit RowFetcher(Fetch fetch) : at_(fetch.from), stride_(fetch.rate / lines) {}

  TILEFOLD_INLINE void advance() {
    TILEFOLD_UNROLL
    for (Index i = 0; i < lines; ++i, at_ += stride_) prefetch(at_);
  }

 private:
  static constexpr Index lines = mx_block / Row::per_vector * vector_bytes / cache_line;
  std::uintptr_t at_;
  std::uintptr_t stride_;
};

/// The even or odd lanes within each four, which is a cheap shuffle, and the even or odd fours.
template <Word Odd>
constexpr Word alternate_lanes(std::size_t i) {
  return i / 4 * 4 + i % 2 * 2 + Odd + i % 4 / 2 * lanes;
}
template <Word Odd>
constexpr Word alternate_fours(std::size_t i) {
  return (i / 4 * 2 + Odd) * 4 + i % 4;
}

/// The bits of the largest magnitude in each of the first `lanes` blocks, or 0 past `blocks`.
template <typename Row>
TILEFOLD_INLINE I32 block_tops(Row x, Index blocks) {
  using Magnitudes = typename Row::Magnitudes;
  Magnitudes tops[lanes];
  TILEFOLD_UNROLL
  for (Index block = 0; block < lanes; ++block) {
    tops[block] = block < blocks ? x.block_magnitudes(block) : Magnitudes{};
  }
  TILEFOLD_UNROLL
  for (Index i = 0; i < lanes - 1; ++i) {  // a tournament, whose winners reuse the slots in a ring
    const Magnitudes a = tops[2 * i % lanes];
    const Magnitudes b = tops[(2 * i + 1) % lanes];
    tops[i] = i < lanes * 3 / 4
                  ? max(shuffle<alternate_lanes<0>>(a, b), shuffle<alternate_lanes<1>>(a, b))
                  : max(shuffle<alternate_fours<0>>(a, b), shuffle<alternate_fours<1>>(a, b));
  }
  return Row::widen(tops[lanes - 2]);
}

/// The bits of the largest magnitude. What follows a group within a row need not be zero.
template <typename Row>
TILEFOLD_INLINE std::int32_t row_top(Row x, Index count) {
  typename Row::Magnitudes whole{};
  for (Index block = 0; block < count / mx_block; ++block) {
    whole = max(whole, x.block_magnitudes(block));
  }
  I32 tops = Row::widen(whole);
  for (Index i = round_down(count, mx_block); i < count; i += lanes) {
    tops = max(tops, magnitude_bits(first_lanes(x.values(i), count - i)));
  }
  return largest_lane(tops);
}

}  // namespace tilefold::detail::TILEFOLD_ISA
