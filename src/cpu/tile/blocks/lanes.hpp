// What the readers of ggml's types are written in.
//
// A reader stands at one span of as many rows of weights as a vector has lanes. It loads the same
// bytes of each row and transposes them, so that each lane of a vector holds one word of one row:
//
//   row 0   a0 a1 a2 a3            words[0]   a0 b0 c0 ...
//   row 1   b0 b1 b2 b3     ->     words[1]   a1 b1 c1 ...
//   row 2   c0 c1 c2 c3            words[2]   a2 b2 c2 ...
//
// A format specializes `Blocks` with a Coding and `read(rows, take)`. That calls
// `take(step, codes, scale, second)` for each step of the span in turn, where `codes(i)` gives the
// step's word i, and is called for each i in order. Codes without an offset may stay higher up
// in their bytes, up to the value `Take::room`, under a lower scale. That saves a shift.
//
// A reader must not load beyond the span. If its codes are not in order,
// `position(block, word, byte)` says which value of the block each one is. One that uses
// look_ups.hpp declares `looks_up`, and is compiled once more for VBMI.
#pragma once

#include "cpu/tile/fallbacks.hpp"
#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

template <Format F>
struct Blocks;

/// A byte with the value 1 in every place of a word.
inline constexpr Word each_byte = 0x01010101U;

template <Index Count>
struct Words {
  U32 at[Count];

  TILEFOLD_INLINE U32 operator[](Index i) const { return at[i]; }
};

/// A position in as many rows as a vector has lanes.
class LaneRows {
 public:
  TILEFOLD_INLINE LaneRows(const std::byte* bytes, Index stride)
      : stride_(stride), three_strides_(opaque(3 * stride)) {
    TILEFOLD_UNROLL
    for (Index i = 0; i < lanes / 4; ++i) fours_[i] = bytes + 4 * i * stride;
  }

  /// Four or eight words, from byte `offset` on.
  template <Index Count>
  TILEFOLD_INLINE void load(Index offset, U32* out) {
    forget();
    load_transposed<Count>(
        [&](Index lane) TILEFOLD_LAMBDA { return fours_[lane / 4] + beyond(lane % 4) + offset; },
        out);
  }

  template <Index Count>
  TILEFOLD_INLINE Words<Count> words(Index offset) {
    Words<Count> result;
    load<Count>(offset, result.at);
    return result;
  }

  /// Fetches the line at `offset` for the lanes from `4 * four` to `4 * four + 3`.
  TILEFOLD_INLINE void fetch(Index four, Index offset) {
    forget();
    const auto first =
        opaque(reinterpret_cast<std::uintptr_t>(fours_[0]) + 4 * four * stride_ + offset);
    TILEFOLD_UNROLL
    for (Index i = 0; i < 4; ++i) prefetch(first + beyond(i));
  }

  TILEFOLD_INLINE void skip(Index bytes) {
    TILEFOLD_UNROLL
    for (const std::byte*& four : fours_) four += bytes;
  }

 private:
  TILEFOLD_INLINE void forget() {
    TILEFOLD_UNROLL
    for (const std::byte*& four : fours_) four = opaque(four);
    stride_ = opaque(stride_);
    three_strides_ = opaque(three_strides_);
  }

  TILEFOLD_INLINE Index beyond(Index rows) const {
    return rows == 3 ? three_strides_ : rows * stride_;
  }

  /// Every fourth row. On x86 the addressing modes reach the others, whereas a pointer for each row
  /// would not fit the registers. So the pointers are kept opaque.
  const std::byte* fours_[lanes / 4];
  Index stride_;
  Index three_strides_;
};

struct SpanOfRows : LaneRows {
  /// Fewer than `span_blocks` only at the end of a row, in formats with shorter blocks.
  Index blocks;
};

template <typename Body, Index... I>
TILEFOLD_INLINE void repeat(const Body& body, std::integer_sequence<Index, I...>) {
  (body(std::integral_constant<Index, I>{}), ...);
}

