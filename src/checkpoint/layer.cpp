#include "checkpoint/layer.hpp"

namespace tilefold::detail {
namespace {

constexpr std::int64_t gpt_oss_top_k = 4;

/// Whether `[E, 2I, H]` and `[E, H, I]` belong together.
bool fit(const Shape& gate_up, const Shape& down, bool gated) {
  return gate_up.matrices == down.matrices && gate_up.columns == down.rows &&
         gate_up.rows == down.columns * (gated ? 2 : 1);
}

Shape transposed(const Shape& shape) { return {shape.matrices, shape.columns, shape.rows}; }

/// Stacked floats may be `[E, H, 2I]` and `[E, I, H]`. Either may be square, but the two together
/// fit in one way only.
void orient(Projection& gate_up, Projection& down, const Naming& naming) {
  if (fit(gate_up.shape(), down.shape(), naming.gated)) return;
  const bool may_be_transposed = naming.gate.empty() && gate_up.first().shape.rank == 3 &&
                                 is_float(gate_up.first().format) && is_float(down.first().format);
  if (!may_be_transposed ||
      !fit(transposed(gate_up.shape()), transposed(down.shape()), naming.gated)) {
    fail("the checkpoint is inconsistent: the shapes of ", gate_up.first().data->label(), " and ",
         down.first().data->label(), " do not make a feed-forward layer");
  }
  gate_up.transpose();
  down.transpose();
}

void check_sizes(const LayerInfo& info) {
  if (std::max(info.hidden_size, info.intermediate_size) > max_k ||
      info.expert_count > max_groups) {
    fail(quote(info.name), " has ", info.expert_count, " experts of hidden size ", info.hidden_size,
         " and intermediate size ", info.intermediate_size, "; the limits are ", max_groups,
         " experts and sizes of ", max_k);
  }
}

bool is_gpt_oss(const Store& store, const Block& block) {
  constexpr std::string_view marks[] = {"gate_up_proj_bias", "gate_up_proj_blocks"};
  const std::string& type = store.config.model_type;
  if (!type.empty()) return is_one_of(type, {"gpt_oss", "gpt-oss"});
  return block.naming->up == "mlp1_weight" || store.find(block.modules, marks) != nullptr;
}

Activation gpt_oss_activation(const Config& config) {
  Activation activation = ActivationKind::swiglu_clamped;
  if (config.swiglu_alpha > 0) activation.alpha = static_cast<float>(config.swiglu_alpha);
  if (config.swiglu_limit > 0) activation.limit = static_cast<float>(config.swiglu_limit);
  return activation;
}

Activation named_activation(const Config& config, bool gated, std::vector<std::string>& notes) {
  using enum ActivationKind;
  std::string name = config.activation;
  if (name.empty()) {
    name = gated ? "silu" : "relu";
    notes.push_back("no setting names the activation, so it is taken to be " + name);
  }
  if (config.swiglu_limit > 0) {
    // Models differ in what they clamp, and only their type tells.
    if (config.model_type != "deepseek_v4" || name != "silu" || !gated) {
      fail("the clamped SwiGLU (swiglu_limit) of the model type ", quote(config.model_type),
           " is not supported, only those of gpt_oss and deepseek_v4");
    }
    return {swiglu_clamped, /*its_alpha=*/1, static_cast<float>(config.swiglu_limit),
            /*its_shift=*/0};
  }
  if (is_one_of(name, {"silu", "swish", "swiglu"})) return gated ? swiglu : silu;
  if (is_one_of(name, {"gelu", "gelu_python"})) return gated ? geglu : gelu;
  if (is_one_of(name, {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_tanh"})) {
    return gated ? geglu_tanh : gelu_tanh;
  }
  if (name == "relu" && !gated) return relu;
  fail("the ", gated ? "gated " : "", "activation ", quote(name), " is not supported");
}

/// Throws if the model's routing is not a top-k softmax of one linear module.
StoredRouter find_router(const Store& store, const Block& block, const LayerInfo& info) {
  constexpr std::string_view weights[] = {"gate.weight", "router.weight", "router.layer.weight",
                                          "ffn_gate_inp.weight"};
  constexpr std::string_view corrections[] = {"gate.e_score_correction_bias",
                                              "e_score_correction_bias", "expert_bias",
                                              "exp_probs_b.bias", "gate.tid2eid"};
  if (!store.config.unsupported_routing.empty()) fail("it ", store.config.unsupported_routing);
  if (const StoredTensor* correction = store.find(block.prefix, corrections)) {
    fail("it chooses with ", quote(correction->name));
  }
  const StoredTensor* tensor = store.find(block.prefix, weights);
  if (tensor == nullptr) fail("its weights are missing");
  const std::string module(module_of(tensor->name));
  const StoredWeights stored = find_weights(store, module);
  if (stored.shape != Shape{info.expert_count, info.hidden_size}) {
    fail(tensor->label(), " does not fit ", info.expert_count, " experts of hidden size ",
         info.hidden_size);
  }
  const StoredTensor* bias = find_bias(store, module);
  if (bias != nullptr) check_bias(*bias, stored);
  return {stored, bias, ""};
}

void resolve_routing(const Store& store, const Block& block, Layer& layer) {
  LayerInfo& info = layer.info;
  info.has_router = true;
  if (info.expert_count == 1) {
    info.top_k = 1;
    return;
  }
  info.top_k = store.config.top_k;
  if (info.top_k == 0 && is_gpt_oss(store, block)) {
    info.top_k = std::min(gpt_oss_top_k, info.expert_count);
  }
  if (info.top_k > info.expert_count) {
    fail("the checkpoint is inconsistent: its settings choose ", info.top_k,
         " experts per token, and ", quote(info.name), " has ", info.expert_count);
  }
  try {
    layer.router = find_router(store, block, info);
    if (!is_gpt_oss(store, block) && !store.config.known_routing) {
      info.notes.emplace_back("the routing is taken to be a top-k softmax, as in most models");
    }
  } catch (const Error& error) {
    layer.router.refusal = std::string("the router cannot run: ") + error.what();
    info.has_router = false;
    info.notes.push_back(layer.router.refusal);
  }
}

}  // namespace

Layer resolve_layer(const Store& store, const Block& block,
                    const std::optional<Activation>& activation) {
  const Naming& naming = *block.naming;
  // The settings know of experts whose tensors are all missing.
  const std::int64_t numbered =
      block.numbered_experts == 0 ? 0 : std::max(block.numbered_experts, store.config.expert_count);
  Layer layer{Projection(store, block, {naming.gate, naming.up}, numbered),
              Projection(store, block, {naming.down}, numbered),
              {},
              {}};
  orient(layer.gate_up, layer.down, naming);
  layer.gate_up.check_biases();
  layer.down.check_biases();

  LayerInfo& info = layer.info;
  info.name = block.prefix.substr(0, block.prefix.rfind('.'));
  info.expert_count = layer.down.shape().matrices;
  info.hidden_size = layer.down.shape().rows;
  info.intermediate_size = layer.down.shape().columns;
  info.gate_up_format = layer.gate_up.first().format;
  info.down_format = layer.down.first().format;
  info.has_bias = layer.gate_up.has_bias() || layer.down.has_bias();
  info.size_bytes = layer.gate_up.size_bytes() + layer.down.size_bytes();
  check_sizes(info);

  const bool gpt_oss = naming.gated && is_gpt_oss(store, block);
  const bool interleaved = gpt_oss && naming.gate.empty() && !store.gguf;
  if (naming.gated) info.gated = interleaved ? Gated::interleaved : Gated::halves;
  info.activation = activation ? *activation
                    : gpt_oss  ? gpt_oss_activation(store.config)
                               : named_activation(store.config, naming.gated, info.notes);
  resolve_routing(store, block, layer);
  if (!block.beside.empty()) {
    info.notes.push_back("the model also adds " + quote(block.beside) +
                         ", a shared expert or another MLP, which is not part of this layer");
  }
  return layer;
}

}  // namespace tilefold::detail
