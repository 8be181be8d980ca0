// The quantizers that only weights use, on one row: those of the formats that no activation has,
// and every search for scales. They run once for a model, so all processors share this one version.
#pragma once

#include <optional>
#include <span>

#include "support/arena.hpp"
#include "tilefold/quantize.hpp"

namespace tilefold::detail {

/// Whether `WeightQuantizer` is what writes this format under this rule.
constexpr bool needs_weight_quantizer(Format format, ScaleRule rule) {
  return is_weights_only(format) || (is_mx(format) && rule == ScaleRule::search);
}

/// Not finite if any value is not.
float largest_magnitude(std::span<const float> values);

/// The reciprocal of nvfp4's global scale, which is what compressed-tensors stores.
float global_divisor(float amax, ScaleRule rule);

class WeightQuantizer {
 public:
  /// For rows of `columns` values that were stored as the float type `source`. nvfp4's global
  /// scale is made for `shared_amax`, or else for each row's own largest magnitude.
  WeightQuantizer(Arena& arena, Index columns, Format source, ScaleRule rule,
                  std::optional<float> shared_amax);

  void write(const float* values, const MutableView& out, Index row);

 private:
  template <Format F>
  void write_mx(std::span<const float> x, const MutableView& out, Index row);
  void write_nvfp4(std::span<const float> x, const MutableView& out, Index row);
  void write_integers(std::span<const float> x, const MutableView& out, Index row);
  void write_fp8(std::span<const float> x, const MutableView& out, Index row);
  void store_codes(const MutableView& out, Index row);

  Format source_;
  ScaleRule rule_;
  std::optional<float> shared_amax_;
  /// A byte for each value, and then room for their pairs.
  std::uint8_t* codes_;
  std::uint8_t* pairs_;
};

}  // namespace tilefold::detail
