// Tells the scheme of a module's weights, and refuses those that would be misread.
#include <algorithm>

#include "checkpoint/weights.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::detail {
namespace {

constexpr std::string_view scale_suffixes[] = {
    ".weight_scale", ".weight_scale_inv", ".scale", ".scales", "_scales", "_scale", "_scale_inv"};
constexpr std::string_view zero_point_suffixes[] = {".weight_zero_point", ".weight_offset"};
/// The unpacked shape, and the scales of an attention cache that is quantized after the module.
constexpr std::string_view harmless_suffixes[] = {".weight_shape", ".k_scale", ".v_scale",
                                                  ".output_scale"};

/// A tensor beside the weights that gives their scheme away.
struct Telltale {
  std::string_view suffix;
  std::string_view scheme;
};

constexpr Telltale telltales[] = {
    {".g_idx", "GPTQ"},
    {".qweight", "GPTQ or AWQ"},
    {".weight_global_scale", "NVFP4"},
    {".weight_scale_2", "NVFP4"},
    {".weight.absmax", "bitsandbytes"},
    {".SCB", "bitsandbytes"},
    {".biases", "MLX affine quantization"},
    {".bitmask", "a sparse bitmask"},
    {".weight_g_idx", "reordered groups (weight_g_idx)"},
    {".input_rotation", "rotated inputs (input_rotation)"},
    {".pre_quant_scale", "smoothed inputs (pre_quant_scale)"},
};

[[noreturn]] void refuse(const std::string& module, std::string_view scheme) {
  fail("unsupported quantization scheme: ", quote(module), " uses ", printable(scheme));
}

bool all_zero(const StoredTensor& tensor) {
  if (!float_format(tensor.dtype)) {
    return std::ranges::all_of(tensor.bytes, [](std::byte byte) { return byte == std::byte{0}; });
  }
  return std::ranges::all_of(tensor.to_floats().values, [](float value) { return value == 0; });
}

void refuse_by_settings(const Config& config, const std::string& module, const StoredTensor& data) {
  if (!config.unsupported_scheme.empty() && !float_format(data.dtype)) {
    refuse(module, config.unsupported_scheme);
  }
  const auto stated = config.tensor_schemes.find(data.name);
  if (stated != config.tensor_schemes.end() &&
      !is_one_of(stated->second, {"FLOAT", "W8A8_DYNAMIC", "W8A16"})) {
    refuse(module, "msModelSlim's " + stated->second);
  }
}

void refuse_by_companions(const Store& store, const std::string& module) {
  for (const Telltale& telltale : telltales) {
    if (store.find(module + std::string(telltale.suffix)) != nullptr) {
      refuse(module, telltale.scheme);
    }
  }
  if (const StoredTensor* zero_point = store.find(module, zero_point_suffixes)) {
    const bool symmetric = all_zero(*zero_point);
    zero_point->release(zero_point->bytes);
    if (!symmetric) {
      refuse(module, "nonzero zero points (" + zero_point->name.substr(module.size() + 1) + ')');
    }
  }
}

Shape shape_of(const StoredTensor& tensor, const Dimensions& sizes) {
  if (sizes.size() < 2 || sizes.size() > 3 || tensor.elements() == 0) {
    fail(tensor.label(), " is not a matrix of weights, nor a stack of them");
  }
  return sizes.size() == 2 ? Shape{sizes[0], sizes[1]} : Shape{sizes[0], sizes[1], sizes[2]};
}

[[noreturn]] void fail_scale_shape(const StoredWeights& weights) {
  fail("the checkpoint is inconsistent: the scales ", weights.scales->label(), " do not fit the ",
       weights.format, " weights ", weights.data->label());
}

/// Whether the scales have the shape of the weights, but for `per_row` in place of K.
bool has_scales_per_row(const StoredWeights& weights, std::int64_t per_row) {
  Dimensions expected = {weights.shape.rows, per_row};
  if (weights.shape.rank == 3) expected.insert(expected.begin(), weights.shape.matrices);
  if (weights.scales->shape == expected) return true;
  expected.pop_back();
  return per_row == 1 && weights.scales->shape == expected;
}

StoredWeights int8_weights(const Config& config, const StoredTensor& data,
                           const StoredTensor& scales) {
  StoredWeights weights{&data, &scales, Format::int8, shape_of(data, data.shape)};
  if (scales.elements() == weights.shape.matrices || has_scales_per_row(weights, 1)) return weights;
  const std::int64_t k = weights.shape.columns;
  const std::int64_t groups = scales.shape.empty() ? 0 : scales.shape.back();
  if (groups == 0 || !has_scales_per_row(weights, groups)) fail_scale_shape(weights);
  // The last group may be short, and then only the settings can tell the size.
  const auto stated = config.group_sizes.lower_bound(divide_up(k, groups));
  if (stated != config.group_sizes.end() && divide_up(k, *stated) == groups) {
    weights.group = *stated;
  } else if (k % groups == 0) {
    weights.group = k / groups;
  } else {
    fail_scale_shape(weights);
  }
  return weights;
}

StoredWeights mxfp4_weights(const std::string& module, const StoredTensor& data,
                            const StoredTensor& scales) {
  Dimensions sizes = data.shape;
  // gpt-oss gives each block's bytes a dimension of their own.
  if (sizes.size() > 2 && sizes.size() == scales.shape.size() + 1 && sizes.back() == mx_block / 2) {
    sizes.pop_back();
    sizes.back() *= mx_block / 2;
  }
  Shape shape = shape_of(data, sizes);
  if (data.dtype != "F4") shape.columns *= 2;
  if (shape.columns % 2 != 0) fail("the rows of ", data.label(), " are not whole bytes");
  const StoredWeights weights{&data, &scales, Format::mxfp4, shape};
  const auto fits_bits = [&](std::int64_t bits) {
    return has_scales_per_row(weights, divide_up(shape.columns * 4, bits * mx_block));
  };
  if (fits_bits(4)) return weights;
  if (fits_bits(6) && data.dtype == "U8") refuse(module, "MXFP6");
  fail_scale_shape(weights);
}

StoredWeights mxfp8_weights(const std::string& module, const StoredTensor& data,
                            const StoredTensor& scales, bool mx_scales) {
  constexpr std::int64_t block = 128;
  const Format format = data.dtype == "F8_E4M3" ? Format::mxfp8_e4m3 : Format::mxfp8_e5m2;
  const StoredWeights weights{&data, &scales, format, shape_of(data, data.shape)};
  const Shape& shape = weights.shape;
  if (mx_scales && has_scales_per_row(weights, scales_per_row(format, shape.columns))) {
    return weights;
  }
  if (scales.shape.size() == data.shape.size() &&
      scales.elements() ==
          shape.matrices * divide_up(shape.rows, block) * divide_up(shape.columns, block)) {
    refuse(module, "FP8 in 128x128 blocks");
  }
  if (!mx_scales) refuse(module, "FP8 with float scales");
  fail_scale_shape(weights);
}

StoredWeights scaled_weights(const Store& store, const std::string& module,
                             const StoredTensor& data, const StoredTensor& scales) {
  const bool mx_scales = is_one_of(scales.dtype, {"U8", "F8_E8M0"});
  if (data.dtype == "I8" && float_format(scales.dtype)) {
    return int8_weights(store.config, data, scales);
  }
  if (is_one_of(data.dtype, {"U8", "I8", "F4"}) && mx_scales) {
    return mxfp4_weights(module, data, scales);
  }
  if (is_one_of(data.dtype, {"F8_E4M3", "F8_E5M2"})) {
    return mxfp8_weights(module, data, scales, mx_scales);
  }
  if (scales.dtype == "F8_E4M3") refuse(module, "NVFP4");
  if (data.dtype == "I32") {
    std::string name = "integers packed in int32 (pack-quantized";
    for (const std::string& scheme : store.config.integer_schemes) name += ", " + scheme;
    refuse(module, name + ')');
  }
  refuse(module, data.dtype + " weights with " + scales.dtype + " scales");
}

std::string gguf_name(Format format) {
  std::string name(to_string(format == Format::ggml_mxfp4 ? Format::mxfp4 : format));
  for (char& letter : name) {
    if (letter >= 'a' && letter <= 'z') letter = static_cast<char>(letter - 'a' + 'A');
  }
  return name;
}

StoredWeights unscaled_weights(const Store& store, const std::string& module,
                               const StoredTensor& data) {
  if (const std::optional<Format> format = float_format(data.dtype)) {
    return {&data, nullptr, *format, shape_of(data, data.shape)};
  }
  if (!store.gguf) {
    if (data.dtype == "F64") fail(data.label(), " is float64, which is not supported");
    fail(data.label(), " is quantized, but its scales are missing");
  }
  std::string supported;
  for (const Format format : formats()) {
    if (!is_blocks(format)) continue;
    if (data.dtype == gguf_name(format))
      return {&data, nullptr, format, shape_of(data, data.shape)};
    supported += gguf_name(format) + ", ";
  }
  refuse(module, "GGUF's " + data.dtype + "; " + supported + "BF16, F16 and F32 are supported");
}

}  // namespace

