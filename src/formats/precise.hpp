// The scale of a row of `precise` activations, as docs/numerics.md defines it. Each back end takes
// the sums `noise` and `mass` in its own way, and shares the rest.
#pragma once

#include "formats/codec.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::detail {

/// The widest integer that two int8 digits hold, with room for rounding.
inline constexpr int max_wide_value = 127 * 256;
/// The magnitudes in a row of integer activations add up to less than this.
inline constexpr Index max_row_mass = 1 << 24;

/// Any other row is quantized as int8. `top` is the largest magnitude.
constexpr bool can_be_precise(float top) {
  return bits_of(top) < infinity_bits && top >= 0x1p-100F;
}

/// Of int8 with a scale for this block alone: (top / 127) / sqrt(12).
constexpr float typical_error(float block_top) { return block_top * (1.0F / 440); }

/// Steps are scales relative to the row's largest magnitude.
constexpr float squared_step(float noise, Index count) { return noise * 15 / float(count); }

/// The nearest step that is no coarser than int8's, and keeps to both limits above.
constexpr float bounded_step(float step, float mass) {
  constexpr Index max_block_mass = (max_row_mass - (1 << 17)) / mx_block;  // with room for rounding
  const float finest = std::max(mass / max_block_mass, 1.0F / max_wide_value);
  return std::min(std::max(step, finest), 1.0F / 127);
}

/// What the blocks of a row add up to, besides its `noise`.
struct BlockTotals {
  /// The sum of their largest magnitudes, relative to the row's.
  float mass;
  /// The part of the noise that those values themselves stand for. Blocks would not have it.
  float own_noise;
  /// For the geometric mean of those that are not zero.
  std::int64_t bits;
  std::int64_t count;

  constexpr void add(float top, float reciprocal) {
    const float error = typical_error(top) * reciprocal;
    mass += top * reciprocal;
    own_noise += error * error;
    bits += bits_of(top);
    count += top > 0 ? 1 : 0;
  }
};

/// The scale of a row, or 0 if a few massive values would make one scale lose what blocks keep.
/// `root` is the square root of the `squared_step` of the noise.
constexpr float precise_scale(float top, float noise, float root, const BlockTotals& blocks,
                              Index count) {
  const float step = bounded_step(root, blocks.mass);
  const bool is_coarser = step * step > squared_step(noise - blocks.own_noise, count) * 2.25F;
  const bool loses_blocks = std::int64_t{bits_of(top * step * 64)} * blocks.count > blocks.bits;
  return is_coarser && loses_blocks ? 0 : top * step;
}

}  // namespace tilefold::detail
