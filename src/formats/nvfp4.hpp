// NVFP4 in its plain layout.
//
// The side data of a packed panel has the 32 global scales, and then 32 scale bytes for each block
// of 16. Those have no sign: a negative scale has been moved into its block's codes.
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

/// Writes a row's codes, in whole blocks of 32, and its column of a panel's side data.
void pack_nvfp4(const View& view, Index row, Word* codes, std::byte* side, Index column);

/// The float32 values of a row.
void decode_nvfp4(const View& view, Index row, float* values);

}  // namespace tilefold::detail
