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
  check_format_options("quantize", options.format, options.group);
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
  /// The stacks of experts that fit each other. It is not known which way any other stack lies.
  std::map<const StoredTensor*, StoredWeights> stacks;
  std::map<const StoredTensor*, Unstacking> unstacked;
  bool gpt_oss = false;
  bool routed = false;
  /// Whether any expert with modules of its own is to be something else than 4-bit.
  bool unpacked_experts = false;
};

/// compressed-tensors unpacks 4-bit matrices, but no stack of them.
bool needs_unstacking(const Matrices& layer, const Block& block,
                      const QuantizeCheckpointOptions& options) {
  const auto is_quantized_stack = [&](const StoredWeights& weights) {
    return weights.shape.rank == 3 && !is_kept(*weights.data, options) &&
           has_whole_groups(weights, options);
  };
  return options.format == Format::mxfp4 && block.naming->gate.empty() &&
         layer.gated == Gated::halves && !layer.gate_up.has_bias() && !layer.down.has_bias() &&
         is_quantized_stack(layer.gate_up.first()) && is_quantized_stack(layer.down.first());
}

/// What runs as one matrix must have one format.
void check_kept_together(const Projection& projection, const QuantizeCheckpointOptions& options) {
  const StoredTensor& first = *projection.first().data;
  for (const StoredWeights& weights : projection.all()) {
    if (is_kept(*weights.data, options) != is_kept(first, options)) {
      fail("quantize: only one of ", quote(first.name), " and ", quote(weights.data->name),
           " is to be kept, but they run as one matrix: keep both or neither");
    }
  }
}

void survey_experts(const Store& store, const LayerBlocks& blocks,
                    const QuantizeCheckpointOptions& options, Survey& survey) {
  survey.routed = true;
  Site site(store, blocks, blocks.main);
  std::optional<Matrices> found;
  if (site.architecture.other_experts.empty()) {
    const Layer checked = resolve_layer(store, blocks, blocks.main, ActivationKind::none);
    found = {checked.gate_up, checked.down, checked.gated};
  } else {
    // tilefold.transformers runs such experts with the model's own steps between the matrices.
    try {
      found = resolve_matrices(site);
    } catch (const Error&) {
      return;
    }
  }
  const Matrices& layer = *found;
  for (const Projection* projection : {&layer.gate_up, &layer.down}) {
    check_kept_together(*projection, options);
    for (const StoredWeights& weights : projection->all()) {
      if (weights.shape.rank == 3) survey.stacks.emplace(weights.data, weights);
      survey.unpacked_experts |= weights.shape.rank == 2 && (options.format != Format::mxfp4 ||
                                                             is_kept(*weights.data, options) ||
                                                             !has_whole_groups(weights, options));
    }
  }
  if (needs_unstacking(layer, blocks.main, options)) {
    const std::string prefix = blocks.main.prefix + "experts.";
    survey.unstacked[layer.gate_up.first().data] = {prefix, {"gate_proj", "up_proj"}};
    survey.unstacked[layer.down.first().data] = {prefix, {"down_proj"}};
  }
  survey.gpt_oss |= site.architecture.interleaved && layer.down.first().shape.rank == 3;
}

Survey survey_layers(const Store& store, const QuantizeCheckpointOptions& options) {
  Survey survey;
  for (const Stack& stack : find_stacks(store)) {
    for (const auto& [number, blocks] : stack.layers) {
      if (blocks.main.routed) {
        survey_experts(store, blocks, options, survey);
      } else if (Site site(store, blocks, blocks.main);
                 site.known && site.architecture.other_experts.empty()) {
        resolve_matrices(site);  // throws if the checkpoint is not whole
      }
    }
  }
  return survey;
}

/// Embeddings, routers and the output head are left alone, as is whatever has an unknown name.
bool has_linear_name(std::string_view module) {
  const std::string_view leaf = leaf_of(module);
  if (contains_any(module, {".gate.", ".router."})) return false;
  return is_feed_forward(module) ||
         is_one_of(leaf, {"q_proj", "k_proj", "v_proj", "o_proj", "qkv_proj"}) ||
         (contains(module, "Attention.") && is_one_of(leaf, {"q", "k", "v", "o"}));
}

void refuse_quantized(const Store& store) {
  for (const auto& [name, tensor] : store.tensors) {
    const std::string module(module_of(name));
    if (tensor.shape.size() < 2 || float_format(tensor.dtype) || !has_linear_name(module)) continue;
    fail("quantize: ", quote(name), " is ", find_weights(store, module).format,
         " already, and quantized weights are never rounded again");
  }
}

