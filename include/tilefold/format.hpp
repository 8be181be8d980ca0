// The ways to store values, in one table. Everything that depends on a format's sizes reads it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tilefold {

/// How values are stored.
///
/// | Format   | `data`                                        | `scales`                        |
/// |----------|-----------------------------------------------|---------------------------------|
/// | plain    | one element per value                         | none                            |
/// | int8     | one int8 per value                            | float32, per row or per `group` |
/// | mxfp4    | two values per byte, the even one in bits 0-3 | one E8M0 byte per 32 values     |
/// | mxfp8_*  | one byte per value                            | one E8M0 byte per 32 values     |
/// | ggml's   | the bytes of whole blocks, as in a GGUF file  | none: each block holds its own  |
/// | nvfp4    | as mxfp4                                      | one E4M3 byte per 16 values     |
/// | int4     | each value plus 8, in the order of mxfp4      | as int8                         |
/// | uint4    | each value plus its zero point, likewise      | as int8                         |
/// | fp8_e4m3 | one byte per value                            | as int8                         |
///
/// Three formats have `extras`. Those of uint4 are the zero points, a uint8 for each scale. Those
/// of nvfp4 and ggml_nvfp4 are the global scale, a float32 for each row that multiplies its values;
/// null means 1. The formats from `q8_0` on are for weights only.
enum class Format : std::uint8_t {
  float32,
  bfloat16,
  float16,
  int32,
  int8,
  mxfp4,
  mxfp8_e4m3,
  mxfp8_e5m2,
  q8_0,
  q4_0,
  q4_1,
  q5_0,
  q5_1,
  q4_k,
  q5_k,
  q6_k,
  iq4_nl,
  iq4_xs,
  ggml_mxfp4,
  ggml_nvfp4,
  nvfp4,
  int4,
  uint4,
  fp8_e4m3,
  q2_k,
  q3_k,
  iq1_s,
  iq1_m,
  iq2_xxs,
  iq2_xs,
  iq2_s,
  iq3_xxs,
  iq3_s,
  q1_0,
  q2_0,
  tq1_0,
  tq2_0,
  f8_e4m3,  ///< ggml's FP8, which has no scales.
};

/// The number of consecutive values that share a scale in the MX formats.
inline constexpr std::int64_t mx_block = 32;
/// The same in NVFP4.
inline constexpr std::int64_t nv_block = 16;

enum class FormatKind : std::uint8_t {
  floating,  ///< Plain floats.
  integer,   ///< Plain integers.
  grouped,   ///< Codes, and beside them a float32 scale for each row or group.
  mx,        ///< Codes, and beside them an E8M0 byte for each `mx_block` values.
  blocks,    ///< Blocks that hold their own scales.
  nv,        ///< Codes, and beside them an E4M3 byte for each `nv_block` values.
};

struct FormatTraits {
  /// The enumerator's spelling, or null if the value is no Format.
  const char* name;
  FormatKind kind;
  /// Bytes per element of `data`, in which strides count.
  int element_size;
  /// So many values take so many elements.
  int block_values;
  int block_elements;
  /// What packed weights report. A format that only lays out another's values in its own way
  /// reports that other one.
  Format packs_to;
};

namespace detail {

/// A switch, so that the compiler finds an enumerator that has no row.
constexpr FormatTraits format_row(Format format) {
  using Kind = FormatKind;
  // clang-format off
  switch (format) {
    case Format::float32:    return {"float32",    Kind::floating, 4,   1,   1, format};
    case Format::bfloat16:   return {"bfloat16",   Kind::floating, 2,   1,   1, format};
    case Format::float16:    return {"float16",    Kind::floating, 2,   1,   1, format};
    case Format::int32:      return {"int32",      Kind::integer,  4,   1,   1, format};
    case Format::int8:       return {"int8",       Kind::grouped,  1,   1,   1, format};
    case Format::mxfp4:      return {"mxfp4",      Kind::mx,       1,   2,   1, format};
    case Format::mxfp8_e4m3: return {"mxfp8_e4m3", Kind::mx,       1,   1,   1, format};
    case Format::mxfp8_e5m2: return {"mxfp8_e5m2", Kind::mx,       1,   1,   1, format};
    case Format::q8_0:       return {"q8_0",       Kind::blocks,   1,  32,  34, Format::int8};
    case Format::q4_0:       return {"q4_0",       Kind::blocks,   1,  32,  18, format};
    case Format::q4_1:       return {"q4_1",       Kind::blocks,   1,  32,  20, format};
    case Format::q5_0:       return {"q5_0",       Kind::blocks,   1,  32,  22, format};
    case Format::q5_1:       return {"q5_1",       Kind::blocks,   1,  32,  24, format};
    case Format::q4_k:       return {"q4_k",       Kind::blocks,   1, 256, 144, format};
    case Format::q5_k:       return {"q5_k",       Kind::blocks,   1, 256, 176, format};
    case Format::q6_k:       return {"q6_k",       Kind::blocks,   1, 256, 210, format};
    case Format::iq4_nl:     return {"iq4_nl",     Kind::blocks,   1,  32,  18, format};
    case Format::iq4_xs:     return {"iq4_xs",     Kind::blocks,   1, 256, 136, format};
    case Format::ggml_mxfp4: return {"ggml_mxfp4", Kind::blocks,   1,  32,  17, Format::mxfp4};
    case Format::ggml_nvfp4: return {"ggml_nvfp4", Kind::blocks,   1,  64,  36, Format::nvfp4};
    case Format::nvfp4:      return {"nvfp4",      Kind::nv,       1,   2,   1, format};
    case Format::int4:       return {"int4",       Kind::grouped,  1,   2,   1, format};
    case Format::uint4:      return {"uint4",      Kind::grouped,  1,   2,   1, format};
    case Format::fp8_e4m3:   return {"fp8_e4m3",   Kind::grouped,  1,   1,   1, format};
    case Format::q2_k:       return {"q2_k",       Kind::blocks,   1, 256,  84, format};
    case Format::q3_k:       return {"q3_k",       Kind::blocks,   1, 256, 110, format};
    case Format::iq1_s:      return {"iq1_s",      Kind::blocks,   1, 256,  50, format};
    case Format::iq1_m:      return {"iq1_m",      Kind::blocks,   1, 256,  56, format};
    case Format::iq2_xxs:    return {"iq2_xxs",    Kind::blocks,   1, 256,  66, format};
    case Format::iq2_xs:     return {"iq2_xs",     Kind::blocks,   1, 256,  74, format};
    case Format::iq2_s:      return {"iq2_s",      Kind::blocks,   1, 256,  82, format};
    case Format::iq3_xxs:    return {"iq3_xxs",    Kind::blocks,   1, 256,  98, format};
    case Format::iq3_s:      return {"iq3_s",      Kind::blocks,   1, 256, 110, format};
    case Format::q1_0:       return {"q1_0",       Kind::blocks,   1, 128,  18, format};
    case Format::q2_0:       return {"q2_0",       Kind::blocks,   1,  64,  18, format};
    case Format::tq1_0:      return {"tq1_0",      Kind::blocks,   1, 256,  54, format};
    case Format::tq2_0:      return {"tq2_0",      Kind::blocks,   1, 256,  66, format};
    case Format::f8_e4m3:    return {"f8_e4m3",    Kind::blocks,   1,   1,   1, format};
  }
  // clang-format on
  return {nullptr, Kind::integer, 1, 1, 1, format};
}

/// The same for every value of the underlying type, which is quicker to look up.
inline constexpr auto format_rows = [] {
  std::array<FormatTraits, 256> rows{};
  for (std::size_t i = 0; i < rows.size(); ++i) rows[i] = format_row(static_cast<Format>(i));
  return rows;
}();

}  // namespace detail

