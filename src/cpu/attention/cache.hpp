// Reads the rows of a cache, which hold floats or ggml's blocks of 32 values:
//
//   q8_0          [scale][32 signed bytes]
//   q4_0, iq4_nl  [scale]                            [16 bytes of nibbles]
//   q4_1          [scale][minimum]                   [16 bytes of nibbles]
//   q5_0          [scale]         [32 fifth bits]    [16 bytes of nibbles]
//   q5_1          [scale][minimum][32 fifth bits]    [16 bytes of nibbles]
//
// Scales and minimums are float16. The low nibbles are values 0 to 15, and the high ones the rest.
#pragma once

#include "cpu/attention/tiles.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// The columns of a chunk that stay in L1 together, for all the queries.
inline constexpr Index strip_columns = 64;

template <typename Body>
TILEFOLD_INLINE void with_cache_format(Format format, const Body& body) {
  using enum Format;
  with_format<float16, float32, bfloat16, q8_0, q4_0, q4_1, q5_0, q5_1, iq4_nl>(format, body);
}

constexpr bool has_minimum(Format format) {
  return format == Format::q4_1 || format == Format::q5_1;
}
constexpr bool has_fifth_bits(Format format) {
  return format == Format::q5_0 || format == Format::q5_1;
}

/// No code of a block stands for an integer of a larger magnitude.
constexpr float largest_integer(Format format) {
  if (format == Format::q8_0 || format == Format::iq4_nl) return 128;
  return (has_fifth_bits(format) ? 16.0F : 8.0F) * (has_minimum(format) ? 2.0F : 1.0F);
}

TILEFOLD_INLINE F32 splat_float16(const std::byte* from) {
  const HalfU16 copies = load<std::uint16_t>(from) + HalfU16{};
  return load_float16(&copies);
}

/// The integers of a block from value `first` on.
template <Format F>
TILEFOLD_INLINE F32 block_integers(const std::byte* block, Index first) {
  if constexpr (F == Format::q8_0) {
    return load_as<Format::int8>(block + 2 + first);
  } else {
    const std::byte* nibbles = block + row_bytes(F, cache_block) - 16;
    const I32 bytes = load_widened<std::uint8_t>(nibbles + first % 16);
    I32 codes = first < 16 ? bytes & 15 : bytes >> 4;
    if constexpr (has_fifth_bits(F)) {
      const U32 bits = splat(1U << first)
                       << as<U32>(lane_numbers(std::make_index_sequence<lanes>{}));
      codes = (bits & load<std::uint32_t>(nibbles - 4)) != 0 ? codes | 16 : codes;
    }
    if constexpr (F == Format::iq4_nl) {
      // The integers of the sixteen codes, plus 128.
      static constexpr std::uint8_t levels[] = {1,   24,  45,  63,  79,  93,  106, 118,
                                                129, 141, 153, 166, 181, 197, 217, 241};
      codes = as<I32>(look_up(levels, as<U32>(codes))) & 0xff;
    }
    return to_float(has_minimum(F) ? codes : codes - std::int32_t(largest_integer(F)));
  }
}

/// The formats that a tile converts in its registers.
template <typename Body>
TILEFOLD_INLINE void with_tile_format(Format format, const Body& body) {
  using enum Format;
  with_format<float16, float32, bfloat16, q8_0>(format, body);
}

/// The columns of a block, or a step of floats.
constexpr Index step_columns(Format format) { return is_float(format) ? width_step : cache_block; }

/// A vector of values from column `first` after `step`, where a block begins.
template <Format F>
TILEFOLD_INLINE F32 load_values(const std::byte* step, Index first) {
  if constexpr (is_float(F)) {
    return load_as<F>(step + first * element_size(F));
  } else {
    // The product is exact.
    const F32 integers = block_integers<F>(step, first);
    const F32 scale = splat_float16(step);
    return has_minimum(F) ? multiply_add(integers, scale, splat_float16(step + 2))
                          : integers * scale;
  }
}

/// Calls `take(column, vector)` for all of a row's values, and `fetch` for each step.
template <Format F, typename Take>
TILEFOLD_INLINE void for_each_vector(const std::byte* row, Index width,
                                     PacedFetch<cache_line>& fetch, const Take& take) {
  constexpr Index step = step_columns(F);
  constexpr Index step_bytes = row_bytes(F, step);
  for (Index column = 0; column < width; column += step, row += step_bytes) {
    fetch();
    F32 values[step / lanes];
    TILEFOLD_UNROLL
    for (Index v = 0; v < step / lanes; ++v) values[v] = load_values<F>(row, v * lanes);
    TILEFOLD_UNROLL
    for (Index v = 0; v < step / lanes; ++v) take(column + v * lanes, values[v]);
  }
}

