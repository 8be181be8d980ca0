#include "reference/quantize.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include "reference/codecs.hpp"
#include "reference/elements.hpp"
#include "reference/weight_quantizers.hpp"

namespace tilefold::reference {
namespace {

std::span<const float> piece(std::span<const float> x, std::size_t first, std::size_t size) {
  return x.subspan(first, std::min(size, x.size() - first));
}

IntegerRow divide(std::span<const float> x, float scale, float limit) {
  IntegerRow row{std::vector<std::int32_t>(x.size()), scale};
  if (scale == 0 || std::isnan(scale)) return row;
  for (std::size_t k = 0; k < x.size(); ++k) {
    row.integers[k] = static_cast<std::int32_t>(std::clamp(std::rint(x[k] / scale), -limit, limit));
  }
  return row;
}

// `m` is the significand of the block's largest magnitude.
bool steps_up(Format format, ScaleRule rule, double m) {
  switch (rule) {
    case ScaleRule::ceil:
      return m > 1;
    case ScaleRule::rceil:
      return std::ldexp(m, std::ilogb(largest(format))) > largest(format);
    case ScaleRule::even:
      return m >= 2 - std::ldexp(0.5, -fraction_bits(format));
    default:
      return false;
  }
}

void store_int8(std::span<const float> x, const MutableView& out, const Place& place) {
  const IntegerRow q = quantize_int8(x);
  set_scale_code(out, place.row, place.scale_index, encode(Format::float32, q.scale));
  for (std::int64_t k = 0; k < std::ssize(x); ++k) {
    set_element(out, place.row, place.first_column + k, q.integers[k]);
  }
}

void store_mx(std::span<const float> x, const MutableView& out, const Place& place,
              ScaleRule rule) {
  const std::uint8_t byte = rule == ScaleRule::search
                                ? searched_scale_byte(out.format, x)
                                : scale_byte(out.format, rule, largest_magnitude(x));
  set_scale_code(out, place.row, place.scale_index, byte);
  for (std::int64_t k = 0; k < std::ssize(x); ++k) {
    set_element(out, place.row, place.first_column + k,
                byte == 255 ? 0 : x[k] / decode_scale(byte));
  }
}

void store_row(std::span<const float> x, const MutableView& out, std::int64_t row, ScaleRule rule,
               Format source) {
  if (!has_scales(out.format)) {
    for (std::int64_t k = 0; k < std::ssize(x); ++k) set_element(out, row, k, x[k]);
    return;
  }
  const float divisor = store_global_scale(x, out, row, rule);
  const std::int64_t span = scale_span(out) == 0 ? std::ssize(x) : scale_span(out);
  for (std::int64_t i = 0; i < scale_count(out); ++i) {
    const Place place{row, i * span, i};
    const std::span<const float> values = piece(x, i * span, span);
    if (has_mx_scales(out.format)) {
      store_mx(values, out, place, rule);
    } else if (out.format == Format::int8) {
      store_int8(values, out, place);
    } else if (out.format == Format::nvfp4) {
      store_nvfp4(values, out, place, rule, divisor);
    } else if (out.format == Format::fp8_e4m3) {
      store_fp8(values, out, place, source);
    } else {
      store_int4(values, out, place, rule, source);
    }
  }
}

}  // namespace

float largest_magnitude(std::span<const float> x) {
  float amax = 0;
  for (const float value : x) {
    if (!std::isfinite(value)) return std::numeric_limits<float>::quiet_NaN();
    amax = std::max(amax, std::abs(value));
  }
  return amax;
}

IntegerRow quantize_int8(std::span<const float> x) {
  return divide(x, largest_magnitude(x) / 127.0F, 127.0F);
}

std::optional<IntegerRow> quantize_precise(std::span<const float> x) {
  const float amax = largest_magnitude(x);
  if (std::isnan(amax) || amax < 0x1p-100F) return quantize_int8(x);
  const float r = 1.0F / amax;

  std::array<float, mx_block> partial_noise{};
  float mass = 0;
  float own = 0;
  std::vector<double> top_bits;
  for (std::size_t first = 0; first < x.size(); first += mx_block) {
    const std::span<const float> block = piece(x, first, mx_block);
    const float top = largest_magnitude(block);
    for (std::size_t k = 0; k < block.size(); ++k) {
      const float u = std::min(std::abs(block[k]), top * (1.0F / 440.0F)) * r;
      partial_noise[k] += u * u;
    }
    mass += top * r;
    const float u = top * (1.0F / 440.0F) * r;
    own += u * u;
    if (top > 0) top_bits.push_back(encode(Format::float32, top));
  }
  const float noise = std::accumulate(partial_noise.begin(), partial_noise.end(), 0.0F);

  const float wanted = std::sqrt(noise * 15.0F / static_cast<float>(x.size()));
  const float step = std::min(std::max({wanted, mass / 520192.0F, 1.0F / 32512.0F}), 1.0F / 127.0F);
  const double total_bits = std::accumulate(top_bits.begin(), top_bits.end(), 0.0);
  if (step * step > (noise - own) * 15.0F / static_cast<float>(x.size()) * 2.25F &&
      encode(Format::float32, amax * step * 64) * double(top_bits.size()) > total_bits) {
    return {};
  }
  return divide(x, amax * step, HUGE_VALF);
}

std::uint8_t scale_byte(Format format, ScaleRule rule, float amax) {
  if (!std::isfinite(amax)) return 255;
  if (amax == 0) return 0;
  const int p = std::ilogb(amax);
  const double m = std::ldexp(double{amax}, -p);
  const int exponent = p - std::ilogb(largest(format)) + (steps_up(format, rule, m) ? 1 : 0);
  return std::clamp(exponent, -127, 127) + 127;
}

void quantize(const View& x, const MutableView& out, const QuantizeOptions& options) {
  std::vector<float> values(x.shape.columns);
  for (std::int64_t row = 0; row < row_count(x.shape); ++row) {
    for (std::int64_t k = 0; k < x.shape.columns; ++k) {
      const double factor = options.smooth_scales ? value_at(*options.smooth_scales, 0, k) : 1;
      values[k] = static_cast<float>(value_at(x, row, k) * factor);
    }
    store_row(values, out, row, options.scale_rule, x.format);
  }
}

Tensor quantize(const View& x, Format format, std::int64_t group, const QuantizeOptions& options) {
  Tensor out(format, x.shape, group);
  reference::quantize(x, out.view(), options);
  return out;
}

Tensor dequantize(const View& q) { return reference::quantize(q, Format::float32); }

}  // namespace tilefold::reference
