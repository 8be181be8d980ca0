// What the tools that quantize write into a model's settings.
#pragma once

#include "checkpoint/config.hpp"
#include "checkpoint/json.hpp"

namespace tilefold::detail {

/// Adds config.json's `quantization_config`, which may be null.
void read_quantization(const Json& quantization, Config& config);

}  // namespace tilefold::detail
