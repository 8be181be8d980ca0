// A feed-forward layer, checked against itself and the model's settings, with nothing read yet.
#pragma once

#include "checkpoint/projection.hpp"
#include "tilefold/checkpoint.hpp"

namespace tilefold::detail {

struct StoredRouter {
  /// Absent in a dense layer, and if there is a refusal.
  std::optional<StoredWeights> weights;
  const StoredTensor* bias = nullptr;
  /// Why the model's routing cannot be followed. Empty if it can.
  std::string refusal;
};

struct Layer {
  Projection gate_up;
  Projection down;
  StoredRouter router;
  LayerInfo info;
};

/// Throws if the layer cannot run. `activation` replaces the model's own.
Layer resolve_layer(const Store& store, const Block& block,
                    const std::optional<Activation>& activation = {});

}  // namespace tilefold::detail
