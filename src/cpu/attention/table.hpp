// The kernels of the instruction set whose primitives have been included.
#pragma once

#include "cpu/attention/pointwise.hpp"
#include "cpu/attention/scores.hpp"
#include "cpu/attention/softmax.hpp"
#include "cpu/attention/values.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

inline constexpr AttentionKernels table = {score_few,  score_many, adjust,          weigh,
                                           add_values, normalize,  apply_pointwise, divide_by_rms};

}  // namespace tilefold::detail::TILEFOLD_ISA
