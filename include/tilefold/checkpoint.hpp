// Expert layers from model files: safetensors, sharded or not, and GGUF. Link tilefold::checkpoint.
//
// Opening a checkpoint maps its files and reads only their headers. A layer is then converted and
// packed a matrix at a time, and the pages that were read are handed back as it goes. Quantized
// weights are never re-rounded: a scheme that cannot be held exactly is refused by name, and so
// is a layer with a tensor or a setting whose part in it is not known.
// docs/checkpoints.md lists the layouts and the limits.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tilefold/experts.hpp"

namespace tilefold {

/// Called on the calling thread with the bytes read so far, and last with `done == total`. It may
/// throw to cancel the work.
using Progress = std::function<void(std::int64_t done, std::int64_t total)>;

/// A tensor as its file describes it.
struct TensorInfo {
  std::string name;
  std::string dtype;                ///< In the file's own words, such as "BF16" or "Q4_K".
  std::vector<std::int64_t> shape;  ///< The slowest dimension first, in GGUF too.
  std::int64_t size_bytes = 0;
};

/// A feed-forward layer that can run. A dense MLP is one expert.
struct LayerInfo {
  /// What the names of its tensors start with, such as "model.layers.0.mlp".
  std::string name;
  std::int64_t expert_count = 0;
  std::int64_t hidden_size = 0;
  std::int64_t intermediate_size = 0;
  /// As `PackedWeights::format` gives them, if floats are kept.
  Format gate_up_format = Format::float32;
  Format down_format = Format::float32;
  Gated gated = Gated::none;
  Activation activation = {};
  bool has_bias = false;
  /// Whether `load_router` can follow the model's routing. If not, a note says why.
  bool has_router = false;
  /// The experts per token, or 0 if the checkpoint does not say.
  std::int64_t top_k = 0;
  /// What the weights and their scales take in the files.
  std::int64_t size_bytes = 0;
  /// What had to be assumed, and what the model has here besides.
  std::vector<std::string> notes;
  /// Those of the notes that say what was assumed: for an unknown type, that it has no other steps.
  std::vector<std::string> assumptions = {};
  /// Whether `Checkpoint::shared_experts` has one for this layer, which the model adds to it.
  bool has_shared_expert = false;
  /// For people, as in "sigmoid, selection bias, normalized". Empty without a router's weights.
  std::string routing = {};
  /// In the file's own words: the type of gate and up, or of each if they differ, and that of down.
  std::vector<std::string> dtypes = {};
  /// Whether the model adds a shared expert that cannot run. A note says why.
  bool lacks_shared_expert = false;
};

/// One expert as it is stored: `[2I, H]` in the layer's Gated order, `[H, I]`, and float32 biases.
struct ExpertWeights {
  Tensor gate_up;
  Tensor down;
  std::optional<Tensor> gate_up_bias;
  std::optional<Tensor> down_bias;
  /// Only where gate and up differ in format. `gate_up` is then the gate alone.
  std::optional<Tensor> up = {};
};

struct LoadOptions {
  /// What float weights become; `std::nullopt` keeps them. Quantized weights stay as they are.
  std::optional<Format> format = Format::int8;
  /// For floats that become integers or fp8_e4m3: the values that share a scale. 0 means a row, or
  /// 128 in int4 and uint4.
  std::int64_t group = 0;
  InputFormat input_format = InputFormat::precise;
  /// For floats that become MX, and for an MX `input_format`. The default is the rule of the tool
  /// that quantized the checkpoint, and otherwise `floor`. `search` applies to the weights alone.
  std::optional<ScaleRule> scale_rule = {};
  /// Replaces the checkpoint's activation.
  std::optional<Activation> activation = {};
  /// Loads a range of the experts, by default all from the first. They are numbered from 0.
  /// The count may be 0.
  std::int64_t first_expert = 0;
  std::optional<std::int64_t> expert_count = {};
  Progress progress = {};
};

/// What a Router does besides `x @ weights.T + bias`.
struct LogitOptions {
  /// If given, each token is first divided by `sqrt(mean(x * x) + rms_epsilon)`.
  std::optional<float> rms_epsilon = {};
  /// Unless 0, the logits then become `softcap * tanh(logit / softcap)`.
  float softcap = 0;
};

/// Chooses experts: `route` applied to the float32 logits `x @ weights.T + bias`.
class Router {
 public:
  /// `weights` is `[E, H]` in any format, and `bias` floats of `[E]`. The router keeps copies,
  /// also of the values that `options` refers to.
  Router(const View& weights, const std::optional<View>& bias, const RouteOptions& options,
         const LogitOptions& logits = {});

  /// `x` is floats of `[T, H]`. Fills `ids` and `weights`, each of `T * top_k`.
  Routing operator()(const View& x, std::span<std::int32_t> ids, std::span<float> weights,
                     const Context& context = {}) const;

  std::int64_t expert_count() const { return weights_.shape().rows; }
  std::int64_t hidden_size() const { return weights_.shape().columns; }
  std::int64_t top_k() const { return options_.top_k; }
  const RouteOptions& options() const { return options_; }

