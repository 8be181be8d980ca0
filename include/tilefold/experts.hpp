// A mixture-of-experts layer with E experts, hidden size H and intermediate size I.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "tilefold/matmul.hpp"

namespace tilefold {

/// The experts chosen for T tokens: `ids` and `weights` are contiguous `[T, top_k]`.
/// An id of -1 or E skips its slot.
struct Routing {
  std::span<const std::int32_t> ids;
  std::span<const float> weights;
  std::int64_t top_k = 0;
};

/// What a router makes of its logits.
enum class Scores : std::uint8_t {
  softmax,  ///< Over all E.
  sigmoid,
  sqrt_softplus,
};

std::string_view to_string(Scores scores);
Scores parse_scores(std::string_view name);

/// In the order: scores, selection bias, groups, top-k, normalize, scales.
struct RouteOptions {
  std::int64_t top_k = 1;
  /// Whether a token's chosen scores are divided by their sum. For a softmax that equals a softmax
  /// over the chosen logits alone.
  bool normalize = true;
  Scores scores = Scores::softmax;
  /// Empty, or `[E]`: added to the scores for the choice, but not for the weights.
  std::span<const float> selection_bias = {};
  /// Whether the choice is by the logits plus that bias instead.
  bool select_by_logits = false;
  /// The experts form this many equal, consecutive groups, and only the best `top_groups` are
  /// chosen from. A group counts as the sum of its best `group_top_k` experts.
  std::int64_t groups = 1;
  std::int64_t top_groups = 1;
  std::int64_t group_top_k = 2;
  /// Multiplies every weight.
  float scale = 1;
  /// Empty, or `[E]`: multiplies each expert's weight.
  std::span<const float> expert_scales = {};
};

/// Chooses the best experts for each row of `logits`, floats of `[T, E]`, best first. Ties go to
/// the lower id. Fills `ids` and `weights`, each of `T * top_k`, and returns them as a Routing.
Routing route(const View& logits, std::span<std::int32_t> ids, std::span<float> weights,
              const RouteOptions& options);

struct ExpertsOptions {
  Activation activation = ActivationKind::swiglu;
  /// Floats of `[E, 2I]` and `[E, H]`. The layer keeps copies.
  std::optional<View> gate_up_bias = {};
  std::optional<View> down_bias = {};
  InputFormat input_format = InputFormat::precise;
  ScaleRule scale_rule = ScaleRule::floor;
  /// Whether a slot's weight multiplies the expert's input in float32, as in Llama 4, instead of
  /// its result.
  bool weigh_inputs = false;
};

/// Equals, bit for bit: `grouped_matmul` with `gate_up` and the activation to float32,
/// `grouped_matmul` of that with `down` to float32, and the weighted float32 sum in slot order.
class Experts {
 public:
  /// `gate_up` is `[E, 2I, H]`, or `[E, I, H]` if the activation is not gated, and `down` is
  /// `[E, H, I]`. Rank-2 weights are one expert. Pack `gate_up` with its Gated layout declared.
  Experts(PackedWeights gate_up, PackedWeights down, const ExpertsOptions& options = {});

  /// `x` and `out` are floats of `[T, H]`, and may be the same view.
  void operator()(const View& x, const Routing& routing, const MutableView& out,
                  const Context& context = {}) const;

  /// The bytes of `Context::workspace` that suffice under any routing. A large batch runs in
  /// pieces, so this stops growing with `tokens`.
  std::size_t workspace_size(std::int64_t tokens, std::int64_t top_k,
                             const Context& context = {}) const;

  std::int64_t expert_count() const { return down_.shape().matrices; }
  std::int64_t hidden_size() const { return down_.shape().rows; }
  std::int64_t intermediate_size() const { return down_.shape().columns; }
  const PackedWeights& gate_up() const { return gate_up_; }
  const PackedWeights& down() const { return down_; }

  /// The layer's options. The biases are float32 views of its own copies.
  ExpertsOptions options() const;

 private:
  PackedWeights gate_up_;
  PackedWeights down_;
  ExpertsOptions options_;  // without the biases, which a copy of the layer must not point into
  std::optional<Tensor> gate_up_bias_;
  std::optional<Tensor> down_bias_;
};

}  // namespace tilefold
