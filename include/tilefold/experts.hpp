// A mixture-of-experts layer with E experts, hidden size H and intermediate size I.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "tilefold/matmul.hpp"

namespace tilefold {

/// The experts chosen for T tokens: `ids` and `weights` are contiguous `[T, top_k]`.
/// An id of -1 or E skips its slot.
struct Routing {
  std::span<const std::int32_t> ids;
  std::span<const float> weights;
  std::int64_t top_k = 0;
};

struct RouteOptions {
  std::int64_t top_k = 1;
  /// Whether a token's weights sum to 1, which equals a softmax over the chosen logits alone.
  /// Otherwise they are taken from the softmax over all E.
  bool normalize = true;
};

/// Chooses the largest of each row of `logits`, floats of `[T, E]`, in falling order. Ties go to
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

  /// The bytes of `Context::workspace` that suffice under any routing.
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
