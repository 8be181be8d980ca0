// The quantizers of docs/numerics.md. Call them as `reference::quantize`, since the library has
// functions of the same names.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tilefold/quantize.hpp"

namespace tilefold::reference {

/// Converts the floats `x` to the format and group size of `out`. A float format gives a cast.
void quantize(const View& x, const MutableView& out, const QuantizeOptions& options = {});
Tensor quantize(const View& x, Format format, std::int64_t group = 0,
                const QuantizeOptions& options = {});

/// `element * scale`, rounded to float32.
Tensor dequantize(const View& q);

/// NaN if any value is Inf or NaN.
float largest_magnitude(std::span<const float> x);

/// Integers on one scale.
struct IntegerRow {
  std::vector<std::int32_t> integers;
  float scale = 0;
};

/// One row or group as int8.
IntegerRow quantize_int8(std::span<const float> x);

/// One row of `precise` activations.
/// Nothing, if massive values make the row need a scale for each block.
std::optional<IntegerRow> quantize_precise(std::span<const float> x);

/// The E8M0 byte of a block whose largest magnitude is `amax`.
std::uint8_t scale_byte(Format format, ScaleRule rule, float amax);

}  // namespace tilefold::reference
