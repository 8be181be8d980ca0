// Tries several scales on one block of weights at once. Each candidate has a vector lane of its
// own, so its errors add up in the order of the values, whatever the processor.
#pragma once

#include <array>
#include <cstddef>
#include <span>

#include "formats/codec.hpp"

namespace tilefold::detail {

/// The weights that a block can hold: `(element - zero) * scale`.
struct WeightGrid {
  float scale = 0;
  float zero = 0;
};

using SearchLanes = float __attribute__((vector_size(16)));
inline constexpr std::size_t search_lanes = sizeof(SearchLanes) / sizeof(float);

/// The nearest integer from -8 to 7, ties to even, of a float or of each lane.
struct NearestNibble {
  template <typename T>
  T operator()(T value) const {
    constexpr float rounder = 0x1.8p23F;
    const T low = T{} - 8.0F;
    const T high = T{} + 7.0F;
    const T whole = value + rounder - rounder;
    const T raised = whole > low ? whole : low;
    return raised < high ? raised : high;
  }

  SearchLanes distance(float x, SearchLanes scale, SearchLanes zero) const {
    const SearchLanes value = x / scale + zero;
    return value - (*this)(value);
  }
};

/// Rounds as `Minifloat::encode` does.
struct NearestMinifloat {
  Minifloat type;

  SearchLanes distance(float x, SearchLanes scale, SearchLanes /*zero*/) const {
    using Bits = std::uint32_t __attribute__((vector_size(sizeof(SearchLanes))));
    const SearchLanes largest = SearchLanes{} + type.largest;
    const SearchLanes lowest = SearchLanes{} + power_of_two(type.min_exponent);
    const SearchLanes value = float_of(bits_of(x) & ~sign_bit) / scale;
    const SearchLanes clamped = value < largest ? value : largest;
    const Bits binade = std::bit_cast<Bits>(clamped > lowest ? clamped : lowest) & infinity_bits;
    const SearchLanes rounder =
        std::bit_cast<SearchLanes>(binade) * power_of_two(23 - type.mantissa_bits);
    return value - (clamped + rounder - rounder);
  }
};

/// The index of the first candidate with the least squared error. One whose scale is zero has the
/// error NaN: it neither wins nor, if it is the first, loses.
template <std::size_t N, typename Rounding>
std::size_t least_error(std::span<const float> block, const std::array<WeightGrid, N>& candidates,
                        Rounding rounding) {
  constexpr std::size_t vectors = (N + search_lanes - 1) / search_lanes;
  std::array<SearchLanes, vectors> scales{};
  std::array<SearchLanes, vectors> zeros{};
  std::array<SearchLanes, vectors> sums{};
  for (std::size_t i = 0; i < vectors * search_lanes; ++i) {
    const WeightGrid& grid = candidates[i < N ? i : 0];
    scales[i / search_lanes][i % search_lanes] = grid.scale;
    zeros[i / search_lanes][i % search_lanes] = grid.zero;
  }
  for (const float x : block) {
    for (std::size_t v = 0; v < vectors; ++v) {
      const SearchLanes distance = rounding.distance(x, scales[v], zeros[v]);
      sums[v] += distance * distance;
    }
  }
  std::size_t best = 0;
  double least = 0;
  for (std::size_t i = 0; i < N; ++i) {
    const double scale = candidates[i].scale;
    const double error = scale * scale * sums[i / search_lanes][i % search_lanes];
    const bool better = i == 0 || error < least;
    best = better ? i : best;
    least = better ? error : least;
  }
  return best;
}

}  // namespace tilefold::detail
