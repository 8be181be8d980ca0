#pragma once

#include "cpu/kernels.hpp"

namespace tilefold::detail {

/// The float32 values of a row of one of ggml's types, through the same reader as the kernels use.
void decode_blocks(const Kernels& kernels, const View& view, Index row, float* values);

}  // namespace tilefold::detail
