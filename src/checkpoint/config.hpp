// What a model's settings say about its feed-forward layers, from config.json or GGUF metadata.
// The tensors themselves decide shapes and formats, so a checkpoint loads without any settings.
#pragma once

#include <map>
#include <set>
#include <string>

#include "checkpoint/gguf.hpp"
#include "tilefold/quantize.hpp"

namespace tilefold::detail {

/// Empty text and zero stand for a setting that is not given.
struct Config {
  std::string model_type;
  /// The function of the gate, by its name in transformers.
  std::string activation;
  double swiglu_limit = 0;
  double swiglu_alpha = 0;

  std::int64_t expert_count = 0;
  std::int64_t top_k = 0;
  bool normalize = true;
  /// Whether the type of model is one that is known to route by a top-k softmax.
  bool known_routing = false;
  /// How the routing differs from a top-k softmax.
  std::string unsupported_routing;

  std::string quant_method;
  /// The name of a scheme whose tensors must not be taken at face value.
  std::string unsupported_scheme;
  std::set<std::int64_t> group_sizes;
  ScaleRule scale_rule = ScaleRule::floor;
  /// msModelSlim's scheme for each tensor.
  std::map<std::string, std::string> tensor_schemes;
};

Config parse_config(Bytes file);
Config config_from_gguf(const GgufMetadata& metadata);

/// Reads msModelSlim's quant_model_description.json.
std::map<std::string, std::string> parse_tensor_schemes(Bytes file);

}  // namespace tilefold::detail
