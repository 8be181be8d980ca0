// The tiles for float weights that lie in rows. Their vectors run along K, so nothing is transposed
// until the sums are complete.
#pragma once

#include "cpu/tile/dot.hpp"
#include "cpu/vector/codec.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

/// For weights of the format `From`, and a Dot that works on words of `To`.
template <Dot D, Format From, Format To, Index Rows>
void multiply_lengthwise(const LengthwiseJob& job) {
  constexpr Index columns = Rows <= 2 || lanes == 16 ? 4 : 2;
  // The columns of a tile lie apart, so that each walks through a long run of memory.
  constexpr Index run = panel_width / columns;
  constexpr Index step_bytes = vector_bytes * element_size(From) / element_size(To);
  const Index bytes = job.blocks * mx_block * element_size(From);
  const Index share = round_up(divide_up(bytes, run), cache_line);
  TILEFOLD_NO_UNROLL
  for (Index first = 0; first < run; ++first) {
    for (const std::byte* const row : job.ahead) {
      const std::uintptr_t own = reinterpret_cast<std::uintptr_t>(row) + first * share;
      for (Index i = 0; i < share; i += cache_line) prefetch_to_l2(own + i);
    }
    const auto place = [&](Index i) TILEFOLD_LAMBDA {
      return job.sums + (i / columns * panel_width + i % columns * run + first) * lanes;
    };
    F32 sums[Rows * columns];
    TILEFOLD_UNROLL
    for (Index i = 0; i < Rows * columns; ++i)
      sums[i] = job.continues ? load<F32>(place(i)) : F32{};
    const std::byte* w[columns];
    TILEFOLD_UNROLL
    for (Index i = 0; i < columns; ++i) w[i] = job.w[i * run + first];
    const Word* a = job.a;
    TILEFOLD_NO_UNROLL
    for (Index offset = 0; offset < bytes; offset += step_bytes, a += Rows * lanes) {
      U32 weights[columns];
      TILEFOLD_UNROLL
      for (Index i = 0; i < columns; ++i) {
        weights[i] = From == To ? load<U32>(w[i] + offset) : as<U32>(load_as<From>(w[i] + offset));
      }
      TILEFOLD_UNROLL
      for (Index row = 0; row < Rows; ++row) {
        const U32 activations = in_its_turn(load<U32>(a + row * lanes));
        TILEFOLD_UNROLL
        for (Index i = 0; i < columns; ++i) {
          sums[row * columns + i] = D::add(sums[row * columns + i], weights[i], activations);
        }
      }
    }
    TILEFOLD_UNROLL
    for (Index i = 0; i < Rows * columns; ++i) store(place(i), sums[i]);
  }
}

inline void add_lanes(const float* sums, Index count, float* totals) {
  for (Index first = 0; first < count; first += lanes) {
    U32 square[lanes];
    TILEFOLD_UNROLL
    for (Index i = 0; i < lanes; ++i) square[i] = load<U32>(sums + (first + i) * lanes);
    transpose(square);
    F32 total{};
    TILEFOLD_UNROLL
    for (const U32 lane : square) total += as<F32>(lane);
    store(totals + first, total);
  }
}

template <Dot D, Format From, Format To, std::size_t... Less>
constexpr LengthwiseTiles::ByHeight lengthwise_by_height(std::index_sequence<Less...>) {
  if constexpr (From == To || To == Format::float32) {
    return {multiply_lengthwise<D, From, To, Less + 1>...};
  }
  return {};
}

template <Dot D, Format To>
constexpr LengthwiseTiles make_lengthwise() {
  constexpr std::make_index_sequence<lengthwise_rows> heights;
  return {lanes, lengthwise_by_height<D, Format::bfloat16, To>(heights),
          lengthwise_by_height<D, Format::float16, To>(heights),
          lengthwise_by_height<D, Format::float32, To>(heights), add_lanes};
}

}  // namespace tilefold::detail::TILEFOLD_ISA