StoredWeights find_weights(const Store& store, const std::string& module) {
  const StoredTensor* data = store.find(module, weight_suffixes);
  if (data == nullptr) fail("the weights of ", quote(module), " are missing from the checkpoint");
  refuse_by_settings(store.config, module, *data);
  refuse_by_companions(store, module);
  // GGUF's blocks hold their scales, so a tensor of such a name is something else there.
  const StoredTensor* scales = store.gguf ? nullptr : store.find(module, scale_suffixes);
  const StoredWeights weights = scales == nullptr ? unscaled_weights(store, module, *data)
                                                  : scaled_weights(store, module, *data, *scales);
  if (store.find(module + ".input_scale") != nullptr) {
    refuse(module, "static activation scales (input_scale)");
  }
  return weights;
}

std::vector<const StoredTensor*> tensors_of(const Store& store, const std::string& module,
                                            const StoredWeights& weights) {
  std::vector<const StoredTensor*> tensors = {weights.data, weights.scales,
                                              store.find(module, zero_point_suffixes)};
  for (const auto& [name, tensor] : store.under(module + '.')) {
    const std::string_view suffix = std::string_view(name).substr(module.size());
    if (std::ranges::count(harmless_suffixes, suffix) > 0) tensors.push_back(&tensor);
  }
  std::erase(tensors, nullptr);
  return tensors;
}

StoredWeights find_weights_alone(const Store& store, const std::string& module) {
  const StoredWeights weights = find_weights(store, module);
  const std::vector<const StoredTensor*> known = tensors_of(store, module, weights);
  for (const auto& [name, tensor] : store.under(module + '.')) {
    const std::string_view leaf = std::string_view(name).substr(module.size() + 1);
    // A name with more parts belongs to a module inside this one.
    if (leaf != "bias" && !contains(leaf, ".") && std::ranges::count(known, &tensor) == 0) {
      fail(quote(module), " has the tensor ", tensor.label(), ", whose part in it is not known");
    }
  }
  return weights;
}

}  // namespace tilefold::detail
