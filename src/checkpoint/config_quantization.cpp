#include "checkpoint/config_quantization.hpp"

#include <algorithm>

#include "tilefold/matmul.hpp"

namespace tilefold::detail {
namespace {

/// 0 unless it is a number from 1 to `max_k`.
std::int64_t size_in(const Json& value, std::string_view key) {
  if (!value.is_null() && !value.is_number()) {
    fail(key, " must be a number, not ", quote(value.dump()));
  }
  const double size = value.is_null() ? 0 : value.get<double>();
  return size >= 1 && size <= max_k ? static_cast<std::int64_t>(size) : 0;
}

std::int64_t size_member(const Json& object, const std::string& key) {
  return size_in(member(object, key), key);
}

std::string lower_case(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

/// Returns whether the member is a pair of sizes.
bool add_block_of(const Json& object, const std::string& key, Config& config) {
  const Json& sizes = member(object, key);
  if (!sizes.is_array() || sizes.size() != 2) return false;
  config.scale_blocks.insert({size_in(sizes[0], key), size_in(sizes[1], key)});
  return true;
}

void read_compressed_tensors(const Json& quantization, Config& config) {
  for (const Json& group : member(quantization, "config_groups")) {
    const Json& weights = member(group, "weights");
    if (!weights.is_object()) continue;
    const Json& strategy = member(weights, "strategy");
    if (const std::int64_t size = size_member(weights, "group_size")) {
      config.scale_blocks.insert({1, size});
    } else if (!add_block_of(weights, "block_structure", config)) {
      if (strategy != "tensor") config.scale_blocks.insert({1, 0});
      if (strategy != "channel") config.scale_blocks.insert({0, 0});
    }
    if (member(weights, "type") == "int") {
      config.integers.insert(
          {size_member(weights, "num_bits"), member(weights, "symmetric") != false});
    }
  }
}

/// GPTQ and AWQ. GPTQModel's `dynamic` gives some modules other settings.
void read_qweight_settings(const Json& quantization, Config& config) {
  const bool awq = config.quant_method == "awq";
  const auto add = [&](const Json& own) {
    const auto setting = [&](const std::string& key) -> const Json& {
      return member(own, key).is_null() ? member(quantization, key) : member(own, key);
    };
    const std::int64_t bits = size_in(setting("bits"), "bits");
    config.integers.insert({bits == 0 ? 4 : bits, !awq && setting("sym") != false});
    const Json& size = setting("group_size");
    config.scale_blocks.insert({1, size.is_null() ? 128 : size_in(size, "group_size")});
  };
  add(quantization);
  for (const Json& own : member(quantization, "dynamic")) add(own);
  config.activation_order = member(quantization, "desc_act") == true;

  // The older key wins, as in transformers.
  std::string layout = lower_case(text_member(quantization, awq ? "version" : "checkpoint_format"));
  if (layout.empty()) layout = lower_case(text_member(quantization, "format"));
  if (member(quantization, "backend") == "llm-awq") layout = "llm-awq";
  if (member(quantization, "is_marlin_format") == true) layout = "marlin";
  config.zero_points_less_one = !awq && layout != "gptq_v2";
  const std::string name = awq ? "AWQ" : "GPTQ";
  if (awq ? !is_one_of(layout, {"", "gemm"}) : !is_one_of(layout, {"", "gptq", "gptq_v2"})) {
    config.unsupported_scheme = name + " in the layout " + layout;
  }
  if (member(quantization, "rotation").is_string()) {
    config.unsupported_scheme = name + " with rotations";
  }
}

void read_modelopt(const Json& quantization, Config& config) {
  config.quant_method = "modelopt";
  const std::string algorithm = text_member(quantization, "quant_algo");
  if (!is_one_of(lower_case(algorithm),
                 {"", "fp8", "fp8_per_channel_per_token", "fp8_pb_wo", "mxfp8", "nvfp4",
                  "w4a16_nvfp4", "w8a16", "mixed_precision"})) {
    config.unsupported_scheme = "ModelOpt " + algorithm;
  }
}

}  // namespace

void read_quantization(const Json& quantization, Config& config) {
  const std::string method = config.quant_method = text_member(quantization, "quant_method");
  if (method.starts_with("modelopt") || (method.empty() && quantization.contains("quant_algo"))) {
    read_modelopt(quantization, config);
  } else if (is_one_of(method, {"gptq", "awq"})) {
    read_qweight_settings(quantization, config);
  } else if (is_one_of(method, {"", "compressed-tensors"})) {
    read_compressed_tensors(quantization, config);
  } else if (method == "fp8") {
    add_block_of(quantization, "weight_block_size", config);
  } else if (!is_one_of(method, {"quark", "mxfp4", "mxfp8", "ascend"})) {
    config.unsupported_scheme = method;
  }
  if (!member(quantization, "transform_config").empty()) {
    config.unsupported_scheme = "rotations (transform_config)";
  }
  if (is_one_of(method, {"compressed-tensors", "quark"})) config.scale_rule = ScaleRule::even;
}

void parse_quantization_file(Bytes file, Config& config) {
  Json root = parse_json_object(as_text(file));
  if (root.contains("quantization")) return read_modelopt(root["quantization"], config);
  if (!root.contains("quant_method") && root.contains("bits")) root["quant_method"] = "gptq";
  read_quantization(root, config);
}

}  // namespace tilefold::detail
