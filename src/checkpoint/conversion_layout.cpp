#include "checkpoint/conversion_layout.hpp"

#include "checkpoint/naming.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::detail {
namespace {

/// A tensor with these dimensions for each matrix.
TensorSpec for_each_matrix(const Shape& shape, std::string name, std::string dtype,
                           Dimensions sizes) {
  if (shape.rank == 3) sizes.insert(sizes.begin(), shape.matrices);
  return {std::move(name), std::move(dtype), std::move(sizes)};
}

std::string data_dtype(const OutputScheme& scheme) {
  if (has_nibbles(scheme.format)) return is_int4(scheme.format) ? "I32" : "U8";
  if (scheme.format == Format::int8) return "I8";
  return scheme.format == Format::mxfp8_e5m2 ? "F8_E5M2" : "F8_E4M3";
}

std::string scale_dtype(Format format, const std::string& float_dtype) {
  if (is_mx(format)) return "U8";
  if (format == Format::nvfp4) return "F8_E4M3";
  return format == Format::int8 ? "F32" : float_dtype;
}

}  // namespace

std::vector<TensorSpec> QuantizedModule::specs() const {
  std::vector<TensorSpec> all = {data, scales};
  for (const auto* spec : {&global_scale, &zero_points, &shape}) {
    if (*spec) all.push_back(**spec);
  }
  return all;
}

QuantizedModule compressed_tensors_module(const std::string& module, const Shape& shape,
                                          const OutputScheme& scheme,
                                          const std::string& float_dtype) {
  constexpr std::int64_t word_values = 8;
  const std::string stem = module + ".weight";
  const std::int64_t groups = scales_per_row(scheme.format, shape.columns, scheme.group);
  const std::int64_t width = is_int4(scheme.format)
                                 ? shape.columns / word_values
                                 : elements_per_row(scheme.format, shape.columns);
  QuantizedModule result = {
      for_each_matrix(shape, has_nibbles(scheme.format) ? stem + "_packed" : stem,
                      data_dtype(scheme), {shape.rows, width}),
      for_each_matrix(shape, stem + "_scale", scale_dtype(scheme.format, float_dtype),
                      {shape.rows, groups})};
  if (scheme.format == Format::nvfp4) result.global_scale = {stem + "_global_scale", "F32", {1}};
  if (scheme.format == Format::uint4) {
    result.zero_points = for_each_matrix(shape, stem + "_zero_point", "I32",
                                         {divide_up(shape.rows, word_values), groups});
  }
  if (is_int4(scheme.format)) {
    result.shape = {stem + "_shape", "I64", {shape.rank}};
    result.unpacked_shape = result.data.shape;
    result.unpacked_shape.back() = shape.columns;
  }
  return result;
}

QuantizedModule gpt_oss_module(const std::string& module, const Shape& shape) {
  const std::string stem = module + (module.ends_with("_weight") ? '.' : '_');
  const std::int64_t blocks = shape.columns / mx_block;
  return {for_each_matrix(shape, stem + "blocks", "U8", {shape.rows, blocks, mx_block / 2}),
          for_each_matrix(shape, stem + "scales", "U8", {shape.rows, blocks})};
}

std::string fused_name(std::string_view module) {
  const std::string_view leaf = leaf_of(module);
  const std::string parent(module.substr(0, module.size() - leaf.size()));
  if (is_one_of(leaf, {"q_proj", "k_proj", "v_proj", "q", "k", "v"})) return parent + "qkv_proj";
  if (is_one_of(leaf, {"gate_proj", "linear_gate", "up_proj", "w1", "w3", "wi_0", "wi_1"})) {
    return parent + "gate_up_proj";
  }
  return std::string(module);
}

}  // namespace tilefold::detail
