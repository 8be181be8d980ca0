#include "checkpoint/config.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "checkpoint/json.hpp"
#include "tilefold/matmul.hpp"

namespace tilefold::detail {
namespace {

/// Looks a setting up under each of its spellings. One of the wrong type is an error, never absent.
class Settings {
 public:
  using Keys = std::initializer_list<const char*>;

  /// A model that also sees or hears keeps the settings of its language model in text_config.
  explicit Settings(const Json& object) : scopes_{&member(object, "text_config"), &object} {}

  std::string text(Keys keys) const {
    return get<std::string>(keys, "", "a string", &Json::is_string);
  }
  bool flag(Keys keys, bool otherwise) const {
    return get(keys, otherwise, "true or false", &Json::is_boolean);
  }
  double number(Keys keys) const { return get(keys, 0.0, "a number", &Json::is_number); }

 private:
  template <typename T>
  T get(Keys keys, T otherwise, const char* expected, bool (Json::*has_type)() const) const {
    for (const Json* scope : scopes_) {
      for (const char* key : keys) {
        const Json& value = member(*scope, key);
        if (value.is_null()) continue;
        if (!(value.*has_type)()) fail(key, " must be ", expected, ", not ", quote(value.dump()));
        return value.get<T>();
      }
    }
    return otherwise;
  }

