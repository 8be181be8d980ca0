// The kernels of the instruction set whose primitives have been included.
#pragma once

#include "cpu/attention/pointwise.hpp"
#include "cpu/attention/scores.hpp"
#include "cpu/attention/softmax.hpp"
#include "cpu/attention/sums.hpp"
#include "cpu/recurrent/state.hpp"
#include "cpu/recurrent/taps.hpp"

namespace tilefold::detail::TILEFOLD_ISA {

inline constexpr AttentionKernels table = {
    decode,
    decode_columns,
    bound,
    score,
    adjust,
    top_score,
    weigh,
    units_of_exponent,
    find_weight,
    clear_sums,
    add_values,
    settle_sums,
    add_exactly,
    normalize,
    apply_pointwise,
    divide_by_rms,
    multiply_by_silu,
    {to_decays, prepare_keys, advance, convolve, split_columns, join_columns}};

}  // namespace tilefold::detail::TILEFOLD_ISA
