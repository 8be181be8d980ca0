#include "checkpoint/config_quantization.hpp"

#include <algorithm>

#include "tilefold/matmul.hpp"

namespace tilefold::detail {
namespace {

/// A value within a statement, which can say where it stands.
class Term {
 public:
  Term(const Statements& statements, const std::string& key) : path_(key) {
    if (const auto found = statements.find(key); found != statements.end()) {
      value_ = found->second.value;
      place_ = found->second.place;
    }
  }

  const Json& json() const { return *value_; }
  bool is_given() const { return !says_nothing(*value_); }
  Term operator[](const std::string& key) const { return {*this, key, member(*value_, key)}; }

  /// The members of an object, or the elements of a list.
  std::vector<Term> parts() const {
    if (is_given() && value_->is_primitive()) fail_type("a list or an object");
    std::vector<Term> all;
    for (const auto& item : value_->items()) all.push_back({*this, item.key(), item.value()});
    return all;
  }

  /// Throws unless each key of the object is in one of the lists.
  void check_keys(std::string_view known, std::string_view more = {}) const {
    if (!is_given()) return;
    if (!value_->is_object()) fail_type("an object");
    for (const auto& item : value_->items()) {
      if (!has_word(known, item.key()) && !has_word(more, item.key()) &&
          !says_nothing(item.value())) {
        fail_unknown_key(path_ + '.' + item.key(), place_);
      }
    }
  }

  /// Text in lower case, which is one of `choices`. Empty if it is not given.
  std::string word(std::string_view choices) const {
    if (!is_given()) return "";
    if (!value_->is_string()) fail_type("a string");
    std::string text = lower_case(value_->get<std::string>());
    if (!text.empty() && !has_word(choices, text)) refuse();
    return text;
  }

  bool flag(bool otherwise) const {
    if (!is_given()) return otherwise;
    if (!value_->is_boolean() && *value_ != 0 && *value_ != 1) fail_type("true or false");
    return *value_ == true || *value_ == 1;
  }

  /// A number from 1 to `max_k`. Any other means no limit, and gives 0.
  std::int64_t size(std::int64_t otherwise = 0) const {
    if (!is_given()) return otherwise;
    if (!value_->is_number()) fail_type("a number");
    const auto number = value_->get<double>();
    return number >= 1 && number <= max_k ? static_cast<std::int64_t>(number) : 0;
  }

  ScaleBlock block() const {
    if (!value_->is_array() || value_->size() != 2) fail_type("two numbers");
    const std::vector<Term> sizes = parts();
    return {sizes[0].size(), sizes[1].size()};
  }

  [[noreturn]] void refuse(std::string_view meaning = {}) const {
    fail("unsupported quantization scheme: ", printable(path_), " is ", quote_json(*value_), " in ",
         place_, meaning.empty() ? "" : ", which means ", meaning);
  }

 private:
  Term(const Term& parent, const std::string& key, const Json& value)
      : value_(&value), path_(parent.path_ + '.' + key), place_(parent.place_) {}

  [[noreturn]] void fail_type(const char* expected) const {
    fail(place_, ": ", printable(path_), " must be ", expected, ", not ", quote_json(*value_));
  }

