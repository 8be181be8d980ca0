// What `quantize_checkpoint` is going to write, worked out from the headers alone.
#pragma once

#include "checkpoint/conversion_layout.hpp"
#include "checkpoint/weights.hpp"
#include "tilefold/checkpoint.hpp"

namespace tilefold::detail {

/// One tensor of the input and what it becomes.
struct Conversion {
  const StoredTensor* source = nullptr;
  /// Absent if the tensor is copied.
  std::optional<StoredWeights> weights = {};
  /// They take equal shares of the rows, in order.
  std::vector<QuantizedModule> modules = {};
  OutputScheme scheme = {};
};

struct ConversionPlan {
  /// Of the routed experts, and of every other layer.
  OutputScheme experts;
  OutputScheme linears;
  /// Whether the output has gpt-oss's own MXFP4 layout instead of compressed-tensors'.
  bool gpt_oss = false;
  /// Whether the model also sees or hears. transformers renames the modules of most such models.
  bool has_towers = false;
  /// Whether transformers' own loader would misread the output, and must be stopped.
  bool tilefold_only = false;
  std::vector<Conversion> tensors;
  /// The modules that keep their floats, which a loader must be told.
  std::vector<std::string> float_modules;
  std::vector<std::string> notes;
};

/// Whether a module's name alone shows it to be of a routed expert. That of a stack may not.
bool has_expert_name(std::string_view module);

ConversionPlan plan_conversion(const Store& store, const QuantizeCheckpointOptions& options);

/// The text of a config.json with a quantization_config added, and the rest as it was written.
std::string with_quantization_config(std::string_view config, const ConversionPlan& plan);

}  // namespace tilefold::detail
