// The tensors that hold one quantized module in a file.
#pragma once

#include "checkpoint/safetensors.hpp"
#include "formats/access.hpp"

namespace tilefold::detail {

/// What some weights are to become.
struct OutputScheme {
  Format format = Format::int8;
  std::int64_t group = 0;

  std::int64_t span() const { return scale_span(format, group); }
  /// Whether rows of this length are whole groups, as other loaders need them to be.
  bool fits(std::int64_t columns) const { return span() == 0 || columns % span() == 0; }

  friend bool operator==(const OutputScheme&, const OutputScheme&) = default;
};

struct QuantizedModule {
  TensorSpec data;
  TensorSpec scales;
  /// A float32 that divides all of nvfp4's scales.
  std::optional<TensorSpec> global_scale = {};
  /// uint4's. Each word holds those of eight rows, the first one lowest.
  std::optional<TensorSpec> zero_points = {};
  /// Holds `unpacked_shape`.
  std::optional<TensorSpec> shape = {};
  Dimensions unpacked_shape = {};

  std::vector<TensorSpec> specs() const;
};

/// `float_dtype` is the type of the weights before, which some formats' scales take.
QuantizedModule compressed_tensors_module(const std::string& module, const Shape& shape,
                                          const OutputScheme& scheme,
                                          const std::string& float_dtype);
QuantizedModule gpt_oss_module(const std::string& module, const Shape& shape);

/// The same for modules that vLLM runs as one matrix, and so wants to share a global scale.
std::string fused_name(std::string_view module);

}  // namespace tilefold::detail
