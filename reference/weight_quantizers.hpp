// The parts of `reference::quantize` that only weights use. Each takes the values of one scale.
#pragma once

#include <cstdint>
#include <span>

#include "tilefold/quantize.hpp"

namespace tilefold::reference {

/// Where a piece of a row goes.
struct Place {
  std::int64_t row;
  std::int64_t first_column;
  std::int64_t scale_index;
};

std::uint8_t searched_scale_byte(Format format, std::span<const float> x);

/// Takes a whole row. Returns the reciprocal of its global scale, or 1 if `out` has none.
float store_global_scale(std::span<const float> x, const MutableView& out, std::int64_t row,
                         ScaleRule rule);

void store_nvfp4(std::span<const float> x, const MutableView& out, const Place& place,
                 ScaleRule rule, float divisor);

/// Scales are rounded to the float type `source`.
void store_fp8(std::span<const float> x, const MutableView& out, const Place& place, Format source);
void store_int4(std::span<const float> x, const MutableView& out, const Place& place,
                ScaleRule rule, Format source);

}  // namespace tilefold::reference
