// The quantization_config that tells other tools how to read what `quantize_checkpoint` wrote.
#include <set>

#include "checkpoint/conversion.hpp"
#include "checkpoint/json.hpp"

namespace tilefold::detail {
namespace {

/// The output head may be tied to the embeddings, and then no tensor names it.
std::set<std::string> float_modules(const ConversionPlan& plan) {
  std::set<std::string> modules = {"lm_head"};
  for (const std::string& module : plan.float_modules) {
    // transformers replaces gpt-oss's experts as one module.
    const std::size_t experts = plan.gpt_oss ? module.rfind(".experts.") : std::string::npos;
    modules.insert(experts == std::string::npos ? module : module.substr(0, experts) + ".experts");
  }
  return modules;
}

Json compressed_tensors_scheme(const QuantizeCheckpointOptions& options) {
  const bool fp4 = options.format == Format::mxfp4;
  Json weights = {{"num_bits", fp4 ? 4 : 8}, {"symmetric", true}, {"dynamic", false}};
  Json scheme = {{"targets", {"Linear"}}, {"input_activations", nullptr}};
  if (is_mx(options.format)) {
    weights.update({{"type", "float"},
                    {"strategy", "group"},
                    {"group_size", mx_block},
                    {"scale_dtype", "torch.uint8"}});
    scheme["format"] = fp4 ? "mxfp4-pack-quantized" : "mxfp8-quantized";
  } else {
    weights.update({{"type", "int"}, {"strategy", options.group > 0 ? "group" : "channel"}});
    if (options.group > 0) weights["group_size"] = options.group;
    scheme["format"] = "int-quantized";
    scheme["input_activations"] = {{"num_bits", 8},
                                   {"type", "int"},
                                   {"strategy", "token"},
                                   {"symmetric", true},
                                   {"dynamic", true}};
  }
  scheme["weights"] = weights;
  return scheme;
}

Json quantization_config(const ConversionPlan& plan, const QuantizeCheckpointOptions& options) {
  if (plan.gpt_oss) {
    return {{"quant_method", "mxfp4"}, {"modules_to_not_convert", float_modules(plan)}};
  }
  const Json scheme = compressed_tensors_scheme(options);
  return {{"quant_method", "compressed-tensors"},
          {"quantization_status", "compressed"},
          {"format", scheme["format"]},
          {"config_groups", {{"group_0", scheme}}},
          {"ignore", float_modules(plan)}};
}

}  // namespace

// Spliced in as text, so that the order of the keys and Python's Infinity survive. If the key was
// there already, readers take the last.
std::string with_quantization_config(std::string_view config, const ConversionPlan& plan,
                                     const QuantizeCheckpointOptions& options) {
  std::string addition =
      Json{{"quantization_config", quantization_config(plan, options)}}.dump(2) + '\n';
  if (parse_json_object(config).empty()) return addition;
  const std::size_t start = config.find('{');
  const std::size_t end = config.find_last_not_of(" \t\r\n", config.rfind('}') - 1) + 1;
  return std::string(config.substr(start, end - start)) + ',' + addition.substr(1);
}

}  // namespace tilefold::detail