  std::array<const Json*, 2> scopes_;
};

std::int64_t to_count(double value, std::string_view of) {
  if (!(value >= 0 && value <= max_groups) || value != std::floor(value)) {
    fail("the number of ", of, " is ", value, ", not a whole number up to ", max_groups);
  }
  return static_cast<std::int64_t>(value);
}

std::string routing_difference(const std::string& model_type, const std::string& scoring,
                               double scale, double groups) {
  if (!scoring.empty() && scoring != "softmax") return "scores with " + quote(scoring);
  if (scale != 0 && scale != 1) return "scales the experts' weights";
  if (groups > 1) return "chooses among groups of experts";
  if (model_type.starts_with("llama4")) return "scores with 'sigmoid'";
  if (model_type == "phimoe") return "uses SparseMixer";
  return "";
}

bool routes_by_softmax(std::string_view model_type) {
  return model_type.starts_with("granitemoe") ||
         is_one_of(model_type,
                   {"mixtral", "llama", "olmoe", "qwen2_moe", "qwen2moe", "qwen3_moe", "qwen3moe"});
}

std::string activation_of(const Settings& settings) {
  const std::string t5 = settings.text({"feed_forward_proj"});
  std::string name = settings.text({"dense_act_fn", "hidden_activation", "hidden_act"});
  if (name == "gelu" && settings.text({"model_type"}) == "gemma") return "gelu_pytorch_tanh";
  if (!name.empty() || t5.empty()) return name;
  return t5 == "gated-gelu" ? "gelu_new" : t5.substr(t5.find('-') + 1);
}

/// As llama.cpp runs each family of architectures. Empty for any other.
std::string gguf_activation(std::string_view architecture) {
  const auto is_among = [&](std::initializer_list<std::string_view> families) {
    return std::ranges::any_of(
        families, [&](std::string_view family) { return architecture.starts_with(family); });
  };
  if (architecture == "smallthinker") return "relu";
  if (is_among({"gemma", "t5", "grok"})) return "gelu_pytorch_tanh";
  const bool silu = is_among(
      {"llama", "mistral", "qwen", "olmo", "granite", "deepseek", "glm4", "smollm", "jamba"});
  return silu ? "silu" : "";
}

std::string gguf_scoring(double gating_function) {
  if (gating_function <= 1) return "softmax";
  return gating_function == 2 ? "sigmoid" : "another function";
}

std::string unsupported_scheme(const std::string& method, const Json& quantization) {
  if (method == "gptq") return "GPTQ";
  if (method == "awq") return "AWQ";
  if (method == "modelopt") return "ModelOpt " + Settings(quantization).text({"quant_algo"});
  if (!member(quantization, "transform_config").empty()) return "rotations (transform_config)";
  const bool read =
      is_one_of(method, {"", "compressed-tensors", "quark", "mxfp4", "mxfp8", "fp8", "ascend"});
  return read ? "" : method;
}

void read_quantization(const Json& quantization, Config& config) {
  config.quant_method = Settings(quantization).text({"quant_method"});
  config.unsupported_scheme = unsupported_scheme(config.quant_method, quantization);
  if (is_one_of(config.quant_method, {"compressed-tensors", "quark"})) {
    config.scale_rule = ScaleRule::even;
  }
  for (const Json& group : member(quantization, "config_groups")) {
    const double size = Settings(member(group, "weights")).number({"group_size"});
    if (size >= 1 && size <= max_k) config.group_sizes.insert(static_cast<std::int64_t>(size));
  }
}

}  // namespace

Config parse_config(Bytes file) {
  const Json root = parse_json_object(as_text(file));
  const Settings settings(root);
  Config config;
  config.model_type = settings.text({"model_type"});
  config.activation = activation_of(settings);
  config.swiglu_limit = settings.number({"swiglu_limit"});
  config.swiglu_alpha = settings.number({"swiglu_alpha"});
  config.expert_count = to_count(
      settings.number({"num_local_experts", "num_experts", "n_routed_experts"}), "experts");
  config.top_k = to_count(settings.number({"num_experts_per_tok", "experts_per_token",
                                           "num_experts_per_token", "n_activated_experts"}),
                          "experts per token");
  const bool raw_by_default = is_one_of(
      config.model_type, {"qwen2_moe", "qwen3_moe", "olmoe", "flex_olmo", "deepseek_v2", "jamba"});
  config.normalize = settings.flag({"norm_topk_prob"}, !raw_by_default);
  config.known_routing = routes_by_softmax(config.model_type);
  config.unsupported_routing = routing_difference(
      config.model_type, settings.text({"scoring_func", "score_func"}),
      settings.number({"routed_scaling_factor", "route_scale"}), settings.number({"n_group"}));

  const Json& quantization = member(root, "quantization_config");
  read_quantization(quantization.is_null()
                        ? member(member(root, "text_config"), "quantization_config")
                        : quantization,
                    config);
  return config;
}

Config config_from_gguf(const GgufMetadata& metadata) {
  Config config;
  if (const auto* name = find_value<std::string>(metadata, "general.architecture")) {
    config.model_type = *name;
  }
  const std::string& type = config.model_type;
  const auto number = [&](const char* key, double otherwise = 0) {
    const auto* value = find_value<double>(metadata, type + '.' + key);
    return value == nullptr ? otherwise : *value;
  };
  // GGUF leaves the activation and most of the routing to the architecture.
  config.activation = gguf_activation(type);
  config.swiglu_limit = number("swiglu_clamp_exp");
  config.expert_count = to_count(number("expert_count"), "experts");
  config.top_k = to_count(number("expert_used_count"), "experts per token");
  const bool raw_by_default =
      is_one_of(type, {"qwen2moe", "olmoe", "deepseek", "deepseek2", "jamba", "llada-moe"});
  config.normalize = number("expert_weights_norm", raw_by_default ? 0 : 1) != 0;
  config.known_routing = routes_by_softmax(type);
  config.unsupported_routing =
      routing_difference(type, gguf_scoring(number("expert_gating_func")),
                         number("expert_weights_scale"), number("expert_group_count"));
  return config;
}

std::map<std::string, std::string> parse_tensor_schemes(Bytes file) {
  const Json root = parse_json_object(as_text(file));
  std::map<std::string, std::string> schemes;
  for (const auto& item : root.items()) {
    if (item.value().is_string()) schemes.emplace(item.key(), item.value().get<std::string>());
  }
  return schemes;
}

}  // namespace tilefold::detail
