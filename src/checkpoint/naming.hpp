// Finds feed-forward layers among the names of the tensors. A name is read from its end, so any
// prefix will do:
//
//   model.layers . 7 . mlp. experts.3. gate_proj .weight
//   stack        layer      expert     leaf      suffix
//   '------- block -------'
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/store.hpp"

namespace tilefold::detail {

/// What one family of models calls its projections.
struct Naming {
  /// Empty if `up` holds the gate too, or if there is no gate.
  std::string_view gate;
  std::string_view up;
  std::string_view down;
  bool gated = true;
  /// Whether `up` holds gate and up in alternate rows in every model.
  bool interleaved = false;
};

/// The modules of one feed-forward layer.
struct Block {
  /// Empty, or ending in a dot.
  std::string prefix;
  /// What the names of the modules start with: `prefix`, with "experts." if the model has that.
  std::string modules;
  const Naming* naming = nullptr;
  /// If each expert has modules of its own, the highest number plus one. Otherwise 0.
  std::int64_t numbered_experts = 0;
  /// Whether its names speak of experts, so that it wins over a dense MLP in the same layer.
  bool routed = false;

  /// The prefix without its dot.
  std::string name() const { return prefix.substr(0, prefix.rfind('.')); }
  std::string module(std::string_view leaf, std::int64_t expert) const;
};

/// The feed-forward blocks of one of the model's layers.
struct LayerBlocks {
  /// As in "model.layers.7.". Empty if the names have no layer number.
  std::string prefix;
  std::int64_t number = 0;
  Tower tower = Tower::language;
  Block main;
  std::optional<Block> shared;
  std::vector<Block> others;
};

struct Stack {
  std::string name;
  std::map<std::int64_t, LayerBlocks> layers;
  /// Whether any of its layers is.
  bool routed = false;
};

/// The stack that most likely is the language model comes first.
std::vector<Stack> find_stacks(const Store& store);

/// The name of a tensor without its `weight_suffixes`.
std::string_view module_of(std::string_view name);
/// The last part of a name.
std::string_view leaf_of(std::string_view name);
bool is_feed_forward(std::string_view module);
/// By the name of a stack or a module.
Tower tower_of(std::string_view name);
/// Whether a name, from after the number of its layer on, is that of a part of attention.
bool is_in_attention(std::string_view inside);

}  // namespace tilefold::detail
