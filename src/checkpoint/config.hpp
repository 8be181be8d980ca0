// What config.json or GGUF's metadata say. The tensors themselves decide shapes and formats, so a
// checkpoint loads without any settings.
#pragma once

#include <array>
#include <map>
#include <set>
#include <string>

#include "checkpoint/gguf.hpp"
#include "checkpoint/settings.hpp"
#include "tilefold/quantize.hpp"

namespace tilefold::detail {

/// The parts of a model that have settings of their own.
enum class Tower : std::uint8_t { language, vision, audio };

/// Empty text stands for a setting that is not given.
struct Config {
  /// The file, for messages.
  std::string source;
  /// Of the language model, and of the whole if that also sees or hears.
  std::string model_type;
  std::string outer_model_type;
  std::array<Settings, 3> towers;

  std::string quant_method;
  /// The name of a scheme whose tensors must not be taken at face value.
  std::string unsupported_scheme;
  /// What compressed-tensors' integer schemes are called, such as "W4A16".
  std::set<std::string> integer_schemes;
  std::set<std::int64_t> group_sizes;
  ScaleRule scale_rule = ScaleRule::floor;
  /// msModelSlim's scheme for each tensor.
  std::map<std::string, std::string> tensor_schemes;

  /// A tower without settings of its own has those of the language model.
  LayerSettings settings(Tower tower, std::int64_t layer) const;
  std::string type_of(Tower tower) const;
};

Config parse_config(Bytes file);
Config config_from_gguf(const GgufMetadata& metadata);

/// Reads msModelSlim's quant_model_description.json.
std::map<std::string, std::string> parse_tensor_schemes(Bytes file);

}  // namespace tilefold::detail
