#include "reference/sums.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include "reference/elements.hpp"
#include "reference/quantize.hpp"

namespace tilefold::reference {
namespace {

bool is_ggml(Format format) { return family_of(format) == Family::ggml; }

bool is_integral(Format format) {
  return format == Format::int8 || has_nibbles(format) ||
         (is_ggml(format) && format != Format::f8_e4m3);
}

bool is_wide(Format format) {
  return format == Format::float16 || format == Format::float32 || format == Format::f8_e4m3;
}

// Whether weights have steps of their own, whatever the activations are.
bool is_block_format(Format format) {
  return is_integral(format) && format != Format::int8 && format != Format::mxfp4;
}

bool has_groups(const Row& row) {
  return family_of(row.format) == Family::grouped && row.span != 0;
}

Format converted_format(InputFormat input_format, Format weights) {
  switch (input_format) {
    case InputFormat::per_token:
      return Format::int8;
    case InputFormat::mxfp4:
      return Format::mxfp4;
    case InputFormat::mxfp8_e4m3:
      return Format::mxfp8_e4m3;
    case InputFormat::mxfp8_e5m2:
      return Format::mxfp8_e5m2;
    case InputFormat::precise:
      return is_wide(weights) ? Format::float32 : Format::bfloat16;
    default:
      return Format::bfloat16;
  }
}

// Calls `visit` on each piece of the slice that lies within one scale of both rows, in K order.
template <typename Visit>
void for_each_piece(const Row& a, const Row& w, const Slice& slice, const Visit& visit) {
  for (std::int64_t begin = slice.begin; begin < slice.end;) {
    std::int64_t end = slice.end;
    for (const std::int64_t span : {a.span, w.span}) {
      if (span != 0) end = std::min(end, begin - begin % span + span);
    }
    visit(Slice{begin, end});
    begin = end;
  }
}

double dot(const Row& a, const Row& w, const Slice& piece) {
  double sum = 0;
  for (std::int64_t k = piece.begin; k < piece.end; ++k) sum += a.elements[k] * w.elements[k];
  return sum;
}

Product with_row_scales(const Estimate& sum, const Row& a, const Row& w) {
  return {sum, sum * Estimate{w.row_scale} * Estimate{a.row_scale}};
}

// Each piece takes a scale from both operands, even from one that has a single scale per row.
Product int8_groups(const Row& a, const Row& w, const Slice& slice) {
  Estimate total;
  for_each_piece(a, w, slice, [&](const Slice& piece) {
    total = total + Estimate{dot(a, w, piece)} * Estimate{w.scale(piece.begin) * w.row_scale} *
                        Estimate{a.scale(piece.begin) * a.row_scale};
  });
  return {total, total};
}

// E2M1 values are doubled to make integers, and their scales are halved.
double integer_factor(Format format) {
  return format == Format::mxfp4 || format == Format::ggml_mxfp4 || is_nvfp4(format) ? 2 : 1;
}

Product float_steps(const Row& a, const Row& w, const Slice& slice) {
  const double a_factor = integer_factor(a.format);
  const double w_factor = integer_factor(w.format);
  float total = 0;
  for_each_piece(a, w, slice, [&](const Slice& piece) {
    const auto a_scale = float(a.scale(piece.begin) * a.row_scale / a_factor);
    const auto scale = float(w.scale(piece.begin) / w_factor);
    double sum = dot(a, w, piece) * a_factor * w_factor;
    const double a_sum =
        std::accumulate(a.elements.begin() + piece.begin, a.elements.begin() + piece.end, 0.0) *
        a_factor;
    const double zero_point = w.zero_points.empty() ? 0 : w.zero_points[piece.begin / w.span];
    sum += zero_point * a_sum;
    const bool spoils = std::isinf(scale) && !is_int4(w.format);
    total = std::fma(spoils ? NAN : float(sum) * scale, a_scale, total);
    if (!w.zero_points.empty()) {
      total = std::fma(float(-zero_point) * scale, float(a_sum) * a_scale, total);
    } else if (!w.minimums.empty()) {
      total = std::fma(float(w.minimums[piece.begin / w.span]), float(a_sum) * a_scale, total);
    }
  });
  const Estimate sum = {total + 0.0F};
  return {sum, sum * Estimate{w.row_scale}};
}

Row as_float32(const Row& row) {
  Row result;
  for (std::int64_t k = 0; k < std::ssize(row.elements); ++k)
    result.elements.push_back(static_cast<float>(row.value(k)));
  return result;
}

Row read_ggml_row(const View& view, std::int64_t row) {
  Row result{view.format, {}, ggml_type(view.format).step, {}};
  result.row_scale = global_scale(view, row);
  for (std::int64_t k = 0; k < view.shape.columns; ++k) {
    const GgmlWeight weight = ggml_weight_at(view, row, k);
    result.elements.push_back(weight.element);
    if (k % result.span != 0) continue;
    result.scales.push_back(weight.scale);
    if (weight.minimum) result.minimums.push_back(*weight.minimum);
  }
  return result;
}

double float64_sum(const Row& a, const Row& w, const Slice& slice) {
  double total = 0;
  for_each_piece(a, w, slice, [&](const Slice& piece) {
    total += dot(a, w, piece) * w.scale(piece.begin) * a.scale(piece.begin);
  });
  return total;
}

bool may_flush(const Row& row, std::int64_t column) {
  return row.format == Format::bfloat16 && std::abs(row.elements[column]) < FLT_MIN;
}

// How far a float32 sum may be from the exact one. An int8 scale on a piece rounds up to 3 times.
double float_tolerance(const Row& a, const Row& w, const Slice& slice) {
  const bool flushes = !is_wide(w.format);
  const bool grouped = has_groups(a) || has_groups(w);
  double magnitude = 0;
  double underflow = 0;
  double unscaled = 0;  // a piece is summed, and may overflow, before each of its groups' scales
  for_each_piece(a, w, slice, [&](const Slice& piece) {
    const double scale = std::abs(a.scale(piece.begin) * w.scale(piece.begin));
    const double a_group = has_groups(a) ? std::abs(a.scale(piece.begin)) : 1;
    const double group_scale = a_group * (has_groups(w) ? std::abs(w.scale(piece.begin)) : 1);
    const double still_to_apply = std::min(group_scale, a_group);
    for (std::int64_t k = piece.begin; k < piece.end; ++k) {
      const double product = std::abs(a.elements[k] * w.elements[k]) * scale;
      magnitude += product;
      if (still_to_apply < 1) unscaled += product / std::max(still_to_apply, DBL_MIN);
      if (flushes && (may_flush(a, k) || may_flush(w, k))) underflow += product;
    }
    underflow += static_cast<double>(piece.end - piece.begin) *
                 std::max({group_scale, a_group, 1.0}) * (flushes ? FLT_MIN : FLT_TRUE_MIN) *
                 (w.format == Format::fp8_e4m3 ? 256 : 1);
  });
  const auto roundings = static_cast<double>(slice.end - slice.begin + (grouped ? 3 : 0));
  const double tolerance = roundings * 0x1p-24 * magnitude + underflow;
  return std::max(magnitude + tolerance, unscaled) > FLT_MAX ? HUGE_VAL : tolerance;
}

Estimate float_sum(const Row& a, const Row& w, const Slice& slice) {
  const double sum = float64_sum(a, w, slice);
  return {sum, std::isnan(sum) ? 0 : float_tolerance(a, w, slice)};
}

}  // namespace

Row read_row(const View& view, std::int64_t row) {
  if (is_ggml(view.format)) return read_ggml_row(view, row);
  Row result{view.format, elements_of_row(view, row), scale_span(view), {}};
  if (is_int4(view.format)) {
    result.span = 32;
    for (std::int64_t k = 0; k < view.shape.columns; k += result.span) {
      result.scales.push_back(scale_of_column(view, row, k));
      if (view.format != Format::uint4) continue;
      result.zero_points.push_back(code_at(view, row, k) - result.elements[k]);
    }
    return result;
  }
  if (result.span == 0) {
    result.row_scale = scale_of_column(view, row, 0);
    return result;
  }
  for (std::int64_t i = 0; i < scale_count(view); ++i) {
    result.scales.push_back(scale_at(view, row, i));
  }
  if (view.format == Format::nvfp4) {
    const bool spoiled = std::ranges::any_of(result.scales, [](double x) { return std::isnan(x); });
    result.row_scale = spoiled ? NAN : global_scale(view, row);
  }
  return result;
}

Row read_activations(const View& a, std::int64_t row, const View& w, InputFormat input_format,
                     ScaleRule rule) {
  const Format weights = w.format;
  if (has_scales(a.format)) return read_row(a, row);
  const std::vector<double> elements = elements_of_row(a, row);
  const std::vector<float> x(elements.begin(), elements.end());
  if (input_format == InputFormat::precise && is_integral(weights)) {
    const auto in_groups = [&](std::int64_t group) {
      return read_row(
          reference::quantize(View(x.data(), {1, a.shape.columns}), Format::int8, group), 0);
    };
    if (is_block_format(weights)) return in_groups(32);
    if (weights == Format::int8 && w.group > 0) {
      std::int64_t group = 1;
      for (std::int64_t size = 1; size <= 64; ++size) group = w.group % size == 0 ? size : group;
      return in_groups(w.group % 32 == 0 ? 32 : group);
    }
    if (const std::optional<IntegerRow> q = quantize_precise(x)) {
      return {Format::int8, {q->integers.begin(), q->integers.end()}, 0, {}, q->scale};
    }
    Row blocks = in_groups(32);
    blocks.is_massive = true;
    return blocks;
  }
  const Tensor converted =
      reference::quantize(View(x.data(), {1, a.shape.columns}),
                          converted_format(input_format, weights), 0, {.scale_rule = rule});
  return read_row(converted, 0);
}

Product multiply(const Row& a, const Row& w, const Slice& slice, double integer_bias) {
  if (slice.begin == slice.end) return {{integer_bias}, {integer_bias}};
  if (is_ggml(w.format) || is_block_format(w.format)) {
    const bool fits = a.format == Format::mxfp4 || (a.format == Format::int8 && a.span % 32 == 0);
    if (fits && is_block_format(w.format)) return float_steps(a, w, slice);
    Row unscaled = w;
    unscaled.row_scale = 1;
    const Estimate sum = float_sum(as_float32(a), as_float32(unscaled), slice);
    return {sum, sum * Estimate{w.row_scale}};
  }
  if (!is_integral(a.format) || !is_integral(w.format)) {
    return with_row_scales(float_sum(a, w, slice), a, w);
  }
  if (has_mx_scales(a.format) || has_nibbles(w.format) || a.is_massive) {
    return with_row_scales({static_cast<float>(float64_sum(a, w, slice))}, a, w);
  }
  if (has_groups(a) || has_groups(w)) return int8_groups(a, w, slice);
  return with_row_scales({dot(a, w, slice) + integer_bias}, a, w);
}

}  // namespace tilefold::reference
