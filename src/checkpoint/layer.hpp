// A feed-forward layer, checked against itself, the model's settings and what is known of its
// architecture, with nothing read yet.
#pragma once

#include "checkpoint/architectures.hpp"
#include "checkpoint/projection.hpp"
#include "tilefold/checkpoint.hpp"

namespace tilefold::detail {

/// All that bears on one block of a model.
struct Site {
  /// `block` is the main one of `blocks`, or its shared expert.
  Site(const Store& store, const LayerBlocks& its_blocks, const Block& its_block);

  /// As in "the model type 'mixtral'".
  std::string model() const;
  /// Whether this block's stacks of floats are known to lie as `[E, K, N]`.
  bool turns_stacks() const;
  /// Throws an Error that shows how to supply a setting. `example` is as in "hidden_act=silu".
  [[noreturn]] void refuse_to_guess(std::string_view what, std::string_view example) const;

  const LayerBlocks& blocks;
  const Block& block;
  Role role;
  std::string type;
  /// If not, `architecture` is that of a plain model, and the settings must say the rest.
  bool known;
  const Architecture& architecture;
  LayerSettings settings;
  Ledger ledger;
};

struct StoredRouter {
  /// Absent where the weight is a constant, and if there is a refusal.
  std::optional<StoredWeights> weights;
  /// Each is null or floats: `[H]` for `input_scales`, and otherwise `[E]`.
  const StoredTensor* bias = nullptr;
  const StoredTensor* selection_bias = nullptr;
  const StoredTensor* expert_scales = nullptr;
  const StoredTensor* input_scales = nullptr;
  /// Without the values of those tensors.
  RouteOptions options;
  LogitOptions logits;
  /// Why the model's routing cannot be followed. Empty if it can.
  std::string refusal;
};

struct Matrices {
  Projection gate_up;
  Projection down;
  Gated gated;
  /// If not, `gated` is a guess at how a fused matrix holds gate and up.
  bool knows_rows;
};

struct Layer : Matrices {
  StoredRouter router;
  bool weigh_inputs = false;
  LayerInfo info;
};

/// Throws unless the block's weights are whole and fit each other.
Matrices resolve_matrices(Site& site);

/// Throws unless the matrices know their rows. Only running them needs that.
void check_row_order(const Site& site, const Matrices& matrices);

/// Throws if the model's activation is not supported.
Activation resolve_activation(const Site& site, bool gated);

/// Takes the router's tensors even if it cannot run. Fills in what `info` says of the routing.
StoredRouter resolve_router(Site& site, LayerInfo& info);
Router read_router(const StoredRouter& router, std::int64_t hidden_size, std::int64_t top_k);

/// Throws if the block cannot run. `activation` replaces the model's own.
Layer resolve_layer(const Store& store, const LayerBlocks& blocks, const Block& block,
                    const std::optional<Activation>& activation = {});

}  // namespace tilefold::detail
