// What the reference knows of each format. It takes none of this from the library's table, so that
// a wrong row there cannot agree with itself.
#pragma once

#include <cstdint>

#include "tilefold/tensor.hpp"

namespace tilefold::reference {

enum class Family : std::uint8_t { plain, grouped, mx, nv, ggml };

constexpr Family family_of(Format format) {
  using enum Format;
  switch (format) {
    case float32:
    case bfloat16:
    case float16:
    case int32:
      return Family::plain;
    case int8:
    case int4:
    case uint4:
    case fp8_e4m3:
      return Family::grouped;
    case nvfp4:
      return Family::nv;
    case mxfp4:
    case mxfp8_e4m3:
    case mxfp8_e5m2:
      return Family::mx;
    default:  // `ggml_type` throws for a format that is not in its list.
      return Family::ggml;
  }
}

constexpr bool has_scales(Format format) { return family_of(format) != Family::plain; }
constexpr bool has_mx_scales(Format format) { return family_of(format) == Family::mx; }
constexpr bool is_int4(Format format) { return format == Format::int4 || format == Format::uint4; }
constexpr bool is_nvfp4(Format format) {
  return format == Format::nvfp4 || format == Format::ggml_nvfp4;
}
constexpr bool has_nibbles(Format format) {
  return format == Format::mxfp4 || format == Format::nvfp4 || is_int4(format);
}

constexpr std::int64_t element_bytes(Format format) {
  if (has_scales(format)) return 1;
  return format == Format::bfloat16 || format == Format::float16 ? 2 : 4;
}

constexpr std::int64_t scale_bytes(Format format) {
  return family_of(format) == Family::grouped ? 4 : 1;
}

/// The values that share one of a view's `scales`, or 0 if a row has one scale or none.
inline std::int64_t scale_span(const View& view) {
  if (has_mx_scales(view.format)) return 32;
  if (view.format == Format::nvfp4) return 16;
  return family_of(view.format) == Family::grouped ? view.group : 0;
}

/// How many `scales` a row has.
inline std::int64_t scale_count(const View& view) {
  if (!has_scales(view.format) || family_of(view.format) == Family::ggml) return 0;
  const std::int64_t span = scale_span(view);
  return span == 0 ? 1 : (view.shape.columns + span - 1) / span;
}

/// How many `extras` a row has.
inline std::int64_t extra_count(const View& view) {
  if (view.format == Format::uint4) return scale_count(view);
  return is_nvfp4(view.format) && view.extras != nullptr ? 1 : 0;
}

}  // namespace tilefold::reference