constexpr FormatTraits traits(Format format) {
#ifdef __CUDA_ARCH__
  return detail::format_row(format);  // device code cannot read the host's array
#else
  return detail::format_rows[static_cast<std::size_t>(format)];
#endif
}

/// Every format, in the order of the enumerators.
constexpr auto formats() {
  constexpr std::size_t count = [] {
    std::size_t known = 0;
    while (traits(static_cast<Format>(known)).name != nullptr) ++known;
    return known;
  }();
  std::array<Format, count> all{};
  for (std::size_t i = 0; i < count; ++i) all[i] = static_cast<Format>(i);
  return all;
}

constexpr bool is_float(Format format) { return traits(format).kind == FormatKind::floating; }
constexpr bool is_mx(Format format) { return traits(format).kind == FormatKind::mx; }
constexpr bool is_blocks(Format format) { return traits(format).kind == FormatKind::blocks; }
constexpr bool is_quantized(Format format) {
  return !is_float(format) && traits(format).kind != FormatKind::integer;
}
/// Whether a view's `group` says how many values share a scale.
constexpr bool is_grouped(Format format) { return traits(format).kind == FormatKind::grouped; }
constexpr bool is_weights_only(Format format) { return format >= Format::q8_0; }

/// Bytes per element of `data`. An element of 4-bit codes is the byte that holds two.
constexpr std::int64_t element_size(Format format) { return traits(format).element_size; }

/// Bytes per element of `scales`, or 0 if the format has none beside its data.
constexpr std::int64_t scale_size(Format format) {
  if (is_mx(format) || traits(format).kind == FormatKind::nv) return 1;
  return is_grouped(format) ? 4 : 0;
}

/// Bytes per element of `extras`, or 0 if the format has none.
constexpr std::int64_t extra_size(Format format) {
  if (format == Format::uint4) return 1;
  return traits(format).packs_to == Format::nvfp4 ? 4 : 0;
}

/// The values that share an element of `scales`, or 0 for a whole row.
constexpr std::int64_t scale_span(Format format, std::int64_t group = 0) {
  if (is_mx(format)) return mx_block;
  return traits(format).kind == FormatKind::nv ? nv_block : group;
}

/// Elements of `data` in a row of `columns` values.
constexpr std::int64_t elements_per_row(Format format, std::int64_t columns) {
  const FormatTraits its = traits(format);
  if (its.block_values == 1) return columns;
  const std::int64_t blocks = columns / its.block_values + (columns % its.block_values > 0 ? 1 : 0);
  // Unsigned, so that a row too long to exist reaches the operator that refuses it.
  return static_cast<std::int64_t>(static_cast<std::uint64_t>(blocks) *
                                   static_cast<std::uint64_t>(its.block_elements));
}

/// Elements of `scales` in a row of `columns` values.
constexpr std::int64_t scales_per_row(Format format, std::int64_t columns, std::int64_t group = 0) {
  if (scale_size(format) == 0) return 0;
  const std::int64_t span = scale_span(format, group);
  return span <= 0 ? 1 : columns / span + (columns % span != 0 ? 1 : 0);
}

/// Elements of `extras` in a row of `columns` values.
constexpr std::int64_t extras_per_row(Format format, std::int64_t columns, std::int64_t group = 0) {
  if (format == Format::uint4) return scales_per_row(format, columns, group);
  return extra_size(format) > 0 ? 1 : 0;
}

std::string_view to_string(Format format);
/// The format spelled as its enumerator. Throws Error, listing the names, for any other text.
Format parse_format(std::string_view name);

}  // namespace tilefold