  const Json* value_ = &member({}, "");
  std::string path_;
  std::string place_;
};

// compressed-tensors, and ModelOpt, which borrows its groups

void check_arguments(const Term& arguments) {
  arguments.check_keys(
      "num_bits type symmetric group_size strategy block_structure actorder dynamic scale_dtype "
      "zp_dtype observer observer_kwargs");
}

void check_group(const Term& group) {
  group.check_keys("targets weights input_activations output_activations format");
  for (const char* key : {"weights", "input_activations", "output_activations"}) {
    check_arguments(group[key]);
  }
}

void check_compressor(const Term& format) {
  if (format.json() == "mxfp6-pack-quantized") format.refuse("MXFP6");
  format.word(
      "dense int-quantized float-quantized naive-quantized pack-quantized mixed-precision "
      "nvfp4-pack-quantized mxfp4-pack-quantized mxfp8-quantized");
}

void read_weight_arguments(const Term& weights, Config& config) {
  const std::string strategy = weights["strategy"].word("tensor channel group block tensor_group");
  if (const std::int64_t size = weights["group_size"].size()) {
    config.scale_blocks.insert({1, size});
  } else if (weights["block_structure"].is_given()) {
    config.scale_blocks.insert(weights["block_structure"].block());
  } else {
    if (strategy != "tensor") config.scale_blocks.insert({1, 0});
    if (strategy != "channel") config.scale_blocks.insert({0, 0});
  }
  const std::string type = weights["type"].word("int float");
  const std::int64_t bits = weights["num_bits"].size();
  if (type == "int") config.integers.insert({bits, weights["symmetric"].flag(true)});
  if (type == "float" && bits == 6) weights["num_bits"].refuse("MXFP6");
  if (type == "float") config.float_bits.insert(bits);
}

void read_compressed_tensors(const Statements& statements, Config& config) {
  check_compressor({statements, "format"});
  const std::vector<Term> groups = Term(statements, "config_groups").parts();
  for (const Term& group : groups) {
    if (group.json().is_array()) continue;  // The group's name is a preset, and these are targets.
    check_group(group);
    check_compressor(group["format"]);
    if (!group["weights"].is_given()) continue;
    read_weight_arguments(group["weights"], config);
    const Term order = group["weights"]["actorder"];
    const bool scatters =
        order.json().is_string()
            ? is_one_of(order.word("group dynamic weight static"), {"group", "dynamic"})
            : order.flag(false);
    // With several groups, only a module's own tensors tell which one it is in.
    config.activation_order = scatters && groups.size() == 1;
  }
  check_arguments({statements, "kv_cache_scheme"});
  const Term sparsity(statements, "sparsity_config");
  sparsity.check_keys(
      "format targets ignore global_sparsity sparsity_structure registry_requires_subclass");
  sparsity["format"].word("dense");
  Term(statements, "moe_sparsity_config")["method"].word("prune");
  if (const Term transforms(statements, "transform_config"); transforms.is_given()) {
    transforms.refuse("rotations");
  }
  config.scale_rule = ScaleRule::even;
}

void read_modelopt(const Statements& statements, Config& /*config*/) {
  constexpr std::string_view algorithms =
      "fp8 fp8_per_channel_per_token fp8_pb_wo mxfp8 nvfp4 w4a16_nvfp4 w8a16 mixed_precision";
  Term(statements, "quant_algo").word(algorithms);
  for (const Term& layer : Term(statements, "quantized_layers").parts()) {
    layer["quant_algo"].word(algorithms);
    layer.check_keys("quant_algo group_size");
  }
  for (const Term& group : Term(statements, "config_groups").parts()) check_group(group);
  for (const char* key : {"has_zero_point", "pre_quant_scale"}) {
    if (const Term term(statements, key); term.flag(false)) term.refuse();
  }
}

// Quark

/// Reads one stage of a matrix's quantization.
void read_quark_stage(const Term& stage, Config& config) {
  const std::string type =
      stage["dtype"].word("int4 uint4 int8 fp8_e4m3 fp8_e5m2 fp4 bfloat16 float16");
  stage["scale_format"].word("e8m0 e4m3 float32");
  stage["zero_point_type"].word("int32");
  const std::string scheme = stage["qscheme"].word("per_tensor per_channel per_group per_block");
  const Term axis = stage["ch_axis"];
  if (scheme == "per_tensor") config.scale_blocks.insert({0, 0});
  if (scheme == "per_block") config.scale_blocks.insert(stage["block_size"].block());
  if (scheme == "per_channel") {
    if (axis.is_given() && axis.json() != 0 && axis.json() != -2) {
      axis.refuse("a scale for each input");
    }
    config.scale_blocks.insert({1, 0});
  }
  if (scheme == "per_group") {
    if (axis.is_given() && axis.json() != 1 && axis.json() != -1) axis.refuse("groups of outputs");
    config.scale_blocks.insert({1, stage["group_size"].size()});
  }
  if (type.starts_with("fp")) config.float_bits.insert(type == "fp4" ? 4 : 8);
  if (!contains(type, "int")) return;
  config.integers.insert({type == "int8" ? 8 : 4, stage["symmetric"].flag(true)});
  if (type != "int8") config.signed_codes.insert(type == "int4");
}

/// A tensor is quantized in one stage, or in a list of them.
std::vector<Term> quark_stages(const Term& tensor) {
  if (!tensor.is_given()) return {};
  std::vector<Term> stages = tensor.json().is_array() ? tensor.parts() : std::vector{tensor};
  for (const Term& stage : stages) {
    stage.check_keys(
        "dtype is_dynamic qscheme ch_axis group_size block_size symmetric round_method scale_type "
        "zero_point_type scale_format scale_calculation_mode mx_element_dtype observer_cls "
        "is_scale_quant enable_buffer_reuse max_input_numel");
  }
  return stages;
}

void read_quark_layer(const Term& layer, Config& config) {
  layer.check_keys("weight bias input_tensors output_tensors target_device");
  if (layer["bias"].is_given()) layer["bias"].refuse("quantized biases");
  quark_stages(layer["input_tensors"]);
  quark_stages(layer["output_tensors"]);
  const std::vector<Term> stages = quark_stages(layer["weight"]);
  if (stages.size() > 1) {
    // The second stage quantizes NVFP4's scales, or takes FP8 with one scale on to int4.
    const bool of_scales = stages[1]["is_scale_quant"].flag(false);
    const Term& whole = stages[of_scales ? 1 : 0];
    const Term& codes = stages[of_scales ? 0 : 1];
    if (stages.size() > 2) layer["weight"].refuse("more than two stages");
    whole["dtype"].word("fp8_e4m3");
    whole["qscheme"].word("per_tensor");
    codes["dtype"].word(of_scales ? "fp4" : "int4 uint4");
  }
  for (const Term& stage : stages) read_quark_stage(stage, config);
}

/// Quark adds this to the settings of AWQ and FP8 too, when it writes those.
void read_quark_export(const Statements& statements, Config& config) {
  const Term settings(statements, "export");
  settings.check_keys("weight_format pack_method weight_merge_groups kv_cache_group min_kv_scale");
  settings["weight_format"].word("real_quantized");
  config.reordered_words = Term(statements, "pack_method").word("order reorder") != "order";
}

void read_quark(const Statements& statements, Config& config) {
  read_quark_export(statements, config);
  read_quark_layer({statements, "global_quant_config"}, config);
  for (const char* key :
       {"layer_quant_config", "layer_type_quant_config", "kv_cache_quant_config"}) {
    for (const Term& layer : Term(statements, key).parts()) read_quark_layer(layer, config);
  }
  // These algorithms leave ordinary weights behind, unless a rotation is left for run time.
  const Term algorithms(statements, "algo_config");
  for (const Term& algorithm :
       algorithms.json().is_object() ? std::vector{algorithms} : algorithms.parts()) {
    algorithm["name"].word(
        "awq gptq gptaq qronos autoround smooth autosmoothquant rotation quarot");
    for (const char* key : {"r3", "r4", "online_r1_rotation", "online-had"}) {
      if (algorithm[key].flag(false)) algorithm[key].refuse("rotated inputs");
    }
  }
  config.scale_rule = ScaleRule::even;
}

// GPTQ, AWQ and AutoRound

constexpr std::string_view calibration_keys =
    // GPTQModel, AutoGPTQ, AutoAWQ and transformers
    "act_group_aware activation batch_size block_name_to_quantize cache_block_outputs "
    "damp_auto_increment damp_percent dataset disable_exllama do_fuse exllama_config "
    "fuse_max_seq_len hyb_act lm_head max_input_length meta model_file_base_name "
    "model_name_or_path model_seqlen module_name_preceding_first_block "
    "modules_in_block_to_quantize "
    "modules_to_fuse modules_to_not_convert mse pack_dtype pad_token_id static_groups tokenizer "
    "true_sequential use_cuda_fp16 use_exllama "
    // AutoRound
    "act_bits act_data_type act_dynamic act_group_size act_sym amp autoround_version "
    "enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input "
    "gradient_accumulate_steps iters low_gpu_mem_usage lr minmax_lr model_free nsamples provider "
    "quant_block_list scale_dtype seqlen static_attention_dtype static_attention_granularity "
    "static_kv_dtype static_kv_granularity to_quant_block_names train_bs use_quant_input";

void read_word_settings(const Statements& statements, Config& config) {
  const bool awq = config.layout == Layout::awq;
  const Term bits(statements, "bits");
  const Term group(statements, "group_size");
  const bool symmetric =
      awq ? !Term(statements, "zero_point").flag(true) : Term(statements, "sym").flag(true);
  Term(statements, "data_type").word("int");
  config.integers.insert({bits.size(4), symmetric});
  config.scale_blocks.insert({1, group.size(128)});
  config.activation_order = Term(statements, "desc_act").flag(false);

  // GPTQModel and AutoRound give some modules other settings.
  for (const char* key : {"dynamic", "extra_config"}) {
    for (const Term& own : Term(statements, key).parts()) {
      if (own.json() == false) continue;
      own.check_keys("bits group_size sym desc_act data_type", calibration_keys);
      const std::int64_t own_bits = own["bits"].size(bits.size(4));
      if (own_bits >= 16) continue;
      own["data_type"].word("int");
      config.integers.insert({own_bits, own["sym"].flag(symmetric)});
      config.scale_blocks.insert({1, own["group_size"].size(group.size(128))});
    }
  }
  const Term backend(statements, "backend");
  if (backend.json() == "llm-awq") backend.refuse("another layout");
  if (const Term marlin(statements, "is_marlin_format"); marlin.flag(false))
    marlin.refuse("Marlin");
}

void read_gptq(const Statements& statements, Config& config) {
  config.layout = Layout::gptq;
  config.zero_points_less_one = Term(statements, "format").word("gptq gptq_v2") != "gptq_v2";
  read_word_settings(statements, config);
}

void read_awq(const Statements& statements, Config& config) {
  config.layout = Layout::awq;
  Term(statements, "format").word("gemm");
  read_word_settings(statements, config);
  read_quark_export(statements, config);
  // Quark's codes may be signed, and other tools' never are, under the same settings.
  if (statements.contains("pack_method") || !Term(statements, "zero_point").flag(true)) {
    config.signed_codes = {false, true};
  }
}

void read_auto_round(const Statements& statements, Config& config) {
  // Early versions name the packing as their back end.
  const Term backend(statements, "backend");
  const bool early = !statements.contains("packing_format") && backend.json() != "auto";
  const std::string packing =
      (early ? backend : Term(statements, "packing_format"))
          .word(
              "auto auto_round auto_round:auto_gptq auto_round:gptq auto_round:gptqmodel "
              "auto_round:auto_awq auto_round:awq");
  config.layout = contains(packing, "awq") ? Layout::awq : Layout::gptq;
  config.zero_points_less_one =
      config.layout == Layout::gptq && !is_one_of(packing, {"auto_round", "auto_round:gptqmodel"});
  read_word_settings(statements, config);
}

// Schemes whose tensors say nearly everything

void read_fp8(const Statements& statements, Config& config) {
  if (const Term block(statements, "weight_block_size"); block.is_given()) {
    config.scale_blocks.insert(block.block());
  }
  Term(statements, "fmt").word("e4m3 e5m2");
  Term(statements, "scale_fmt").word("float float32 ue8m0");
  Term(statements, "expert_dtype").word("fp8 fp4");
  Term(statements, "store_dtype").word("fp8 mxfp4");
  read_quark_export(statements, config);
}

void read_modelslim(const Statements& statements, Config& config) {
  for (const auto& [key, statement] : statements) {
    if (contains(key, ".") && statement.value->is_string()) {
      config.tensor_schemes.emplace(key, statement.value->get<std::string>());
    }
  }
  if (const Term rotated(statements, "is_rot_used"); rotated.flag(false))
    rotated.refuse("rotations");
}

constexpr Tool tools[] = {
    {"compressed-tensors compressed_tensors sparseml",
     "config_groups format kv_cache_scheme sparsity_config moe_sparsity_config transform_config",
     "ignore quantization_status global_compression_ratio version producer run_compressed "
     "dequantize use_optimized_inference",
     read_compressed_tensors},
    {"modelopt modelopt_fp4 modelopt_fp8 modelopt_mixed modelopt_mxfp8",
     "quant_algo quantized_layers config_groups group_size has_zero_point pre_quant_scale",
     "ignore exclude_modules producer kv_cache_scheme kv_cache_quant_algo "
     "kv_cache_quantized_layers kv_cache_schema_version kv_cache_deployment_supported",
     read_modelopt},
    {"quark",
     "global_quant_config layer_quant_config layer_type_quant_config kv_cache_quant_config "
     "algo_config export pack_method",
     "exclude softmax_quant_spec kv_cache_post_rope quant_mode version", read_quark},
    {"gptq",
     "bits group_size sym desc_act format dynamic extra_config data_type backend is_marlin_format",
     calibration_keys, read_gptq},
    // transformers writes `sym` for AWQ too, whatever `zero_point` says.
    {"awq",
     "bits group_size zero_point sym desc_act format dynamic extra_config data_type backend export "
     "pack_method",
     calibration_keys, read_awq},
    {"auto-round auto_round intel/auto-round",
     "bits group_size sym packing_format extra_config data_type backend", calibration_keys,
     read_auto_round},
    {"fp8 mxfp8", "weight_block_size fmt scale_fmt expert_dtype store_dtype export pack_method",
     "activation_scheme kv_cache_scheme ignored_layers modules_to_not_convert modules_to_convert "
     "dequantize weight_per_tensor act_per_tensor",
     read_fp8},
    {"mxfp4", "", "modules_to_not_convert dequantize producer", [](const Statements&, Config&) {}},
    // Its other keys are the names of tensors.
    {"msmodelslim ascend", "is_rot_used",
     "model_quant_type version group_size metadata kv_cache_type kv_quant_type fa_quant_type "
     "reduce_quant_type",
     read_modelslim},
};

}  // namespace

const Tool* find_tool(std::string_view name) {
  const auto* tool =
      std::ranges::find_if(tools, [&](const Tool& each) { return has_word(each.names, name); });
  return tool == std::end(tools) ? nullptr : tool;
}

void fail_unknown_key(std::string_view key, std::string_view place) {
  fail("unsupported quantization scheme: ", place, " has the key ", quote(key),
       ", whose effect on the weights is not known");
}

}  // namespace tilefold::detail
