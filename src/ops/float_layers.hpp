// The float layers that stand between a model's matmuls and its attention, for the integrations. A
// row of each result depends on that row alone, with the same bits on every instruction set.
// All operands are floats of any format and strides, and `x` and `out` have two dimensions.
#pragma once

#include <optional>

#include "cpu/attention/kernels.hpp"

namespace tilefold::detail {

/// `out = x * weights^T + bias`, for `[N, K]` weights that are read where they lie. Each sum is
/// that of attention's scores.
void float_linear(const View& x, const View& weights, const std::optional<View>& bias,
                  const MutableView& out, const Context& context = {});

void pointwise(Pointwise function, const View& x, const MutableView& out,
               const Context& context = {});

/// `out = x / sqrt(mean(x * x) + epsilon) * (gains + shift)`, over each row.
void rms_norm(const View& x, const View& gains, float shift, float epsilon, const MutableView& out,
              const Context& context = {});

}  // namespace tilefold::detail
