#pragma once

#include <variant>

#include "cuda/kernels/convert.hpp"
#include "cuda/kernels/direct_sums.hpp"
#include "cuda/kernels/expand.hpp"
#include "cuda/kernels/few_slots.hpp"
#include "cuda/kernels/narrow_product.hpp"
#include "cuda/kernels/routing.hpp"
#include "cuda/kernels/tiles.hpp"

namespace tilefold::detail::gpu {

/// Any kernel of the kind that instructions.hpp describes.
using Kernel =
    std::variant<ClearRows, CombineSlots, ConvertRows, CopyCodes, DecodeRows, DirectSums,
                 ExpandWeights, FoldRows, ListTiles, NarrowProduct<Format::int8>,
                 NarrowProduct<Format::mxfp4>, NarrowWithSequel<Format::int8, false>,
                 NarrowWithSequel<Format::int8, true>, NarrowWithSequel<Format::mxfp4, false>,
                 NarrowWithSequel<Format::mxfp4, true>, PrepareOperands, Route, SortAndConvert,
                 SortSlots>;

/// Like the functions of cuda/device.hpp, each `launch` is defined for CUDA and for the tests.
void launch(const Kernel& kernel, cuda::Stream stream);

}  // namespace tilefold::detail::gpu
