// Processors on paper, so that no test of the planner depends on the one that runs it.
#pragma once

#include "plan/hardware.hpp"

namespace tilefold::test {

inline constexpr detail::TileShape narrow_tile{6, 32, 8, 8, Format::mxfp4, 18};
inline constexpr detail::TileShape wide_tile{12, 128, 8, 8, Format::mxfp4, 36};
inline constexpr detail::TileShape float_tile{12, 32, 32, 32, Format::float32, detail::any_rows};

inline constexpr detail::Caches small_caches{32 << 10, 256 << 10, 2 << 20};
inline constexpr detail::Caches server_caches{48 << 10, 1 << 20, 32 << 20};

}  // namespace tilefold::test
