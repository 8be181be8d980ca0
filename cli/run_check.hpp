// Checks a layer's result on a few of its tokens, with none of the kernels that computed it.
#pragma once

#include "run_layer.hpp"

namespace tilefold::cli {

struct Check {
  std::int64_t tokens = 0;
  /// The norm of the difference from the layer in float64, over the norm of that layer's result.
  double error = 0;
  /// The same with the weights as they were quantized, which leaves what the activations cost.
  /// Absent if no weights were quantized on load, as it would equal `error`.
  std::optional<double> activation_error;
  /// Set if one expert differs from the scalar reference, or a token alone from it in the batch.
  std::optional<std::string> fault;
};

/// `x` and `y` are contiguous float32 `[T, H]`, and `y` is the result under `routing`.
Check check(const Subject& subject, Ranks& ranks, const View& x, const Routing& routing,
            const View& y);

}  // namespace tilefold::cli
