// Checks a layer's result on a few of its tokens, with none of the matmuls that computed it.
#pragma once

#include "bench/checks.hpp"
#include "bench/workloads.hpp"
#include "cli/run/layer.hpp"

namespace tilefold::cli {

/// One part of the layer on the whole batch.
struct Pass {
  const Part& part;
  Ranks& ranks;
  bench::Routes routes;
  /// Contiguous float32 `[T, H]`.
  Tensor y;
};

struct Check {
  std::int64_t tokens = 0;
  /// The norm of the difference from the layer in float64, over the norm of that layer's result.
  double error = 0;
  /// The same with the weights as they were quantized, which leaves what the activations cost.
  /// Absent if no weights were quantized on load, as it would equal `error`.
  std::optional<double> activation_error;
  /// Set if one expert differs from the scalar reference, or a token alone from it in the batch, or
  /// if a finite token's result is not finite, or there is no such token.
  bench::Fault fault;
  /// The tokens that hold Inf or NaN themselves, which are not checked.
  std::int64_t spoilt_tokens = 0;
};

/// `x` and `y` are contiguous float32 `[T, H]`, and `y` is the sum of the passes' results.
Check check(std::span<const Pass> passes, const View& x, const View& y);

}  // namespace tilefold::cli
