// Quantizes a tensor into its file a few rows at a time, so that memory does not grow with the
// model.
#pragma once

#include <map>

#include "checkpoint/conversion.hpp"
#include "checkpoint/meter.hpp"
#include "support/arithmetic.hpp"

namespace tilefold::detail {

class TensorQuantizer {
 public:
  TensorQuantizer(const ConversionPlan& plan, ScaleRule rule, Meter& meter, const Context& context);

  /// Writes all the modules of a conversion. Returns the norm of the change over that of the
  /// weights.
  double write(const Conversion& conversion, SafetensorsWriter& writer);

 private:
  class ErrorNorm;

  /// Rows that run as one matrix in vLLM. They count through all the matrices of a stack.
  struct Fused {
    std::vector<std::pair<const StoredWeights*, Range>> parts;
    std::optional<float> amax;
  };

  void write_module(const Conversion& conversion, const QuantizedModule& module, Range rows,
                    SafetensorsWriter& writer, ErrorNorm& error);
  void write_scales(const View& codes, const TensorSpec& spec, SafetensorsWriter& writer);
  float shared_amax(const QuantizedModule& module);

  /// Calls `visit(floats)` with a few rows of one matrix at a time, in their stored type, and
  /// leaves the same in `exact_`.
  template <typename Visit>
  void read(const StoredWeights& weights, Range rows, const Visit& visit);

  ScaleRule rule_;
  Meter& meter_;
  const Context& context_;
  std::map<std::string, Fused> fused_;
  std::vector<std::byte> stored_;
  std::vector<float> exact_;
  std::vector<float> rounded_;
};

}  // namespace tilefold::detail
