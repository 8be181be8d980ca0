// What the reference knows of each format. It takes none of this from the library's table, so that
// a wrong row there cannot agree with itself.
#pragma once

#include <cstdint>

#include "tilefold/tensor.hpp"

namespace tilefold::reference {

enum class Family : std::uint8_t { plain, int8, mx, ggml };

constexpr Family family_of(Format format) {
  using enum Format;
  switch (format) {
    case float32:
    case bfloat16:
    case float16:
    case int32:
      return Family::plain;
    case int8:
      return Family::int8;
    case mxfp4:
    case mxfp8_e4m3:
    case mxfp8_e5m2:
      return Family::mx;
    case q8_0:
    case q4_0:
    case q4_1:
    case q5_0:
    case q5_1:
    case q4_k:
    case q5_k:
    case q6_k:
    case iq4_nl:
    case iq4_xs:
    case ggml_mxfp4:
      return Family::ggml;
  }
  return Family::plain;
}

constexpr bool has_scales(Format format) { return family_of(format) != Family::plain; }
constexpr bool has_mx_scales(Format format) { return family_of(format) == Family::mx; }

constexpr std::int64_t element_bytes(Format format) {
  if (has_scales(format)) return 1;
  return format == Format::bfloat16 || format == Format::float16 ? 2 : 4;
}

constexpr std::int64_t scale_bytes(Format format) { return has_mx_scales(format) ? 1 : 4; }

/// The values that share one of a view's `scales`, or 0 if a row has one scale or none.
inline std::int64_t scale_span(const View& view) {
  if (has_mx_scales(view.format)) return 32;
  return view.format == Format::int8 ? view.group : 0;
}

/// How many `scales` a row has.
inline std::int64_t scale_count(const View& view) {
  if (view.format != Format::int8 && !has_mx_scales(view.format)) return 0;
  const std::int64_t span = scale_span(view);
  return span == 0 ? 1 : (view.shape.columns + span - 1) / span;
}

}  // namespace tilefold::reference
