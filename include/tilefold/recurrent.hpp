// The layers that carry a state from token to token: the gated delta rule, the Mamba-2 scan, and
// the short convolution and gated norm around them. A sequence has the same bits token by token as
// in one call, alone or in a batch, on any instruction set. docs/recurrent.md defines them.
//
// Each sequence has T tokens. Every view has a float format of its own and any strides, except that
// the states of the delta rule and the scan are float32. Contiguous rows are fastest.
#pragma once

#include <cstddef>
#include <limits>
#include <optional>
#include <span>

#include "tilefold/runtime.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

/// The state of one sequence. `before` may be the same view as one of the others.
struct RecurrentState {
  /// Zeros if it is absent.
  std::optional<View> before = {};
  std::optional<MutableView> after = {};
  /// Entry i receives the state without the last i + 1 tokens, so that speculation can take them
  /// back. There are fewer than T.
  std::span<const MutableView> snapshots = {};
};

/// There are H heads of values and G heads of keys, and G divides H.
struct DeltaSequence {
  View query;  ///< `[T, G, D]`
  View key;    ///< `[T, G, D]`
  View value;  ///< `[T, H, Dv]`
  /// The logarithm of the decay: `[T, H]`, or `[T, H, D]` for one in each column of the state.
  View gate;
  View beta;                  ///< `[T, H]`
  MutableView out;            ///< `[T, H, Dv]`
  RecurrentState state = {};  ///< `[H, Dv, D]`
};

struct DeltaOptions {
  /// Multiplies the results. The default is `1 / sqrt(D)`.
  std::optional<float> scale = {};
  /// If present, each query and key x becomes `x / sqrt(sum(x * x) + norm_epsilon)`.
  std::optional<float> norm_epsilon = {};
  /// Floats of `[H]`. If present, a gate g of `[T, H]` becomes `rate * softplus(g + gate_bias)`.
  std::optional<View> rates = {};
  /// Floats of `[H]`. It needs `rates`.
  std::optional<View> gate_bias = {};
  /// Whether `beta` passes through a sigmoid first.
  bool sigmoid_beta = false;
  /// Whether head h has the keys of head `h % G`, as in GGUF files, instead of `h / (H / G)`.
  bool cyclic_heads = false;
};

/// For each token and head: `S *= exp(gate)`, `S += beta * (value - S key) key^T`, and
/// `out = scale * S query`. The sequences have the same heads and widths, and any lengths.
void gated_delta_rule(std::span<const DeltaSequence> batch, const DeltaOptions& options = {},
                      const Context& context = {});

/// There are H heads and G groups, and each run of H / G heads shares a group.
struct ScanSequence {
  View x;                     ///< `[T, H, P]`
  View step;                  ///< `[T, H]`
  View b;                     ///< `[T, G, N]`
  View c;                     ///< `[T, G, N]`
  MutableView out;            ///< `[T, H, P]`
  RecurrentState state = {};  ///< `[H, P, N]`
};

struct ScanOptions {
  View rates;                          ///< `[H]`, which is Mamba's A.
  std::optional<View> step_bias = {};  ///< `[H]`
  std::optional<View> skip = {};       ///< `[H]`, which is Mamba's D.
  /// A step becomes `clamp(softplus(step + step_bias), least_step, most_step)`.
  bool softplus = true;
  float least_step = -std::numeric_limits<float>::infinity();
  float most_step = std::numeric_limits<float>::infinity();
};

/// For each token and head: `S = exp(rate * step) * S + step * x b^T`, and `out = S c + skip * x`.
void mamba2_scan(std::span<const ScanSequence> batch, const ScanOptions& options,
                 const Context& context = {});

/// There are C channels, and each has W taps.
struct ConvolutionSequence {
  View x;           ///< `[T, C]`
  MutableView out;  ///< `[T, C]`
  /// `[C, W - 1]`: the latest rows of `x`, oldest first. Its format should hold them exactly.
  RecurrentState state = {};
};

struct ConvolutionOptions {
  View weights;                   ///< `[C, W]`. The last tap meets the present token.
  std::optional<View> bias = {};  ///< `[C]`
  bool silu = false;
};

/// A causal convolution along the tokens, in each channel by itself.
void causal_convolution(std::span<const ConvolutionSequence> batch,
                        const ConvolutionOptions& options, const Context& context = {});

/// `out = x / sqrt(mean(x * x) + epsilon) * gains * silu(gate)` in each row, for `x`, `gate` and
/// `out` of `[M, N]` and `gains` of `[N]`.
void gated_rms_norm(const View& x, const View& gains, const View& gate, float epsilon,
                    const MutableView& out, const Context& context = {});

/// The bytes of `Context::workspace` that suffice for any of these calls with such a state:
/// `[H, Dv, D]`, `[H, P, N]` or `[C, W - 1]`. For the norm, give the shape of `gains`.
std::size_t recurrent_workspace_size(const Shape& state, const Context& context = {});

}  // namespace tilefold
