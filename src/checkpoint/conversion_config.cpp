// The quantization_config that tells other tools how to read what `quantize_checkpoint` wrote.
#include <set>

#include "checkpoint/conversion.hpp"
#include "checkpoint/json.hpp"
#include "checkpoint/naming.hpp"

namespace tilefold::detail {
namespace {

/// transformers takes this setting for the name of the file to load, and so stops and shows it.
/// tilefold.transformers knows it by its first character.
constexpr std::string_view weights_key = "transformers_weights";
constexpr std::string_view stop_sign =
    "(this checkpoint is for Tilefold alone: use tilefold.transformers.from_pretrained)";

std::string escaped(std::string_view name) {
  std::string text;
  for (const char letter : name) {
    if (contains(R"(\.^$*+?()[]{}|)", {&letter, 1})) text += '\\';
    text += letter;
  }
  return text;
}

/// Patterns that still match the float modules once transformers has moved them under other
/// parents: one for every kind of module that is never quantized, and one for each of the rest.
void add_patterns(const ConversionPlan& plan, std::set<std::string>& modules) {
  // Where experts have other names in the files, loaders still ask about these.
  std::set<std::string_view> leaves = {"gate_proj", "up_proj", "gate_up_proj", "down_proj"};
  for (const Conversion& conversion : plan.tensors) {
    if (conversion.weights) leaves.insert(leaf_of(module_of(conversion.source->name)));
  }
  std::string choices;
  for (const std::string_view leaf : leaves) {
    choices.append(choices.empty() ? "" : "|") += escaped(leaf);
  }
  modules.insert(R"(re:(?!.*\.()" + choices + ")$)");
  for (const std::string& module : plan.float_modules) {
    if (!leaves.contains(leaf_of(module))) continue;
    const Tower tower = tower_of(module);
    const std::string start = tower == Tower::language ? "(?!.*(vis|audio))"
                              : tower == Tower::vision ? "(?=.*vis)"
                                                       : "(?=.*audio)";
    const std::size_t number = module.find_first_of("0123456789");
    if (number == std::string::npos || number == 0) continue;
    modules.insert("re:" + start + ".*" + escaped(module.substr(number - 1)) + '$');
  }
}

/// The output head may be tied to the embeddings, and then no tensor names it.
std::set<std::string> float_modules(const ConversionPlan& plan) {
  std::set<std::string> modules = {"lm_head"};
  for (const std::string& module : plan.float_modules) {
    // transformers replaces gpt-oss's experts as one module.
    const std::size_t experts = plan.gpt_oss ? module.rfind(".experts.") : std::string::npos;
    modules.insert(experts == std::string::npos ? module : module.substr(0, experts) + ".experts");
  }
  if (plan.has_towers && !plan.gpt_oss) add_patterns(plan, modules);
  return modules;
}

const char* compressor_name(const OutputScheme& scheme) {
  if (is_mx(scheme.format))
    return has_nibbles(scheme.format) ? "mxfp4-pack-quantized" : "mxfp8-quantized";
  if (scheme.format == Format::nvfp4) return "nvfp4-pack-quantized";
  if (scheme.format == Format::fp8_e4m3) return "float-quantized";
  return has_nibbles(scheme.format) ? "pack-quantized" : "int-quantized";
}

Json config_group(const OutputScheme& scheme, const std::vector<std::string>& targets) {
  const Format format = scheme.format;
  const char* type = format == Format::int8 || is_int4(scheme.format) ? "int" : "float";
  Json weights = {{"num_bits", has_nibbles(scheme.format) ? 4 : 8},
                  {"type", type},
                  {"strategy", "channel"},
                  {"symmetric", format != Format::uint4},
                  {"dynamic", false}};
  if (const std::int64_t span = scheme.span(); span > 0) {
    weights.update({{"strategy", "group"}, {"group_size", span}});
  }
  if (is_mx(format)) weights["scale_dtype"] = "torch.uint8";
  if (format == Format::nvfp4) {
    weights.update({{"strategy", "tensor_group"}, {"scale_dtype", "torch.float8_e4m3fn"}});
  }
  Json inputs = nullptr;
  if (format == Format::int8 || format == Format::fp8_e4m3) {
    inputs = {{"num_bits", 8},
              {"type", type},
              {"strategy", "token"},
              {"symmetric", true},
              {"dynamic", true}};
  }
  return {{"targets", targets},
          {"format", compressor_name(scheme)},
          {"weights", weights},
          {"input_activations", inputs}};
}

/// transformers knows the experts' group by the word in its pattern.
std::vector<std::string> expert_targets(const ConversionPlan& plan) {
  std::vector<std::string> targets = {R"(re:(.*\.)?experts\.)"};
  for (const Conversion& conversion : plan.tensors) {
    if (!conversion.weights || conversion.scheme != plan.experts) continue;
    const std::string_view module = module_of(conversion.modules.front().data.name);
    if (!has_expert_name(module)) targets.emplace_back(module);
  }
  return targets;
}

Json quantization_config(const ConversionPlan& plan) {
  if (plan.gpt_oss) {
    return {{"quant_method", "mxfp4"}, {"modules_to_not_convert", float_modules(plan)}};
  }
  // Loaders let a pattern win over a class, or the earlier group over the later.
  const bool mixed = plan.experts != plan.linears;
  Json groups;
  if (mixed) groups["group_0"] = config_group(plan.experts, expert_targets(plan));
  groups[mixed ? "group_1" : "group_0"] = config_group(plan.linears, {"Linear"});
  const std::string_view name = compressor_name(plan.linears);
  return {{"quant_method", "compressed-tensors"},
          {"quantization_status", "compressed"},
          {"format", name == compressor_name(plan.experts) ? name : "mixed-precision"},
          {"config_groups", groups},
          {"ignore", float_modules(plan)}};
}

/// A class for the language model alone sees only what is in text_config.
void add_to_text_config(std::string& config, const std::string& entry) {
  constexpr std::string_view key = R"("text_config")";
  for (std::size_t at = config.find(key); at != std::string::npos; at = config.find(key, at + 1)) {
    const std::size_t value = config.find_first_not_of(" \t\r\n:", at + key.size());
    if (config[value] == '{' && config[config.find_first_not_of(" \t\r\n", value + 1)] != '}') {
      config.insert(value + 1, "\n    " + entry + ',');
    }
  }
}

}  // namespace

// Spliced in as text, so that the order of the keys and Python's Infinity survive. If the key was
// there already, readers take the last.
std::string with_quantization_config(std::string_view config, const ConversionPlan& plan) {
  const JsonDocument original(config);
  Json added = {{"quantization_config", quantization_config(plan)}};
  added["quantization_config"]["producer"] = {{"name", "tilefold"}, {"version", version()}};
  // The output's files have the usual names, whatever the input's were.
  if (original->contains(weights_key)) added[weights_key] = nullptr;
  if (plan.tilefold_only) added[weights_key] = stop_sign;
  std::string addition = added.dump(2) + '\n';
  if (original->empty()) return addition;
  const std::size_t start = config.find('{');
  const std::size_t end = config.find_last_not_of(" \t\r\n", config.rfind('}') - 1) + 1;
  std::string text = std::string(config.substr(start, end - start)) + ',' + addition.substr(1);
  if (plan.tilefold_only) {
    add_to_text_config(text, Json(weights_key).dump() + ": " + Json(stop_sign).dump());
  }
  return text;
}

}  // namespace tilefold::detail
