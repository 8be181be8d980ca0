// What is known of each type of model beyond its tensors and settings: the facts that only its code
// holds. tests/python/test_architectures.py holds the rows for safetensors against transformers.
// Those for GGUF follow llama.cpp.
#pragma once

#include <cstdint>
#include <string_view>

#include "tilefold/experts.hpp"

namespace tilefold::detail {

/// Whether a model has a setting or a tensor. One that it never has must be absent or neutral, and
/// one that it always has must be there.
enum class Has : std::uint8_t { never, maybe, always };

/// Whether the chosen scores are divided by their sum. Only the last three follow the settings.
enum class Normalizes : std::uint8_t {
  always,
  never,
  by_default,
  on_request,
  softmax_or_by_default,
};

/// What a limit in the settings does to a SwiGLU.
enum class Clamp : std::uint8_t {
  none,
  inputs,   ///< Clamps gate and up.
  gpt_oss,  ///< The same, with a steeper sigmoid, and with 1 added to up.
  outputs,  ///< Clamps up, and the gate after its SiLU.
};

/// The kinds of feed-forward layer, in the order in which a clamp reaches them.
enum class Role : std::uint8_t { routed, shared, dense };

/// Lists of names are separated by spaces. Names of tensors are relative to the block or the layer.
struct Architecture {
  std::string_view types;

  /// By its name in transformers, unless the settings name another.
  std::string_view activation = "silu";
  bool gated = true;
  /// Whether a tensor that holds gate and up has them in alternate rows.
  bool interleaved = false;
  /// Whether transformers always saves a `gate_up_proj` and a `down_proj` of floats as `[E, K, N]`.
  bool turns_stacks = false;
  Clamp clamp = Clamp::none;
  Role clamps_up_to = Role::dense;
  float default_limit = 0;
  bool weighs_inputs = false;
  /// A bias after the weighted sum, whose weights sum to 1.
  std::string_view output_bias = {};

  Scores scores = Scores::softmax;
  /// Whether the settings may name other scores.
  bool scores_vary = false;
  Normalizes normalizes = Normalizes::always;
  Has selection_bias = Has::never;
  /// Its name, if that is none of the usual ones.
  std::string_view selection_bias_name = {};
  bool selects_by_logits = false;
  Has groups = Has::never;
  /// 1 goes with DeepSeek-V2's `topk_method`.
  std::int64_t group_top_k = 2;
  Has scale = Has::never;
  Has softcap = Has::never;
  /// The router divides its input by its root mean square and scales it, and scales each expert.
  bool gemma_router = false;
  std::int64_t default_top_k = 0;

  /// Whether the shared expert has the sigmoid of a linear module as its weight.
  bool gates_shared = false;
  /// Whether the shared and the routed result are averaged, unless the settings say "sum".
  bool averages_shared = false;

  /// Modules that the model runs before or after the routed experts, but not its router.
  std::string_view around = {};
  /// Why the routed experts, or their router, cannot run. It follows "the model".
  std::string_view other_experts = {};
  std::string_view other_routing = {};
};

/// Null if the type is unknown. A language model's "_text" is ignored.
const Architecture* find_architecture(std::string_view type, bool gguf);

/// Whether transformers' own loader finds the quantized matrices of a model under the names that
/// its checkpoints have. `type` is that of the whole model. `plain` means that it has neither
/// experts nor other towers, which is when that holds for most types.
bool transformers_finds_quantized(std::string_view type, bool plain);

}  // namespace tilefold::detail
