// Activations and norms by themselves, for the layers of a model that stay PyTorch's. A
// row of each result depends on that row alone, with the same bits on every instruction set.
// All operands are floats of any format and strides, and `x` and `out` have two dimensions.
#pragma once

#include "cpu/attention/kernels.hpp"
#include "cpu/team.hpp"

namespace tilefold::detail {

/// The workspace of these, and of `gated_rms_norm`.
float* take_row_memory(Arena& arena, const Team& team, Index columns);

void pointwise(Pointwise function, const View& x, const MutableView& out,
               const Context& context = {});

/// `out = x / sqrt(mean(x * x) + epsilon) * (gains + shift)`, over each row.
void rms_norm(const View& x, const View& gains, float shift, float epsilon, const MutableView& out,
              const Context& context = {});

}  // namespace tilefold::detail
