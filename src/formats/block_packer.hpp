// Packs and decodes the formats that formats/blocks describes.
#pragma once

#include "formats/weights.hpp"

namespace tilefold::detail {

/// Packs one panel of `source`, the `[N, K]` weights of `matrix`.
void pack_blocks(const View& source, Index matrix, Index panel, Weights& weights);

/// The float32 values of a row.
void decode_blocks(const View& view, Index row, float* values);

}  // namespace tilefold::detail
