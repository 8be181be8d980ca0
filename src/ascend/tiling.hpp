#pragma once

#include "ascend/recording.hpp"
#include "tilefold/ascend/tiling.hpp"

namespace tilefold::ascend::detail {

/// Columns are shared out in panels of this many.
inline constexpr Index panel_columns = 32;
/// MX scales come in pairs along K, so depths are multiples of two blocks.
inline constexpr Index depth_step = 2 * mx_block;
/// Scales are at most double buffered, however many stages the elements have.
constexpr int scale_stages(const Tiling& tiling) { return std::min(tiling.l1_stages, 2); }

/// Who adds the products of the slices of K.
enum class Adder : std::uint8_t { cube, vectors };

/// As the public `plan_tiling`. If the vector cores add, each slice also pays for a pass of
/// FIXPIPE, so slices are as deep as L1 allows.
Tiling plan_tiling(const Chip& chip, const MatmulShape& shape, const TilingOptions& options,
                   Adder adder);

/// Throws unless a kernel can be written with them. Whether its buffers fit is for `check` to say.
void validate(const Chip& chip, const MatmulShape& shape);
void validate(const Tiling& tiling);

}  // namespace tilefold::ascend::detail
