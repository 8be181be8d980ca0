// GGUF, versions 2 and 3: typed metadata, a list of tensors, and their aligned data.
#pragma once

#include <map>
#include <variant>

#include "checkpoint/stored_tensor.hpp"

namespace tilefold::detail {

/// Numbers and booleans as doubles, and strings. An array is kept if it is numbers, and short
/// enough to have one for each layer. Other arrays stand as nothing.
using GgufMetadata =
    std::map<std::string, std::variant<std::monostate, double, std::string, std::vector<double>>>;

struct Gguf {
  GgufMetadata metadata;
  /// They point into the file. One of an unknown type has no bytes.
  std::vector<StoredTensor> tensors;
};

bool is_gguf(Bytes file);
Gguf parse_gguf(Bytes file);

/// The value of a key, or null if it is absent or of another type.
template <typename T>
const T* find_value(const GgufMetadata& metadata, const std::string& key) {
  const auto found = metadata.find(key);
  return found == metadata.end() ? nullptr : std::get_if<T>(&found->second);
}

}  // namespace tilefold::detail
