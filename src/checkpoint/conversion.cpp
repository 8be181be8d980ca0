#include "checkpoint/conversion.hpp"

#include <algorithm>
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

/// What only whole layers can tell about their tensors.
struct Survey {
  std::set<const StoredTensor*> transposed;
  bool gpt_oss = false;
  bool stacked_experts = false;
  bool numbered_experts = false;
};

Survey survey_layers(const Store& store) {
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

Conversion quantized(const StoredWeights& weights, const QuantizeCheckpointOptions& options,
                     bool gpt_oss) {
  const Format format = options.format;
  const Shape& shape = weights.shape;
  const std::string module(module_of(weights.data->name));
  const auto per_row = [&](Dimensions sizes) {
    sizes.insert(sizes.begin(), shape.rows);
    if (shape.rank == 3) sizes.insert(sizes.begin(), shape.matrices);
    return sizes;
  };
  const std::int64_t groups = scales_per_row(format, shape.columns, options.group);
  if (gpt_oss) {
    const std::string stem = module + (module.ends_with("_weight") ? '.' : '_');
    return {weights.data,
            {stem + "blocks", "U8", per_row({groups, mx_block / 2})},
            weights,
            TensorSpec{stem + "scales", "U8", per_row({groups})}};
  }
  return {weights.data,
          {module + (format == Format::mxfp4 ? ".weight_packed" : ".weight"), dtype_of(format),
           per_row({elements_per_row(format, shape.columns)})},
          weights,
          TensorSpec{module + ".weight_scale", is_mx(format) ? "U8" : "F32", per_row({groups})}};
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
        "the experts are for Tilefold and compressed-tensors: transformers' own loader reads "
        "quantized experts only as mxfp4, from gpt-oss or from a tensor for each expert");
  }
}

}  // namespace

ConversionPlan plan_conversion(const Store& store, const QuantizeCheckpointOptions& options) {
  check_options(options);
  if (store.gguf) fail("quantize: the input must be safetensors, not GGUF");
  const Survey survey = survey_layers(store);
  const std::int64_t span = is_mx(options.format) ? mx_block : options.group;
  ConversionPlan plan;
  plan.gpt_oss = survey.gpt_oss && options.format == Format::mxfp4;

  std::int64_t ragged = 0;
  std::int64_t chosen = 0;
  for (const auto& entry : store.tensors) {
    const StoredTensor& tensor = entry.second;
    const std::string module(module_of(tensor.name));
    const auto matches = [&](const std::string& part) { return contains(tensor.name, part); };
    const bool linear = is_linear(tensor, plan.gpt_oss) && float_format(tensor.dtype);
    if (linear && std::ranges::none_of(options.keep, matches)) {
      StoredWeights weights = find_weights(store, module);
      if (survey.transposed.contains(&tensor)) weights.transpose();
      if (span == 0 || weights.shape.columns % span == 0) {
        plan.tensors.push_back(quantized(weights, options, plan.gpt_oss));
        ++chosen;
        continue;
      }
      ++ragged;
    }
    plan.tensors.push_back({&tensor, {tensor.name, tensor.dtype, tensor.shape}});
    if (linear || (tensor.shape.size() == 2 && module != tensor.name)) {
      plan.float_modules.push_back(module);
    }
  }

  const std::string ragged_note = std::to_string(ragged) + " tensors stay floats, because their " +
                                  "rows are not whole groups of " + std::to_string(span);
  if (chosen == 0) {
    fail("quantize: there is nothing to quantize: ",
         ragged > 0 ? ragged_note : "no float feed-forward or attention weights were found");
  }
  if (ragged > 0) plan.notes.push_back(ragged_note);
  note_loaders(survey, options.format, plan);
  return plan;
}

}  // namespace tilefold::detail
