// NVFP4, in its plain layout and in ggml's.
//
// An E4M3 scale is an integer of 4 bits times a power of two. So every scale of a row is a whole
// multiple of one unit, and twice an E2M1 value times that multiple is an integer. Packed, a scale
// is a byte with the integer in its low nibble, and in its high one how far to shift that.
#pragma once

#include <array>

#include "formats/codec.hpp"
#include "formats/weights.hpp"

namespace tilefold::detail {

inline constexpr auto e4m3_values = [] {
  std::array<float, 256> values{};
  for (unsigned code = 0; code < values.size(); ++code) {
    values[code] = element_type(Format::fp8_e4m3).decode(code);
  }
  return values;
}();

/// Writes a row's codes, in whole blocks of 32, and its column of a panel's side data. Returns what
/// the row asks of `PanelNotes::largest_norm`.
float pack_nvfp4(const View& view, Index row, Word* codes, std::byte* side, Index column);

/// The float32 values of a row.
void decode_nvfp4(const View& view, Index row, float* values);

}  // namespace tilefold::detail