 private:
  PackedWeights weights_;
  std::optional<Tensor> bias_;
  RouteOptions options_;
  LogitOptions logits_;
  /// What `options_` refers to.
  std::shared_ptr<const std::vector<float>> per_expert_;
};

/// Settings that replace or add to those of config.json or GGUF's metadata. Each value is JSON or
/// plain text, as in `{{"hidden_act", "silu"}, {"norm_topk_prob", "true"}}`. A model of an unknown
/// type needs them wherever its files leave a doubt, and the Error says which.
using ModelSettings = std::map<std::string, std::string>;

namespace detail {
struct Model;
}

/// Copies share the open files, and threads may share a Checkpoint. What it loads does not refer to
/// the files. They must not shrink while they are open.
class Checkpoint {
 public:
  /// `path` is a model's folder, a .safetensors or .gguf file, or an index of shards. Where a model
  /// has several stacks of layers, `stack` is part of the name of one, such as "decoder".
  explicit Checkpoint(const std::filesystem::path& path, std::string_view stack = {},
                      const ModelSettings& settings = {});

  /// "safetensors" or "gguf".
  std::string_view container() const;
  /// As in config.json or GGUF's `general.architecture`. Empty if there is none.
  const std::string& model_type() const;
  /// The tool that config.json says quantized it, such as "compressed-tensors". May be empty.
  const std::string& quantization() const;
  std::vector<std::filesystem::path> files() const;
  /// Sorted by name.
  std::vector<TensorInfo> tensors() const;

  /// The names of the stacks, such as "encoder.block". The first is the one in use.
  std::vector<std::string> stacks() const;
  /// The numbers of the feed-forward layers, as in the tensors' names, in rising order.
  std::vector<std::int64_t> layers() const;
  /// Throws an Error that says why, if the layer cannot run.
  LayerInfo describe(std::int64_t layer) const;

  Experts load_experts(std::int64_t layer, const LoadOptions& options = {},
                       const Context& context = {}) const;
  /// `top_k` replaces the checkpoint's. A dense layer's router gives its one expert the weight 1.
  Router load_router(std::int64_t layer, std::optional<std::int64_t> top_k = {}) const;

  /// The same files, with each layer's shared expert in the layer's place: a dense layer, whose
  /// router gives the weight with which the model adds it to the routed experts' result.
  Checkpoint shared_experts() const;

  /// GGUF's Q8_0, MXFP4 and NVFP4 come as the plain formats of their values, or with `keep_blocks`
  /// as the blocks that a loaded layer multiplies.
  ExpertWeights read_expert(std::int64_t layer, std::int64_t expert,
                            bool keep_blocks = false) const;
  /// The weights of any linear module as they are stored, with their scales. `module` is the name
  /// without ".weight", such as "model.layers.0.self_attn.q_proj".
  Tensor read_weights(std::string_view module) const;

 private:
  std::shared_ptr<const detail::Model> model_;
  bool shared_ = false;
};

/// Short for `Checkpoint(path).load_experts(layer, options, context)`.
Experts load_experts(const std::filesystem::path& path, std::int64_t layer = 0,
                     const LoadOptions& options = {}, const Context& context = {});

/// What quantizing did to one tensor.
struct TensorReport {
  std::string name;
  std::vector<std::int64_t> shape;
  /// The norm of the change over the norm of the weights.
  double error = 0;
  /// What it has become.
  Format format = Format::int8;
};

struct QuantizeCheckpointOptions {
  Format format = Format::int8;
  /// The values that share a scale in a grouped `format`. 0 means a row, or 128 in int4 and uint4.
  std::int64_t group = 0;
  ScaleRule scale_rule = ScaleRule::floor;
  /// Tensors whose names contain any of these stay floats.
  std::vector<std::string> keep = {};
  Progress progress = {};
  /// Called on the calling thread after each tensor.
  std::function<void(const TensorReport&)> report = {};
  /// Allows gpt-oss in another format than mxfp4, which is the one that other tools load.
  bool tilefold_only = false;
  /// If given, these replace `format` and `group` for all but the routed experts: attention, shared
  /// experts and dense MLPs.
  std::optional<Format> linear_format = {};
  std::int64_t linear_group = 0;
};

struct QuantizeCheckpointResult {
  /// "compressed-tensors", or "mxfp4" for the layout that gpt-oss has of its own.
  std::string layout;
  std::vector<TensorReport> tensors;
  std::int64_t input_bytes = 0;
  std::int64_t output_bytes = 0;
  std::vector<std::string> notes;
  /// Whether transformers' own loader would misread the output. It then stops with a message.
  bool tilefold_only = false;
};

/// Quantizes the feed-forward and attention weights of a float safetensors checkpoint and copies
/// the rest. `output` is a new or empty folder, or a .safetensors file. It appears whole or not at
/// all.
QuantizeCheckpointResult quantize_checkpoint(const std::filesystem::path& input,
                                             const std::filesystem::path& output,
                                             const QuantizeCheckpointOptions& options = {},
                                             const Context& context = {});

}  // namespace tilefold
