// The harness of the Experts tests: a seeded layer with its input and routing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "tests/ops/trial.hpp"

namespace tilefold::test {

struct LayerCase {
  Operand gate_up = {Format::mxfp4};
  std::optional<Operand> down = {};  ///< As `gate_up` unless given.
  InputFormat input = InputFormat::precise;
  std::int64_t tokens = 9;
  std::int64_t top_k = 2;
  std::int64_t experts = 4;
  std::int64_t hidden = 70;
  std::int64_t intermediate = 45;
  Activation activation = ActivationKind::swiglu;
  Gated gated = Gated::halves;
  bool biases = false;
  ScaleRule rule = ScaleRule::floor;
  Format x = Format::float32;
  Layout layout = Layout::contiguous;
  Texture texture = Texture::mixed;  ///< Of `x`. The weights are always `mixed`.
  std::uint64_t seed = 0;
  bool weigh_inputs = false;
};

class Layer {
  Random random_;  // first, since it fills the members below

 public:
  explicit Layer(const LayerCase& its_case);

  LayerCase spec;
  Array x;
  Tensor gate_up;
  Tensor down;
  Tensor gate_up_bias;
  Tensor down_bias;
  std::vector<std::int32_t> ids;
  std::vector<float> weights;
  Experts experts;

  ExpertsOptions options() const;
  Routing routing() const { return {ids, weights, spec.top_k}; }

  /// The layer, with a new output and a poisoned workspace of exactly the size asked for.
  Array run(const Context& context = {}) const;

  /// The composition of operators that defines the layer, a slot at a time.
  Tensor compose(const Context& context = {}) const;

  /// Compares with the reference and with the composition, on every instruction set.
  void check(const Context& base = {}) const;

  std::string describe() const;
};

}  // namespace tilefold::test
