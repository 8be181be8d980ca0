#include "checkpoint/fingerprint.hpp"

#include <sstream>

#include "checkpoint/text.hpp"

namespace tilefold::detail {

std::string fingerprint(const Checkpoint& checkpoint, std::int64_t layer) {
  constexpr std::int64_t sampled_rows = 8;
  const ExpertWeights expert = checkpoint.read_expert(layer, 0);
  std::string values;
  for (const View& weights : {expert.gate_up.view(), expert.down.view()}) {
    const Tensor floats = dequantize(weights.rows(0, std::min(sampled_rows, weights.shape.rows)));
    values.append(static_cast<const char*>(floats.view().data), floats.size_bytes());
  }
  std::ostringstream text;
  text << "layer " << layer << " (" << quote(checkpoint.describe(layer).name)
       << ", whose first weights hash to " << std::hex << std::hash<std::string>()(values) << ')';
  return text.str();
}

}  // namespace tilefold::detail
