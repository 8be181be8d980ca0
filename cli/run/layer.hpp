// The layer that `tilefold run` runs: loaded from a checkpoint, or generated.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "cli/command.hpp"
#include "cli/run/ranks.hpp"
#include "cli/settings.hpp"
#include "tilefold/checkpoint.hpp"

namespace tilefold::cli {

/// The options that choose it. Empty text and zero stand for a default.
struct LayerChoice {
  std::string checkpoint;
  std::int64_t layer = -1;
  std::string stack;
  SuppliedSettings settings;
  std::string model;
  std::string format;
  std::int64_t group = 0;
  std::string input_format = "precise";
  std::string scale_rule;
  std::int64_t top_k = 0;

  void declare(Arguments& arguments);
};

/// The routed experts of a layer, or its shared expert.
struct Part {
  /// With the formats in which it runs.
  LayerInfo info;
  /// Of the routed experts, this rank's share. `Ranks::run` runs them all.
  Experts experts;
  Router router;
  /// An expert's weights before any quantizing on load.
  std::function<ExpertWeights(std::int64_t expert)> original;
  /// That of the quantizing on load.
  ScaleRule weight_rule;
};

struct Subject : Part {
  /// The checkpoint's path, or the name of the model whose shape was generated.
  std::string source;
  /// Absent if generated.
  std::optional<std::int64_t> layer;
  bool generated_router = false;
  /// Tells the layer from any other.
  std::string identity = {};
  /// Rank 0 alone has it.
  std::optional<Part> shared = {};

  Ranks::Loaded loaded() const { return {experts, identity}; }
};

Subject prepare(const LayerChoice& choice, const Common& common, const Ranks& ranks);

}  // namespace tilefold::cli
