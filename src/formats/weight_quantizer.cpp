#include "formats/weight_quantizer.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/access.hpp"
#include "formats/nvfp4.hpp"
#include "formats/scale_search.hpp"

namespace tilefold::detail {
namespace {

using Values = std::span<const float>;

constexpr Minifloat e2m1 = element_type(Format::nvfp4);
constexpr Minifloat e4m3 = element_type(Format::fp8_e4m3);

/// How far some values reach below zero and above it.
struct Reach {
  explicit Reach(Values values) {
    // As integers, whose maximum vectorizes, and which rank NaN above Inf.
    std::int32_t low = 0;
    std::int32_t high = 0;
    for (const float value : values) {
      low = std::max(low, std::int32_t(bits_of(value) ^ sign_bit));
      high = std::max(high, std::int32_t(bits_of(value)));
    }
    below = float_of(low);
    above = float_of(high);
    amax = float_of(std::max(low, high));
  }

  float width() const { return std::min(below + above, std::numeric_limits<float>::max()); }

  float below;
  float above;
  float amax;
};

/// Calls `visit(values, first, index)` for each of the row's scales.
template <typename Visit>
void for_each_scale(Values x, Index span, const Visit& visit) {
  if (span == 0) return visit(x, 0, 0);
  for (Index first = 0, index = 0; first < std::ssize(x); first += span, ++index) {
    visit(x.subspan(first, std::min(span, std::ssize(x) - first)), first, index);
  }
}

/// The nearest finite value of a float type.
float stored_as(Format type, float scale) {
  if (type == Format::float16) return from_float16(element_type(type).encode(scale));
  return type == Format::bfloat16 ? from_bfloat16(to_bfloat16(scale)) : scale;
}

bool is_usable(float scale) { return scale != 0 && !std::isnan(scale); }

template <Format F>
void encode_minifloats(Values x, float scale, std::uint8_t* codes) {
  constexpr Minifloat type = element_type(F);
  if (!is_usable(scale)) return void(std::fill_n(codes, x.size(), 0));
  for (std::size_t k = 0; k < x.size(); ++k) codes[k] = type.encode(x[k] / scale);
}

void encode_nibbles(Values x, WeightGrid grid, std::uint8_t* codes) {
  if (!is_usable(grid.scale)) return void(std::fill_n(codes, x.size(), int4_offset));
  for (std::size_t k = 0; k < x.size(); ++k) {
    codes[k] = int(NearestNibble()(x[k] / grid.scale + grid.zero)) + int4_offset;
  }
}

/// No scale further from `floor`'s than one step can have less error.
template <Format F>
std::uint8_t search_mx(Values block, int byte) {
  const std::array bytes = {byte, byte + 1, std::max(byte - 1, 0)};
  std::array<WeightGrid, bytes.size()> grids;
  for (std::size_t i = 0; i < bytes.size(); ++i) grids[i].scale = decode_scale(bytes[i]);
  return bytes[least_error(block, grids, NearestMinifloat{element_type(F)})];
}

/// Eight codes up, the scale has doubled, and only leaves out some of the same weights.
std::uint8_t search_nvfp4(Values block, int plain, float global) {
  constexpr std::array offsets = {0, -4, -3, -2, -1, 1, 2, 3, 4, 5, 6, 7};
  const auto code = [&](std::size_t i) {
    return std::clamp<int>(plain + offsets[i], 0, e4m3.largest_code);
  };
  std::array<WeightGrid, offsets.size()> grids;
  for (std::size_t i = 0; i < grids.size(); ++i) grids[i].scale = e4m3_values[code(i)] / global;
  return code(least_error(block, grids, NearestMinifloat{e2m1}));
}

WeightGrid plain_integers(const Reach& reach, bool symmetric, Format type) {
  if (!std::isfinite(reach.amax)) return {float_of(nan_bits)};
  if (symmetric) return {stored_as(type, reach.amax / 7.5F)};
  const float scale = stored_as(type, reach.width() / 15);
  return {scale, scale == 0 ? 0 : NearestNibble()(reach.below / scale - 8)};
}

/// The scale takes the sign that sends the largest magnitude towards -8, the longer side.
WeightGrid coarse_symmetric(Values group, const Reach& reach, WeightGrid plain, Format type) {
  const float extreme = reach.above > reach.below ? -reach.above : reach.below;
  std::array<WeightGrid, 24> grids = {plain};
  for (std::size_t i = 1; i < grids.size(); ++i) {
    grids[i].scale = stored_as(type, extreme / (float(25 + i) / 4));
  }
  return grids[least_error(group, grids, NearestNibble())];
}

/// Each scale is tried with the two zero points that come nearest to centring the values.
WeightGrid coarse_asymmetric(Values group, const Reach& reach, WeightGrid plain, Format type) {
  std::array<WeightGrid, 23> grids = {plain};
  for (std::size_t i = 1; i < grids.size(); i += 2) {
    const float scale = stored_as(type, reach.width() / (float(55 + i) / 4));
    const float shift = (reach.below - reach.above) / scale / 2;
    grids[i] = {scale, NearestNibble()(shift - 1)};
    grids[i + 1] = {scale, NearestNibble()(shift)};
  }
  return grids[least_error(group, grids, NearestNibble())];
}

WeightGrid refine(Values group, WeightGrid coarse, Format type) {
  constexpr std::array steps = {0, -4, -3, -2, -1, 1, 2, 3};
  std::array<WeightGrid, steps.size()> grids;
  for (std::size_t i = 0; i < grids.size(); ++i) {
    grids[i] = {stored_as(type, coarse.scale * (float(160 + steps[i]) / 160)), coarse.zero};
  }
  return grids[least_error(group, grids, NearestNibble())];
}

}  // namespace

float largest_magnitude(std::span<const float> values) { return Reach(values).amax; }

float global_divisor(float amax, ScaleRule rule) {
  // The search wants scales of up to twice the plain ones.
  const float room = e4m3.largest * e2m1.largest / (rule == ScaleRule::search ? 2.0F : 1.0F);
  const float scale = 1 / amax * room;
  return std::isfinite(scale) && scale > 0 ? scale : 1;
}

WeightQuantizer::WeightQuantizer(Arena& arena, Index columns, Format source, ScaleRule rule,
                                 std::optional<float> shared_amax)
    : source_(source),
      rule_(rule),
      shared_amax_(shared_amax),
      codes_(arena.take<std::uint8_t>(round_up(columns, 2))),
      pairs_(arena.take<std::uint8_t>(divide_up(columns, 2))) {}

void WeightQuantizer::write(const float* values, const MutableView& out, Index row) {
  const Values x(values, out.shape.columns);
  switch (out.format) {
    case Format::mxfp4:
      write_mx<Format::mxfp4>(x, out, row);
      break;
    case Format::mxfp8_e4m3:
      write_mx<Format::mxfp8_e4m3>(x, out, row);
      break;
    case Format::mxfp8_e5m2:
      write_mx<Format::mxfp8_e5m2>(x, out, row);
      break;
    case Format::nvfp4:
      write_nvfp4(x, out, row);
      break;
    case Format::fp8_e4m3:
      write_fp8(x, out, row);
      break;
    default:
      write_integers(x, out, row);
  }
  store_codes(out, row);
}

template <Format F>
void WeightQuantizer::write_mx(Values x, const MutableView& out, Index row) {
  for_each_scale(x, mx_block, [&](Values block, Index first, Index index) {
    const std::uint32_t top = bits_of(largest_magnitude(block));
    std::uint8_t byte = choose_scale(top, element_type(F), ScaleRule::floor);
    if (byte != nan_scale) byte = search_mx<F>(block, byte);
    encode_minifloats<F>(block, decode_scale(byte), codes_ + first);
    detail::write(scale_address(out, row, index), byte);
  });
}

void WeightQuantizer::write_nvfp4(Values x, const MutableView& out, Index row) {
  float global = 1;
  if (out.extras != nullptr) {
    global = global_divisor(shared_amax_ ? *shared_amax_ : largest_magnitude(x), rule_);
    detail::write(extra_address(out, row), 1 / global);
  }
  for_each_scale(x, nv_block, [&](Values block, Index first, Index index) {
    const float amax = largest_magnitude(block);
    std::uint8_t code = e4m3.largest_code + 1;  // NaN
    float scale = 0;
    if (std::isfinite(amax)) {
      code = e4m3.encode(global * (amax / e2m1.largest));
      if (rule_ == ScaleRule::search) code = search_nvfp4(block, code, global);
      scale = e4m3_values[code] / global;
    }
    encode_minifloats<Format::nvfp4>(block, scale, codes_ + first);
    detail::write(scale_address(out, row, index), code);
  });
}

void WeightQuantizer::write_integers(Values x, const MutableView& out, Index row) {
  const bool symmetric = out.format == Format::int4;
  for_each_scale(x, out.group, [&](Values group, Index first, Index index) {
    const Reach reach(group);
    WeightGrid grid = plain_integers(reach, symmetric, source_);
    if (rule_ == ScaleRule::search && is_usable(grid.scale)) {
      const auto coarse = symmetric ? coarse_symmetric : coarse_asymmetric;
      grid = refine(group, coarse(group, reach, grid, source_), source_);
    }
    encode_nibbles(group, grid, codes_ + first);
    detail::write(scale_address(out, row, index), grid.scale);
    if (!symmetric)
      detail::write(extra_address(out, row, index), std::uint8_t(grid.zero + int4_offset));
  });
}

void WeightQuantizer::write_fp8(Values x, const MutableView& out, Index row) {
  for_each_scale(x, out.group, [&](Values group, Index first, Index index) {
    const float amax = largest_magnitude(group);
    const float scale =
        std::isfinite(amax) ? stored_as(source_, amax / e4m3.largest) : float_of(nan_bits);
    encode_minifloats<Format::fp8_e4m3>(group, scale, codes_ + first);
    detail::write(scale_address(out, row, index), scale);
  });
}

void WeightQuantizer::store_codes(const MutableView& out, Index row) {
  const Index columns = out.shape.columns;
  const Index count = elements_per_row(out.format, columns);
  if (count == 0) return;
  const std::uint8_t* codes = codes_;
  if (has_nibbles(out.format)) {
    if (columns % 2 != 0) codes_[columns] = 0;
    std::uint8_t* pairs = pairs_;
    for (Index i = 0; i < count; ++i) pairs[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    codes = pairs;
  }
  copy_items(element_address(out, row), out.strides.column, codes, 1, count, 1);
}

}  // namespace tilefold::detail
