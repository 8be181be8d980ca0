#include "checkpoint/conversion.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/layer.hpp"

namespace tilefold::detail {
namespace {

OutputScheme checked_scheme(std::string_view caller, Format format, std::int64_t group) {
  if (!is_quantized(format) || is_blocks(format)) {
    fail(caller, ": the format must be int8, int4, uint4, nvfp4, fp8_e4m3 or an MX format, not ",
         format);
  }
  check_format_options(caller, format, group);
  if (is_int4(format) && group % mx_block != 0) {
    fail(caller, ": group is ", group, ", but ", format, " needs a multiple of ", mx_block);
  }
  return {format, group_or_default(format, group)};
}

ConversionPlan plan_schemes(const QuantizeCheckpointOptions& options) {
  ConversionPlan plan;
  plan.experts = plan.linears = checked_scheme("quantize", options.format, options.group);
  if (options.linear_format) {
    plan.linears =
        checked_scheme("quantize: the linear layers", *options.linear_format, options.linear_group);
  } else if (options.linear_group != 0) {
    fail("quantize: linear_group is ", options.linear_group, ", but there is no linear_format");
  }
  return plan;
}

bool is_kept(const StoredTensor& tensor, const QuantizeCheckpointOptions& options) {
  return std::ranges::any_of(options.keep,
                             [&](const std::string& part) { return contains(tensor.name, part); });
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
  /// Whether any expert has modules of its own, and whether any such expert is to stay floats.
  bool separate_experts = false;
  bool float_experts = false;
  /// Whether any layer is to keep just one of its two stacks.
  bool half_kept = false;
};

/// compressed-tensors unpacks 4-bit matrices, but no stack of them.
bool needs_unstacking(const Matrices& layer, const Block& block, const OutputScheme& scheme,
                      const QuantizeCheckpointOptions& options) {
  const auto is_quantized_stack = [&](const StoredWeights& weights) {
    return weights.shape.rank == 3 && !is_kept(*weights.data, options) &&
           scheme.fits(weights.shape.columns);
  };
  return has_nibbles(scheme.format) && block.naming->gate.empty() && layer.gated == Gated::halves &&
         layer.knows_rows && !layer.gate_up.has_bias() && !layer.down.has_bias() &&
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

/// Whether just one of a layer's two stacks is kept. A quantized stack is written as `[E, N, K]`
/// and a kept one as it lies, so this throws if readers could no longer tell how the kept one lies.
bool keeps_one_stack(const Site& site, const Matrices& layer,
                     const QuantizeCheckpointOptions& options) {
  const StoredWeights& gate_up = layer.gate_up.first();
  const StoredWeights& down = layer.down.first();
  const bool keeps_down = is_kept(*down.data, options);
  if (down.shape.rank != 3 || keeps_down == is_kept(*gate_up.data, options)) return false;
  const StoredWeights& kept = keeps_down ? down : gate_up;
  if (kept.shape.rows == kept.shape.columns && kept.transposed != site.turns_stacks()) {
    fail("quantize: ", quote(kept.data->name), " is square, so only ",
         quote((keeps_down ? gate_up : down).data->name),
         " shows whether it is transposed: keep both or neither");
  }
  return true;
}

void survey_experts(const Store& store, const LayerBlocks& blocks, const OutputScheme& scheme,
                    const QuantizeCheckpointOptions& options, Survey& survey) {
  survey.routed = true;
  Site site(store, blocks, blocks.main);
  std::optional<Matrices> found;
  if (site.architecture.other_experts.empty()) {
    const Layer checked = resolve_layer(store, blocks, blocks.main, ActivationKind::none);
    found = {checked.gate_up, checked.down, checked.gated, checked.knows_rows};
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
      survey.separate_experts |= weights.shape.rank == 2;
      survey.float_experts |= weights.shape.rank == 2 && (is_kept(*weights.data, options) ||
                                                          !scheme.fits(weights.shape.columns));
    }
  }
  survey.half_kept |= keeps_one_stack(site, layer, options);
  if (needs_unstacking(layer, blocks.main, scheme, options)) {
    const std::string prefix = blocks.main.prefix + "experts.";
    survey.separate_experts = true;
    survey.unstacked[layer.gate_up.first().data] = {prefix, {"gate_proj", "up_proj"}};
    survey.unstacked[layer.down.first().data] = {prefix, {"down_proj"}};
  }
  survey.gpt_oss |= site.architecture.interleaved && layer.down.first().shape.rank == 3;
}

Survey survey_layers(const Store& store, const OutputScheme& scheme,
                     const QuantizeCheckpointOptions& options) {
  Survey survey;
  for (const Stack& stack : find_stacks(store)) {
    for (const auto& [number, blocks] : stack.layers) {
      if (blocks.main.routed) {
        survey_experts(store, blocks, scheme, options, survey);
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

std::vector<QuantizedModule> quantized_modules(const StoredWeights& weights, const Survey& survey,
                                               const OutputScheme& scheme, bool gpt_oss) {
  const std::string module(module_of(weights.data->name));
  const std::string& dtype = weights.data->dtype;
  const auto found = survey.unstacked.find(weights.data);
  if (found == survey.unstacked.end()) {
    return {gpt_oss ? gpt_oss_module(module, weights.shape)
                    : compressed_tensors_module(module, weights.shape, scheme, dtype)};
  }
  const auto& [prefix, leaves] = found->second;
  const Shape shape = {weights.shape.rows / std::ssize(leaves), weights.shape.columns};
  std::vector<QuantizedModule> modules;
  for (std::int64_t expert = 0; expert < weights.shape.matrices; ++expert) {
    for (const char* leaf : leaves) {
      modules.push_back(compressed_tensors_module(prefix + std::to_string(expert) + '.' + leaf,
                                                  shape, scheme, dtype));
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

/// `counts` has the number of such tensors for each size of group.
std::string ragged_note(const std::map<std::int64_t, std::int64_t>& counts) {
  std::string note;
  for (const auto& [span, count] : counts) {
    note += (note.empty() ? "" : "; ") + std::to_string(count) +
            " tensors stay floats, because their rows are not whole groups of " +
            std::to_string(span);
  }
  return note;
}

/// Why transformers' own loader would misread the output. Empty if it would not.
std::string trouble_in_transformers(const Store& store, const Survey& survey,
                                    const ConversionPlan& plan) {
  if (plan.gpt_oss) return survey.half_kept ? "it takes both stacks of experts in one format" : "";
  if (plan.experts.format == Format::mxfp8_e5m2 || plan.linears.format == Format::mxfp8_e5m2) {
    return "compressed-tensors defines MXFP8 with E4M3 only";
  }
  const auto is_stack = [](const Conversion& it) {
    return it.weights && it.weights->shape.rank == 3;
  };
  if (std::ranges::any_of(plan.tensors, is_stack))
    return "it has no quantized form of stacked experts";
  const bool unpacks = plan.experts.format == Format::mxfp4 || plan.experts.format == Format::int4;
  if (survey.float_experts || (survey.separate_experts && !unpacks)) {
    return "in a quantized model it takes only mxfp4 and int4 experts";
  }
  const std::string& type = store.config.outer_model_type;
  if (type.empty() || transformers_finds_quantized(type, !survey.routed && !plan.has_towers))
    return "";
  return "it is not known to find the quantized weights of the model type " + quote(type);
}

}  // namespace

bool has_expert_name(std::string_view module) {
  return module.starts_with("experts.") || contains(module, ".experts.");
}

ConversionPlan plan_conversion(const Store& store, const QuantizeCheckpointOptions& options) {
  ConversionPlan plan = plan_schemes(options);
  if (store.gguf) fail("quantize: the input must be safetensors, not GGUF");
  if (!store.config.refusal.empty()) fail("quantize: ", store.config.refusal);
  refuse_quantized(store);
  const Survey survey = survey_layers(store, plan.experts, options);
  plan.gpt_oss = survey.gpt_oss && options.format == Format::mxfp4 && !options.linear_format;
  plan.has_towers = store.config.outer_model_type != store.config.model_type ||
                    !store.config.towers[1].all.empty() || !store.config.towers[2].all.empty();

  // transformers unpacks weights when the whole model is first called, but may run a tower before.
  const bool float_towers =
      plan.has_towers && transformers_finds_quantized(store.config.outer_model_type, false);
  bool kept_towers = false;
  std::map<std::int64_t, std::int64_t> ragged;
  bool any_expert = false;
  bool any_linear = false;
  for (const auto& entry : store.tensors) {
    const StoredTensor& tensor = entry.second;
    const std::string module(module_of(tensor.name));
    std::optional<StoredWeights> weights;
    if (!is_kept(tensor, options)) weights = linear_weights(store, tensor, survey, plan.gpt_oss);
    if (weights && float_towers && tower_of(module) != Tower::language) {
      weights.reset();
      kept_towers = true;
    }
    const bool expert = survey.stacks.contains(&tensor) || has_expert_name(module);
    const OutputScheme scheme = expert ? plan.experts : plan.linears;
    if (weights && scheme.fits(weights->shape.columns)) {
      plan.tensors.push_back(
          {&tensor, weights, quantized_modules(*weights, survey, scheme, plan.gpt_oss), scheme});
      (expert ? any_expert : any_linear) = true;
      continue;
    }
    if (weights) ++ragged[scheme.span()];
    plan.tensors.push_back({&tensor});
    if (survey.stacks.contains(&tensor) || (tensor.shape.size() == 2 && module != tensor.name)) {
      plan.float_modules.push_back(module);
    }
  }

  if (!any_expert && !any_linear) {
    fail("quantize: there is nothing to quantize: ",
         ragged.empty() ? "no float feed-forward or attention weights were found"
                        : ragged_note(ragged));
  }
  if (!ragged.empty()) plan.notes.push_back(ragged_note(ragged));
  if (!any_expert && plan.experts != plan.linears) {
    plan.notes.emplace_back(
        "no routed expert was quantized, so every tensor has the linear format");
    plan.experts = plan.linears;
  }
  if (!any_linear) plan.linears = plan.experts;
  if (kept_towers) {
    plan.notes.emplace_back("the vision and audio towers stay floats, as transformers needs them");
  }
  note_unused_keeps(store, options, plan);
  note_float_experts(options, plan);
  const std::string trouble = trouble_in_transformers(store, survey, plan);
  plan.tilefold_only = !trouble.empty();
  if (plan.tilefold_only) {
    // gpt-oss alone has a layout of its own to offer instead.
    if (survey.gpt_oss && !options.tilefold_only) {
      constexpr const char* otherwise =
          ", or ask for a checkpoint for Tilefold alone (--tilefold-only)";
      if (plan.gpt_oss) {
        fail("quantize: transformers cannot load gpt-oss with only one of gate_up_proj and ",
             "down_proj quantized: keep both or neither", otherwise);
      }
      if (options.format == Format::mxfp4) {
        fail("quantize: transformers can load gpt-oss with mxfp4 experts only if the other layers ",
             "are floats: give no linear format", otherwise);
      }
      fail("quantize: transformers can load gpt-oss's experts as mxfp4, but not as ",
           options.format, ": choose mxfp4", otherwise);
    }
    plan.notes.push_back(
        "the output is for Tilefold alone, and makes transformers' own loader stop: " + trouble);
  }
  return plan;
}

}  // namespace tilefold::detail