/// Absent if the tensor is to be copied.
std::optional<StoredWeights> linear_weights(const Store& store, const StoredTensor& tensor,
                                            const Survey& survey, bool only_experts) {
  if (const auto stack = survey.stacks.find(&tensor); stack != survey.stacks.end()) {
    return stack->second;
  }
  const std::string module(module_of(tensor.name));
  if (only_experts || tensor.shape.size() != 2 || module == tensor.name ||
      !float_format(tensor.dtype) || !has_linear_name(module)) {
    return std::nullopt;
  }
  return find_weights_alone(store, module);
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

void note_float_experts(const QuantizeCheckpointOptions& options, ConversionPlan& plan) {
  for (const Conversion& conversion : plan.tensors) {
    const StoredTensor& tensor = *conversion.source;
    const std::string_view module = module_of(tensor.name);
    const bool experts = contains(module, "experts.") || is_feed_forward(module);
    const bool several =
        tensor.shape.size() == 3 || (tensor.shape.size() == 2 && !has_linear_name(module));
    if (!conversion.weights && experts && several && !is_kept(tensor, options) &&
        !contains_any(module, {"bias", "norm", ".gate.", ".router."})) {
      plan.notes.push_back("experts such as " + quote(tensor.name) + " stay floats");
      return;
    }
  }
}

/// Why transformers' own loader would misread the output. Empty if it would not.
std::string trouble_in_transformers(const Store& store, const Survey& survey,
                                    const ConversionPlan& plan, Format format) {
  if (plan.gpt_oss) return "";
  if (format == Format::mxfp8_e5m2) return "compressed-tensors defines MXFP8 with E4M3 only";
  const auto is_stack = [](const Conversion& it) {
    return it.weights && it.weights->shape.rank == 3;
  };
  if (std::ranges::any_of(plan.tensors, is_stack))
    return "it has no quantized form of stacked experts";
  if (survey.unpacked_experts) return "in a quantized model it takes only mxfp4 experts";
  const std::string& type = store.config.outer_model_type;
  if (type.empty() || transformers_finds_quantized(type, !survey.routed && !plan.has_towers))
    return "";
  return "it is not known to find the quantized weights of the model type " + quote(type);
}

}  // namespace

ConversionPlan plan_conversion(const Store& store, const QuantizeCheckpointOptions& options) {
  check_options(options);
  if (store.gguf) fail("quantize: the input must be safetensors, not GGUF");
  refuse_quantized(store);
  const Survey survey = survey_layers(store, options);
  ConversionPlan plan;
  plan.gpt_oss = survey.gpt_oss && options.format == Format::mxfp4;
  plan.has_towers = store.config.outer_model_type != store.config.model_type ||
                    !store.config.towers[1].all.empty() || !store.config.towers[2].all.empty();

  // transformers unpacks weights when the whole model is first called, but may run a tower before.
  const bool float_towers =
      plan.has_towers && transformers_finds_quantized(store.config.outer_model_type, false);
  bool kept_towers = false;
  std::int64_t ragged = 0;
  std::int64_t chosen = 0;
  for (const auto& entry : store.tensors) {
    const StoredTensor& tensor = entry.second;
    const std::string module(module_of(tensor.name));
    std::optional<StoredWeights> weights;
    if (!is_kept(tensor, options)) weights = linear_weights(store, tensor, survey, plan.gpt_oss);
    if (weights && float_towers && tower_of(module) != Tower::language) {
      weights.reset();
      kept_towers = true;
    }
    if (weights && has_whole_groups(*weights, options)) {
      plan.tensors.push_back(
          {&tensor, weights, quantized_modules(*weights, survey, options, plan.gpt_oss)});
      ++chosen;
      continue;
    }
    if (weights) ++ragged;
    plan.tensors.push_back({&tensor});
    if (survey.stacks.contains(&tensor) || (tensor.shape.size() == 2 && module != tensor.name)) {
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
  if (kept_towers) {
    plan.notes.emplace_back("the vision and audio towers stay floats, as transformers needs them");
  }
  note_unused_keeps(store, options, plan);
  note_float_experts(options, plan);
  const std::string trouble = trouble_in_transformers(store, survey, plan, options.format);
  plan.tilefold_only = !trouble.empty();
  if (plan.tilefold_only) {
    // gpt-oss alone has a layout of its own to offer instead.
    if (survey.gpt_oss && !options.tilefold_only) {
      fail("quantize: transformers can load gpt-oss's experts as mxfp4, but not as ",
           options.format,
           ": choose mxfp4, or ask for a checkpoint for Tilefold alone (--tilefold-only)");
    }
    plan.notes.push_back(
        "the output is for Tilefold alone, and makes transformers' own loader stop: " + trouble);
  }
  return plan;
}

}  // namespace tilefold::detail
