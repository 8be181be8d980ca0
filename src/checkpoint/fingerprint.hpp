#pragma once

#include "tilefold/checkpoint.hpp"

namespace tilefold::detail {

/// Tells layers apart, wherever their files lie: the layer's name, and a hash of its first weights.
std::string fingerprint(const Checkpoint& checkpoint, std::int64_t layer);

}  // namespace tilefold::detail
