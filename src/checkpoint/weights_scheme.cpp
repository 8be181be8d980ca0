// Chooses the reader for a module's weights, and refuses the schemes that would be misread.
#include <algorithm>

#include "checkpoint/scheme.hpp"

namespace tilefold::detail {
namespace {

/// What another engine rounds the module's input or output with, or the attention cache after it.
constexpr std::string_view activation_suffixes[] = {
    ".input_scale",    "_input_scale",      ".input_global_scale", ".input_zero_point",
    ".input_scale_ub", ".activation_scale", "_activation_scale",   ".input_scale_2"};
constexpr std::string_view cache_suffixes[] = {
    ".output_scale", ".output_zero_point", ".k_scale", ".v_scale", ".k_bias", ".v_bias"};

/// A tensor beside the weights that gives their scheme away.
struct Telltale {
  std::string_view suffix;
  std::string_view scheme;
};

constexpr Telltale telltales[] = {
    {".weight.absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
    {".biases", "MLX affine quantization"},
    {".bitmask", "a sparse bitmask"},
    {".input_rotation", "rotated inputs (input_rotation)"},
    {".pre_quant_scale", "smoothed inputs (pre_quant_scale)"},
};

void refuse_by_settings(const StoredModule& module) {
  const Config& config = module.config;
  if (!config.refusal.empty()) fail(config.refusal);
  const auto stated = config.tensor_schemes.find(module.data.name);
  if (stated != config.tensor_schemes.end() &&
      !is_one_of(lower_case(stated->second), {"float", "w8a8_dynamic", "w8a16"})) {
    module.refuse("msModelSlim's " + stated->second);
  }
}

/// Bytes can hold any codes, so their type does not tell as much as the settings.
void check_declared(const StoredModule& module, bool declared, const char* codes) {
  if (!declared && !(module.config.integers.empty() && module.config.float_bits.empty())) {
    module.refuse(
        concatenate("tensors like those of ", codes, ", which its settings do not declare"));
  }
}

StoredWeights scaled_weights(StoredModule& module, const StoredTensor& scales) {
  const StoredTensor& data = module.data;
  const bool floats = float_format(scales.dtype).has_value();
  const bool e8m0 = is_one_of(scales.dtype, {"U8", "F8_E8M0"});
  if (data.dtype == "I32" && floats) {
    if (data.name.ends_with(".qweight")) return qweight_weights(module, scales);
    if (data.name.ends_with("_packed")) return packed_weights(module, scales);
    if (module.config.quant_method == "quark") return quark_weights(module, scales);
  }
  if (data.name.ends_with(".qweight") &&
      (data.dtype != "I8" || !has_turned_groups(module.config))) {
    module.refuse("GPTQ or AWQ in words of " + data.dtype);
  }
  take_zero_offsets(module);
  if (data.dtype == "I8" && floats) {
    check_declared(module, !module.config.integers.empty(), "integers");
    return int8_weights(module, scales);
  }
  if (is_one_of(data.dtype, {"F8_E4M3", "F8_E5M2"}) && (floats || e8m0)) {
    return fp8_weights(module, scales);
  }
  if (is_one_of(data.dtype, {"U8", "I8", "F4"}) && !floats) {
    check_declared(module, module.config.float_bits.contains(4), "FP4");
    if (e8m0) return mxfp4_weights(module, scales);
    if (scales.dtype == "F8_E4M3") return nvfp4_weights(module, scales);
  }
  module.refuse(data.dtype + " weights with the scales " + scales.label());
}

StoredWeights choose_reader(StoredModule& module, bool gguf) {
  const StoredTensor& data = module.data;
  const Suffixes suffixes = {".weight_scale", ".weight_scale_inv", ".scale",
                             ".scales",       "_scales",           "_scale",
                             "_scale_inv",    "_weight_scale"};
  // GGUF's blocks hold their scales, so a tensor of such a name is something else there.
  if (const StoredTensor* scales = gguf ? nullptr : module.take(suffixes)) {
    return scaled_weights(module, *scales);
  }
  if (const std::optional<Format> format = float_format(data.dtype)) {
    take_zero_offsets(module);
    return module.weights(*format, shape_of(data, data.shape), 0, {});
  }
  if (gguf) return gguf_weights(module);
  if (data.dtype == "F64") fail(data.label(), " is float64, which is not supported");
  if (data.name.ends_with(".qweight")) module.fail_missing("scales are", {".scales"});
  if (module.config.quant_method == "fp8") module.fail_missing("scales are", {".weight_scale_inv"});
  module.fail_missing("scales are", suffixes);
}

void find_ignored(const Store& store, const std::string& module, StoredWeights& weights) {
  for (const std::string_view suffix : cache_suffixes) {
    weights.ignored.push_back(store.find(module + std::string(suffix)));
  }
  // Beside plain floats, or with a value for each column, it may be a part of the model itself.
  const bool quantized = is_quantized(weights.format) || !store.config.quant_method.empty();
  for (const std::string_view suffix : activation_suffixes) {
    const StoredTensor* tensor = store.find(module + std::string(suffix));
    if (tensor != nullptr && quantized && tensor->elements() <= weights.shape.matrices) {
      weights.ignored.push_back(tensor);
    }
  }
  std::erase(weights.ignored, nullptr);
}

}  // namespace

StoredWeights find_weights(const Store& store, const std::string& module) {
  const StoredTensor* data = store.find(module, weight_suffixes);
  if (data == nullptr) fail("the weights of ", quote(module), " are missing from the checkpoint");
  StoredModule stored(store, module, *data);
  for (const Telltale& telltale : telltales) {
    if (stored.take({telltale.suffix}) != nullptr) stored.refuse(telltale.scheme);
  }
  refuse_by_settings(stored);
  StoredWeights weights = choose_reader(stored, store.gguf);
  // Where the reader has not asked for it, the tensor that holds the unpacked shape says nothing
  // new.
  const StoredTensor* sizes = store.find(module + ".weight_shape");
  if (sizes != nullptr && !weights.has(sizes)) weights.tensors.push_back(sizes);
  find_ignored(store, module, weights);
  return weights;
}

StoredWeights find_weights_alone(const Store& store, const std::string& module) {
  StoredWeights weights = find_weights(store, module);
  for (const auto& [name, tensor] : store.under(module + '.')) {
    const std::string_view leaf = std::string_view(name).substr(module.size() + 1);
    // A name with more parts belongs to a module inside this one.
    if (leaf != "bias" && !contains(leaf, ".") && !weights.has(&tensor)) {
      fail(quote(module), " has the tensor ", tensor.label(), ", whose part in it is not known");
    }
  }
  return weights;
}

}  // namespace tilefold::detail
