// What a query's weights come to, and the grid that follows from that. Nothing here depends on the
// order of the keys, or on how they were split among blocks.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/attention/kernels.hpp"

namespace tilefold::detail {

/// Of two magnitudes, with NaN above Inf.
inline float larger_magnitude(float a, float b) {
  return std::bit_cast<std::uint32_t>(a) > std::bit_cast<std::uint32_t>(b) ? a : b;
}

struct Tally {
  /// The rank of an ExtremeWeight, and the largest magnitude in the values of that weight.
  struct Sample {
    std::int32_t rank = 1;
    float magnitude = 0;

    void add(const Sample& other) {
      if (other.rank == rank) magnitude = larger_magnitude(magnitude, other.magnitude);
      if (other.rank > rank) *this = other;
    }
  };

  std::uint64_t units = 0;
  /// Of the nonzero weights.
  Index count = 0;
  /// Two samples stand for all the values, which can then be read once. The heaviest key alone is
  /// often a sink, whose value is much smaller than the others.
  Sample heaviest;
  Sample lightest;

  void add(const Tally& other) {
    units += other.units;
    count += other.count;
    heaviest.add(other.heaviest);
    lightest.add(other.lightest);
  }

  bool has_nan() const { return std::isnan(std::bit_cast<float>(heaviest.rank)); }

  /// The spacing at which a float32 holds the terms of 512 average keys, or four times all of them.
  double spacing() const {
    const float sample = larger_magnitude(heaviest.magnitude, lightest.magnitude);
    const double share = 512 / double(std::max<Index>(count, 128));
    const double range = std::isfinite(sample) ? sample * mass() * share : 0;
    return std::clamp(power_above(range) * 0x1p-22, 0x1p-149, 0x1p103);
  }

  /// The least spacing at which a float64 holds all the terms, if no value exceeds `largest`.
  double least_spacing(float largest) const { return power_above(largest * mass()) * 0x1p-50; }

 private:
  /// At least the total of the weights.
  double mass() const { return double(units + count) * weight_unit; }

  /// The least power of two that is at least `x`, or zero for zero.
  static double power_above(double x) {
    constexpr std::uint64_t fraction = (std::uint64_t{1} << 52) - 1;
    return std::bit_cast<double>((std::bit_cast<std::uint64_t>(x) + fraction) & ~fraction);
  }
};

}  // namespace tilefold::detail
