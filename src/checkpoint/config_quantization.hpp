// The vocabulary of each tool that quantizes, and what its words mean for the readers of weights.
#pragma once

#include "checkpoint/config.hpp"
#include "checkpoint/json.hpp"

namespace tilefold::detail {

/// The value of one key, and the place that states it, as in "'quantize_config.json'".
struct Statement {
  const Json* value = nullptr;
  std::string place;
};

/// What all the places together say, by key.
using Statements = std::map<std::string, Statement, std::less<>>;

/// A tool that quantizes. Lists of words are separated by spaces.
struct Tool {
  /// Its values of `quant_method`, in lower case. Tilefold reports the first.
  std::string_view names;
  /// The keys that `read` uses.
  std::string_view used;
  /// The keys that cannot change how a tensor is read. They describe the calibration, the
  /// activations or a GPU's kernels, or they list the modules that stay floats, which the tensors
  /// show too.
  std::string_view harmless;
  /// Throws if the statements describe weights that cannot be read.
  void (*read)(const Statements& statements, Config& config);
};

/// Null if it is unknown.
const Tool* find_tool(std::string_view name);

[[noreturn]] void fail_unknown_key(std::string_view key, std::string_view place);

/// Whether a value is null, or a list or an object with nothing in it.
inline bool says_nothing(const Json& value) {
  return !value.is_primitive() ? value.empty() : value.is_null();
}

}  // namespace tilefold::detail