/// Calls `body` with 0 to `Count - 1` as compile-time constants.
template <Index Count, typename Body>
TILEFOLD_INLINE void repeat(const Body& body) {
  repeat(body, std::make_integer_sequence<Index, Count>{});
}

/// The bits of `a` where `mask` has ones, and elsewhere those of `b`.
TILEFOLD_INLINE U32 select(Word mask, U32 a, U32 b) { return ((a ^ b) & mask) ^ b; }

/// `width` bits of each byte from bit `from` on, moved to bit `to`.
TILEFOLD_INLINE U32 byte_fields(U32 x, Index from, Index width, Index to = 0) {
  const U32 moved = from >= to ? x >> Word(from - to) : x << Word(to - from);
  return moved & (((1U << width) - 1) << to) * each_byte;
}

/// `width` bits of each lane from bit `from` on.
TILEFOLD_INLINE U32 lane_field(U32 x, Index from, Index width) {
  return from + width == 32 ? x >> Word(from) : x >> Word(from) & ((1U << width) - 1);
}

/// The word that starts halfway through `low`.
TILEFOLD_INLINE U32 straddling(U32 low, U32 high) { return low >> 16 | high << 16; }

/// The float16 in the low or the high half of each lane.
TILEFOLD_INLINE F32 float16_in(U32 x, Index half) {
  HalfU16 codes;
  store_narrowed<std::uint16_t>(&codes, as<I32>(half == 0 ? x : x >> 16));
  return load_float16(&codes);
}

/// A span's factor times a step's small integer, which is exact.
TILEFOLD_INLINE F32 times(F32 factor, U32 integers) { return factor * to_float(as<I32>(integers)); }

/// The same for an integer that is byte `index` of each lane. A reader may hand this out as a scale
/// or a minimum, so that a sink can multiply by the integer where that is cheapest.
template <bool IsSigned = false>
struct Multiple {
  F32 factor;
  U32 bytes;
  Index index;
};

TILEFOLD_INLINE F32 value_of(F32 x) { return x; }
template <bool IsSigned>
TILEFOLD_INLINE F32 value_of(const Multiple<IsSigned>& x) {
  return times(x.factor, IsSigned ? as<U32>(signed_byte(x.bytes, x.index))
                                  : lane_field(x.bytes, 8 * x.index, 8));
}

/// The factor for codes that are left `raised` bits up in their bytes.
TILEFOLD_INLINE F32 lowered(F32 factor, Index raised) {
  return raised == 0 ? factor : factor * (1.0F / float(1 << raised));
}

template <std::size_t A, std::size_t B, std::size_t C, std::size_t D, std::size_t... I>
TILEFOLD_INLINE U32 shuffle_bytes(U8 x, std::index_sequence<I...>) {
  return as<U32>(__builtin_shufflevector(x, x,
                                         (I / 4 * 4 + (I % 4 == 0   ? A
                                                       : I % 4 == 1 ? B
                                                       : I % 4 == 2 ? C
                                                                    : D))...));
}

/// The bytes A, B, C and D of each lane.
template <std::size_t A, std::size_t B, std::size_t C, std::size_t D>
TILEFOLD_INLINE U32 shuffle_bytes(U32 x) {
  return shuffle_bytes<A, B, C, D>(as<U8>(x), std::make_index_sequence<vector_bytes>{});
}

/// Each byte of `x`, with `value` added where that byte of `bits` has the bit that `mask` has.
TILEFOLD_INLINE U32 add_where(U32 x, std::uint8_t value, U32 bits, Word mask) {
  const U8 masks = as<U8>(splat(mask));
  return as<U32>((as<U8>(bits) & masks) == masks ? as<U8>(x) + value : as<U8>(x));
}

/// Half of the positive E4M3 value in the low seven bits of each lane, with 480 for its NaN.
TILEFOLD_INLINE F32 half_of_e4m3(U32 x) { return float16_in((x & 0x7f) << 7, 0) * 128; }

}  // namespace tilefold::detail::TILEFOLD_ISA
