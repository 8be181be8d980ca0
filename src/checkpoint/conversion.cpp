#include "checkpoint/conversion.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/layer.hpp"

namespace tilefold::detail {
namespace {

void check_options(const QuantizeCheckpointOptions& options) {
  if (!is_quantized(options.format)) {
    fail("quantize: the format must be int8 or an MX format, not ", options.format);
  }
  check_group_option("quantize", options.format, options.group);
}

bool is_kept(const StoredTensor& tensor, const QuantizeCheckpointOptions& options) {
  return std::ranges::any_of(options.keep,
                             [&](const std::string& part) { return contains(tensor.name, part); });
}

/// The values that share a scale, or 0 for a row.
std::int64_t scale_span(const QuantizeCheckpointOptions& options) {
  return is_mx(options.format) ? mx_block : options.group;
}

bool has_whole_groups(const StoredWeights& weights, const QuantizeCheckpointOptions& options) {
  return scale_span(options) == 0 || weights.shape.columns % scale_span(options) == 0;
}

/// The modules, as in "mlp.experts." "7." "gate_proj", that a stack of experts is cut into.
struct Unstacking {
  std::string prefix;
  std::vector<const char*> leaves;
};

/// What only whole layers can tell about their tensors.
struct Survey {
  std::set<const StoredTensor*> transposed;
  std::map<const StoredTensor*, Unstacking> unstacked;
  bool gpt_oss = false;
  bool stacked_experts = false;
  bool numbered_experts = false;
};

/// compressed-tensors unpacks 4-bit matrices, but no stack of them.
bool needs_unstacking(const Layer& layer, const Block& block,
                      const QuantizeCheckpointOptions& options) {
  const auto is_quantized_stack = [&](const StoredWeights& weights) {
    return weights.shape.rank == 3 && !is_kept(*weights.data, options) &&
           has_whole_groups(weights, options);
  };
  return options.format == Format::mxfp4 && block.naming->gate.empty() &&
         layer.info.gated == Gated::halves && !layer.info.has_bias &&
         is_quantized_stack(layer.gate_up.first()) && is_quantized_stack(layer.down.first());
}

Survey survey_layers(const Store& store, const QuantizeCheckpointOptions& options) {
  Survey survey;
  for (const Stack& stack : find_stacks(store)) {
    for (const auto& [number, block] : stack.layers) {
      const Layer layer = resolve_layer(store, block, ActivationKind::none);
      for (const StoredWeights& weights : {layer.gate_up.first(), layer.down.first()}) {
        if (weights.transposed) survey.transposed.insert(weights.data);
        if (!is_float(weights.format)) {
          fail("quantize: ", quote(weights.data->name), " is ", weights.format,
               " already, and quantized weights are never rounded again");
        }
      }
      const bool unstack = needs_unstacking(layer, block, options);
      if (unstack) {
        const std::string prefix = block.prefix + "experts.";
        survey.unstacked[layer.gate_up.first().data] = {prefix, {"gate_proj", "up_proj"}};
        survey.unstacked[layer.down.first().data] = {prefix, {"down_proj"}};
      }
      const bool stacked = layer.down.first().shape.rank == 3;
      survey.gpt_oss |= stacked && layer.info.gated == Gated::interleaved;
      survey.stacked_experts |= stacked;
      survey.numbered_experts |= block.numbered_experts > 0;
    }
  }
  return survey;
}

/// Embeddings, routers and the output head are left alone, as is whatever has an unknown name.
bool is_linear(const StoredTensor& tensor, bool only_experts) {
  const std::string_view module = module_of(tensor.name);
  const std::string_view leaf = leaf_of(module);
  if (tensor.shape.size() == 3) return is_feed_forward_leaf(leaf);
  if (only_experts || tensor.shape.size() != 2 || module == tensor.name) return false;
  return is_feed_forward_leaf(leaf) ||
         is_one_of(leaf, {"q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj"}) ||
         (contains(module, "Attention.") && is_one_of(leaf, {"q", "k", "v", "o"}));
}

std::string dtype_of(Format format) {
  if (format == Format::int8) return "I8";
  if (format == Format::mxfp4) return "U8";
  return format == Format::mxfp8_e4m3 ? "F8_E4M3" : "F8_E5M2";
}

QuantizedModule quantized_module(const std::string& module, const Shape& shape,
                                 const QuantizeCheckpointOptions& options, bool gpt_oss) {
  const Format format = options.format;
  const auto per_row = [&](Dimensions sizes) {
    sizes.insert(sizes.begin(), shape.rows);
    if (shape.rank == 3) sizes.insert(sizes.begin(), shape.matrices);
    return sizes;
  };
  const std::int64_t groups = scales_per_row(format, shape.columns, options.group);
  if (gpt_oss) {
    const std::string stem = module + (module.ends_with("_weight") ? '.' : '_');
    return {{stem + "blocks", "U8", per_row({groups, mx_block / 2})},
            {stem + "scales", "U8", per_row({groups})}};
  }
  return {{module + (format == Format::mxfp4 ? ".weight_packed" : ".weight"), dtype_of(format),
           per_row({elements_per_row(format, shape.columns)})},
          {module + ".weight_scale", is_mx(format) ? "U8" : "F32", per_row({groups})}};
}

std::vector<QuantizedModule> quantized_modules(const StoredWeights& weights, const Survey& survey,
                                               const QuantizeCheckpointOptions& options,
                                               bool gpt_oss) {
  const auto found = survey.unstacked.find(weights.data);
  if (found == survey.unstacked.end()) {
    return {quantized_module(std::string(module_of(weights.data->name)), weights.shape, options,
                             gpt_oss)};
  }
  const auto& [prefix, leaves] = found->second;
  const Shape shape = {weights.shape.rows / std::ssize(leaves), weights.shape.columns};
  std::vector<QuantizedModule> modules;
  for (std::int64_t expert = 0; expert < weights.shape.matrices; ++expert) {
    for (const char* leaf : leaves) {
      modules.push_back(
          quantized_module(prefix + std::to_string(expert) + '.' + leaf, shape, options, false));
    }
  }
  return modules;
}

void note_unused_keeps(const Store& store, const QuantizeCheckpointOptions& options,
                       ConversionPlan& plan) {
  for (const std::string& part : options.keep) {
    const auto matches = [&](const auto& entry) { return contains(entry.first, part); };
    if (std::ranges::none_of(store.tensors, matches)) {
      plan.notes.push_back("nothing was kept for " + quote(part) +
                           ": no tensor's name contains it");
    }
  }
}

void note_loaders(const Survey& survey, Format format, ConversionPlan& plan) {
  if (format == Format::mxfp8_e5m2) {
    plan.notes.emplace_back(
        "compressed-tensors defines MXFP8 with E4M3 elements only, so other "
        "tools may misread mxfp8_e5m2");
  }
  if (!plan.gpt_oss &&
      (survey.stacked_experts || (survey.numbered_experts && format != Format::mxfp4))) {
    plan.notes.emplace_back(
        "these experts are for Tilefold and compressed-tensors: transformers' own loader may "
        "ignore their scales or their names");
  }
}

}  // namespace

ConversionPlan plan_conversion(const Store& store, const QuantizeCheckpointOptions& options) {
  check_options(options);
  if (store.gguf) fail("quantize: the input must be safetensors, not GGUF");
  const Survey survey = survey_layers(store, options);
  ConversionPlan plan;
  plan.gpt_oss = survey.gpt_oss && options.format == Format::mxfp4;

  std::int64_t ragged = 0;
  std::int64_t chosen = 0;
  for (const auto& entry : store.tensors) {
    const StoredTensor& tensor = entry.second;
    const std::string module(module_of(tensor.name));
    const bool linear = is_linear(tensor, plan.gpt_oss) && float_format(tensor.dtype);
    if (linear && !is_kept(tensor, options)) {
      StoredWeights weights = find_weights(store, module);
      if (survey.transposed.contains(&tensor)) weights.transpose();
      if (has_whole_groups(weights, options)) {
        plan.tensors.push_back(
            {&tensor, weights, quantized_modules(weights, survey, options, plan.gpt_oss)});
        ++chosen;
        continue;
      }
      ++ragged;
    }
    plan.tensors.push_back({&tensor});
    if (linear || (tensor.shape.size() == 2 && module != tensor.name)) {
      plan.float_modules.push_back(module);
    }
  }

  const std::string ragged_note = std::to_string(ragged) + " tensors stay floats, because their " +
                                  "rows are not whole groups of " +
                                  std::to_string(scale_span(options));
  if (chosen == 0) {
    fail("quantize: there is nothing to quantize: ",
         ragged > 0 ? ragged_note : "no float feed-forward or attention weights were found");
  }
  if (ragged > 0) plan.notes.push_back(ragged_note);
  note_unused_keeps(store, options, plan);
  note_loaders(survey, options.format, plan);
  return plan;
}

}  // namespace tilefold::detail
