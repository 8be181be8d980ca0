// Conversions between floats and the quantized formats. docs/numerics.md defines the arithmetic.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "tilefold/runtime.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

/// How an MX block's scale follows from its largest magnitude.
enum class ScaleRule : std::uint8_t {
  floor,   ///< The OCP rule: the largest values may saturate.
  ceil,    ///< One step higher unless the maximum is a power of two.
  rceil,   ///< One step higher when the maximum would saturate.
  even,    ///< One step higher when the maximum rounds up to a power of two.
  search,  ///< Whichever scale gives the least squared error. For weights, also in 4-bit formats.
};

std::string_view to_string(ScaleRule rule);
ScaleRule parse_scale_rule(std::string_view name);

struct QuantizeOptions {
  ScaleRule scale_rule = ScaleRule::floor;
  /// `[K]` floats that multiply the columns of `x` first, as in SmoothQuant.
  std::optional<View> smooth_scales = {};
};

/// Converts the floats `x` to the format and group size of `out`, which has the same shape.
/// A float format is allowed too, and gives a cast that rounds to nearest even.
void quantize(const View& x, const MutableView& out, const QuantizeOptions& options = {},
              const Context& context = {});

/// The same into new storage. `group` applies to the grouped formats.
Tensor quantize(const View& x, Format format, std::int64_t group = 0,
                const QuantizeOptions& options = {}, const Context& context = {});

/// Writes the values that `q` stands for, `element * scale` in float32, to the floats `out`.
void dequantize(const View& q, const MutableView& out, const Context& context = {});

/// The same into new float32 storage.
Tensor dequantize(const View& q, const Context& context = {});

}  // namespace tilefold
