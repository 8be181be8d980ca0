// A product with float weights that stay where they are, for routers and output heads.
#pragma once

#include <cstddef>
#include <optional>

#include "tilefold/runtime.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

/// `out = x * weights^T + bias`, for floats of `[M, K]`, `[N, K]` and `[N]` in any format. A row of
/// `out` depends on that row of `x` and the weights alone, with the same bits on every instruction
/// set. Unlike `matmul` it needs no packed copy. It is fast if rows are contiguous and 16 divides
/// K.
void float_linear(const View& x, const View& weights, const std::optional<View>& bias,
                  const MutableView& out, const Context& context = {});

/// The bytes of `Context::workspace` that such a call needs. Only the shapes are read.
std::size_t float_linear_workspace_size(const View& x, const View& weights,
                                        const Context& context = {});

}  // namespace tilefold