template <Format F>
[[gnu::noinline]] void decode_rows(const ChunkRows rows, float* to, Upcoming& upcoming) {
  PacedFetch<cache_line> fetch(upcoming, step_columns(F) * copy_work);
  for (Index i = 0; i < rows.count; ++i, to += rows.width) {
    for_each_vector<F>(rows.data + rows.indices[i] * rows.stride, rows.width, fetch,
                       [to](Index column, F32 x) TILEFOLD_LAMBDA { store(to + column, x); });
  }
}

inline void decode(const ChunkRows& rows, float* to, Upcoming& upcoming) {
  with_cache_format(rows.format, [&](auto f) { decode_rows<f()>(rows, to, upcoming); });
}

inline void decode_columns(const std::byte* first, Index stride, Format format, Index width,
                           float* to) {
  with_float_format(format, [=](auto f) {
    for (Index column = 0; column < width; column += lanes) {
      for (Index row = 0; row < width_step; row += lanes) {
        U32 square[lanes];
        TILEFOLD_UNROLL
        for (Index i = 0; i < lanes; ++i) {
          const std::byte* from = first + (column + i) * stride + row * element_size(f());
          fetch_ahead(from, 2 * cache_line);
          square[i] = as<U32>(load_as<f()>(from));
        }
        transpose(square);
        TILEFOLD_UNROLL
        for (Index i = 0; i < lanes; ++i) store(to + (row + i) * width + column, square[i]);
      }
    }
  });
}

/// The largest magnitude among floats of 16 or 32 bits, as its bits. If it `Gathers`, it copies
/// them to `strips`.
template <typename Vector, typename Bits, bool Gathers>
[[gnu::noinline]] std::int32_t largest_bits(const ChunkRows rows, std::byte* strips,
                                            Upcoming& upcoming) {
  constexpr Index size = sizeof(Bits);
  constexpr Index strip_bytes = strip_columns * size;
  constexpr Bits magnitude_mask = std::numeric_limits<Bits>::max();
  const Index whole = round_down(rows.width, strip_columns) * size;
  Vector largest[2] = {};
  PacedFetch<strip_bytes / 2> fetch(upcoming, strip_columns * bound_work);
  for (Index row = 0; row < rows.count; ++row) {
    const std::byte* from = rows.data + rows.indices[row] * rows.stride;
    for (Index at = 0; at < whole; at += strip_bytes) {
      fetch();
      TILEFOLD_UNROLL
      for (Index v = 0; v < strip_bytes / vector_bytes; ++v) {
        const auto bits = load<Vector>(from + at + v * vector_bytes);
        if (Gathers) store(strips + at * chunk_keys + row * strip_bytes + v * vector_bytes, bits);
        largest[v % 2] = max(largest[v % 2], bits & magnitude_mask);
      }
    }
    for (Index at = whole; at < rows.width * size; at += lanes * size) {
      if (Gathers)
        std::memcpy(strips + whole * (chunk_keys - 1) + row * strip_bytes + at, from + at,
                    lanes * size);
      const I32 rest = size == 2 ? load_widened<std::uint16_t>(from + at) : load<I32>(from + at);
      largest[0] = max(largest[0], as<Vector>(rest) & magnitude_mask);
    }
  }
  const I32 words = as<I32>(max(largest[0], largest[1]));
  return largest_lane(size == 2 ? max(words & 0xffff, words >> 16) : words);
}

template <bool Gathers>
TILEFOLD_INLINE float largest_float(const ChunkRows& rows, std::byte* strips, Upcoming& upcoming) {
  if (rows.format == Format::float32)
    return as<float>(largest_bits<I32, std::int32_t, Gathers>(rows, strips, upcoming));
  const std::int32_t bits = largest_bits<I16, std::int16_t, Gathers>(rows, strips, upcoming);
  return rows.format == Format::float16 ? from_float16(std::uint16_t(bits)) : as<float>(bits << 16);
}

inline float bound(const ChunkRows& rows, Upcoming& upcoming) {
  if (is_float(rows.format)) return largest_float<false>(rows, nullptr, upcoming);
  // A block's first four bytes are its scale, and then its minimum if it has one.
  using Factors [[gnu::vector_size(16)]] = std::int16_t;
  const Index step = row_bytes(rows.format, cache_block);
  const Index bytes = row_bytes(rows.format, rows.width);
  Factors largest = {};
  for (Index i = 0; i < rows.count; ++i) {
    const std::byte* row = rows.data + rows.indices[i] * rows.stride;
    for (Index at = 0; at < bytes; at += step) {
      largest = max(largest, load<Factors>(row + at) & 0x7fff);
    }
  }
  return from_float16(largest[0]) * largest_integer(rows.format) +
         (has_minimum(rows.format) ? from_float16(largest[1]) : 0);
}

}  // namespace tilefold::detail::TILEFOLD_ISA
