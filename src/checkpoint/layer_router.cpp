// The router of a layer, from its tensors, its architecture and its settings.
#include <cmath>
#include <sstream>

#include "checkpoint/layer.hpp"
#include "ops/check_experts.hpp"

namespace tilefold::detail {
namespace {

/// Of modules, whose weights may be in any scheme.
constexpr std::string_view router_names[] = {
    "gate", "router", "router.layer", "gate.wg", "router.gate", "router.proj", "ffn_gate_inp"};
constexpr std::string_view selection_bias_names[] = {"gate.e_score_correction_bias",
                                                     "e_score_correction_bias",
                                                     "experts.e_score_correction_bias",
                                                     "moe_statics.e_score_correction_bias",
                                                     "gate.moe_statics.e_score_correction_bias",
                                                     "expert_bias",
                                                     "gate.expert_bias",
                                                     "router_bias",
                                                     "exp_probs_b.bias"};
constexpr std::string_view input_scale_names[] = {"router.scale", "ffn_gate_inp.scale"};
constexpr std::string_view expert_scale_names[] = {"router.per_expert_scale",
                                                   "ffn_down_exps.scale"};
constexpr std::string_view token_table_names[] = {"gate.tid2eid", "ffn_gate_tid2eid.weight"};
constexpr std::string_view shared_gate_names[] = {"shared_expert_gate", "ffn_gate_inp_shexp"};
/// Whatever starts so, in a block, is its router's.
constexpr std::string_view router_prefixes[] = {"gate.",        "router.",     "ffn_gate_inp.",
                                                "ffn_gate_tid", "ffn_router_", "exp_probs_b"};

constexpr std::string_view top_k_keys[] = {"num_experts_per_tok",
                                           "experts_per_token",
                                           "num_experts_per_token",
                                           "n_activated_experts",
                                           "moe_topk",
                                           "moe_top_k",
                                           "moe_k",
                                           "top_k_experts",
                                           "expert_used_count"};
constexpr std::string_view scores_keys[] = {"scoring_func", "score_func", "score_function",
                                            "expert_selection_fn", "moe_router_activation_func"};
constexpr std::string_view gguf_scores_keys[] = {"expert_gating_func"};
constexpr std::string_view normalize_keys[] = {"norm_topk_prob", "moe_renormalize", "route_norm",
                                               "expert_weights_norm"};
constexpr std::string_view scale_keys[] = {"routed_scaling_factor",     "route_scale",
                                           "router_scaling_factor",     "moe_routed_scaling_factor",
                                           "moe_router_scaling_factor", "expert_weights_scale"};
constexpr std::string_view groups_keys[] = {"n_group", "num_expert_group", "expert_group_count"};
constexpr std::string_view top_groups_keys[] = {"topk_group", "expert_group_used_count"};
constexpr std::string_view method_keys[] = {"topk_method"};
constexpr std::string_view softcap_keys[] = {"moe_router_logit_softcapping"};
constexpr std::string_view use_bias_keys[] = {"use_expert_bias"};
constexpr std::string_view epsilon_keys[] = {"rms_norm_eps", "attention.layer_norm_rms_epsilon"};
constexpr std::string_view combination_keys[] = {"shared_expert_combination_strategy"};

/// The weights of the first of these modules that the block has, or null.
const StoredTensor* find_module(const Store& store, const Block& block, Spellings names) {
  for (const std::string_view name : names) {
    const StoredTensor* tensor = store.find(block.prefix + std::string(name), weight_suffixes);
    if (tensor != nullptr) return tensor;
  }
  return nullptr;
}

/// Whether a setting of an unknown model sounds as if it changed the routing.
bool may_change_routing(std::string_view name) {
  const auto is_among = [&](Spellings keys) { return std::ranges::count(keys, name) > 0; };
  if (is_among(top_k_keys) || is_among(normalize_keys) || is_among(scores_keys) ||
      is_among(gguf_scores_keys) || name.ends_with("_experts") ||
      contains_any(name, {"loss", "aux", "jitter", "dtype", "fp32", "output_", "index", "_size"})) {
    return false;
  }
  return contains_any(name, {"rout", "scor", "gating", "topk_", "selection", "renormal"}) ||
         (contains_any(name, {"expert", "moe"}) &&
          contains_any(name, {"bias", "scal", "norm", "sigmoid", "gate", "capacity", "zero"}));
}

[[noreturn]] void fail_setting(const Site& site, Spellings keys) {
  fail(site.settings.quoted(keys), ", which ", site.model(), " is not known to follow");
}

/// A number whose absence, and 0, mean `neutral`.
double routing_number(const Site& site, Spellings keys, Has has, double neutral) {
  if (has == Has::always && !site.settings.mentions(keys)) {
    fail("the settings lack ", keys.front(), ", which ", site.model(), " needs");
  }
  const double value = site.settings.number(keys).value_or(0);
  if (value == 0 || value == neutral) return neutral;
  if (has == Has::never) fail_setting(site, keys);
  return value;
}

std::optional<Scores> stated_scores(const Site& site) {
  constexpr std::string_view by_gguf_number[] = {"", "softmax", "sigmoid", "other", "sqrtsoftplus"};
  const std::size_t number = site.settings.count(gguf_scores_keys).value_or(0);
  const std::string name =
      site.settings.text(scores_keys)
          .value_or(
              std::string(number < std::size(by_gguf_number) ? by_gguf_number[number] : "other"));
  if (name.empty()) return std::nullopt;
  const std::optional<Scores> scores = name == "softmax"        ? Scores::softmax
                                       : name == "sigmoid"      ? Scores::sigmoid
                                       : name == "sqrtsoftplus" ? Scores::sqrt_softplus
                                                                : std::optional<Scores>();
  if (!scores || (scores != site.architecture.scores && !site.architecture.scores_vary)) {
    fail_setting(site, number == 0 ? Spellings(scores_keys) : gguf_scores_keys);
  }
  return scores;
}

bool normalizes(const Site& site, Scores scores) {
  const Normalizes rule = site.architecture.normalizes;
  if (rule == Normalizes::softmax_or_by_default && scores == Scores::softmax) return true;
  const bool usual = rule != Normalizes::never && rule != Normalizes::on_request;
  const bool stated = site.settings.flag(normalize_keys).value_or(usual);
  if (stated != usual && (rule == Normalizes::always || rule == Normalizes::never)) {
    fail_setting(site, normalize_keys);
  }
  return stated;
}

void choose_groups(const Site& site, RouteOptions& options) {
  const Architecture& architecture = site.architecture;
  if (architecture.group_top_k == 1) {
    const std::string method = site.settings.text(method_keys).value_or("greedy");
    if (method == "greedy") return;
    if (method != "group_limited_greedy") fail_setting(site, method_keys);
  }
  if (routing_number(site, groups_keys, architecture.groups, 1) == 1) return;
  options.groups = site.settings.count(groups_keys).value_or(1);
  options.top_groups = site.settings.count(top_groups_keys).value_or(0);
  options.group_top_k = architecture.group_top_k;
}

/// The weight of both the shared and the routed result.
float share_of_each(const Site& site) {
  if (!site.architecture.averages_shared || !site.blocks.shared) return 1;
  const std::string strategy =
      site.settings.text(combination_keys).value_or(site.known ? "average" : "sum");
  if (!is_one_of(strategy, {"sum", "average"})) fail_setting(site, combination_keys);
  return strategy == "sum" ? 1 : 0.5F;
}

void check_floats(const StoredTensor* tensor, std::int64_t count, const char* what) {
  if (tensor == nullptr) fail(what, " is missing from the checkpoint");
  if (!float_format(tensor->dtype) || tensor->elements() != count) {
    fail(tensor->label(), " is not ", count, " floats");
  }
}

void take_linear(Site& site, const StoredTensor& tensor, StoredRouter& router) {
  const std::string module(module_of(tensor.name));
  router.weights = site.ledger.take_weights(module);
  router.bias = site.ledger.take(find_bias(site.ledger.store(), module));
  if (router.bias == router.selection_bias) router.bias = nullptr;
  if (router.bias != nullptr) check_bias(*router.bias, *router.weights);
}

/// Takes those that are not under the `router_prefixes` in every model.
void take_vectors(Site& site, StoredRouter& router) {
  const Store& store = site.ledger.store();
  const std::string& prefix = site.block.prefix;
  router.selection_bias = store.find(prefix, selection_bias_names);
  const Spellings own(&site.architecture.selection_bias_name, 1);
  for (const std::string& start : {prefix, site.blocks.prefix}) {
    if (router.selection_bias == nullptr && !own.front().empty()) {
      router.selection_bias = store.find(start, own);
    }
  }
  site.ledger.take(router.selection_bias);
  if (!site.architecture.gemma_router) return;
  router.input_scales = site.ledger.take(store.find(prefix, input_scale_names));
  // In a GGUF file of NVFP4, the same tensor is the weights' global scale, and counts only once.
  const StoredTensor* expert_scales = store.find(prefix, expert_scale_names);
  if (!site.ledger.has(expert_scales)) router.expert_scales = site.ledger.take(expert_scales);
}

void check_selection_bias(const Site& site, const StoredRouter& router, std::int64_t experts) {
  Has has = site.architecture.selection_bias;
  if (const std::optional<bool> used = site.settings.flag(use_bias_keys);
      used && has == Has::maybe) {
    has = *used ? Has::always : Has::never;
  }
  if (router.selection_bias == nullptr && has != Has::always) return;
  check_floats(router.selection_bias, experts, "its selection bias");
  // Older GGUF files of such models do not say that their scores are sigmoids.
  const bool unclear = site.architecture.scores_vary && !stated_scores(site) &&
                       site.architecture.scores == Scores::softmax;
  if (has == Has::never || unclear) {
    fail("how ", site.model(), " uses ", quote(router.selection_bias->name), " is not known");
  }
}

void refuse_strays(const Site& site) {
  std::vector<const StoredTensor*> strays;
  for (const std::string_view prefix : router_prefixes) {
    if (strays.empty()) strays = site.ledger.left_under(site.block.prefix + std::string(prefix));
  }
  for (const StoredTensor* tensor : site.ledger.left_under(site.blocks.prefix)) {
    const std::string_view inside =
        std::string_view(tensor->name).substr(site.blocks.prefix.size());
    if (!site.blocks.prefix.empty() && !is_in_attention(inside) &&
        contains_any(inside, {"router", "expert_bias", "correction"})) {
      strays.push_back(tensor);
    }
  }
  if (!strays.empty()) fail("the part of ", strays.front()->label(), " in it is not known");
}

void find_routed(Site& site, const LayerInfo& info, StoredRouter& router) {
  const Store& store = site.ledger.store();
  const Architecture& architecture = site.architecture;
  take_vectors(site, router);
  if (!architecture.other_routing.empty()) fail("the model ", architecture.other_routing);
  if (const StoredTensor* table = store.find(site.block.prefix, token_table_names)) {
    fail("this layer looks its experts up by the token's id, in ", quote(table->name));
  }
  if (const StoredTensor* tensor = find_module(store, site.block, router_names)) {
    take_linear(site, *tensor, router);
  }
  refuse_strays(site);
  if (!router.weights) fail("its weights are missing");
  const Shape& shape = router.weights->shape;
  // A module before the experts may change the size.
  if (shape.rank != 2 || shape.rows != info.expert_count ||
      (shape.columns != info.hidden_size && architecture.around.empty())) {
    fail(router.weights->data->label(), " does not fit ", info.expert_count,
         " experts of hidden size ", info.hidden_size);
  }
  check_selection_bias(site, router, info.expert_count);
  if (architecture.gemma_router) {
    check_floats(router.input_scales, shape.columns, "the scale of its input");
    check_floats(store.find(site.block.prefix, expert_scale_names), info.expert_count,
                 "the scale for each expert");
    router.logits.rms_epsilon =
        static_cast<float>(site.settings.number(epsilon_keys).value_or(1e-6));
  }

  RouteOptions& options = router.options;
  options.top_k = info.top_k;
  options.scores = stated_scores(site).value_or(architecture.scores);
  options.normalize = normalizes(site, options.scores);
  options.select_by_logits = architecture.selects_by_logits;
  choose_groups(site, options);
  options.scale = static_cast<float>(routing_number(site, scale_keys, architecture.scale, 1)) *
                  share_of_each(site);
  router.logits.softcap =
      static_cast<float>(routing_number(site, softcap_keys, architecture.softcap, 0));
  check_route_options("its settings", options, info.expert_count);
  if (site.known) return;
  if (const std::string other = site.settings.first_with_effect(may_change_routing);
      !other.empty()) {
    fail(other, ", and what that does in ", site.model(), " is not known");
  }
  if (!stated_scores(site))
    site.refuse_to_guess("how logits become scores", "scoring_func=softmax");
  if (!site.settings.flag(normalize_keys)) {
    site.refuse_to_guess("whether the scores of " + concatenate(options.scores) +
                             " (scoring_func) are divided by their sum",
                         "norm_topk_prob=true");
  }
}

void find_shared(Site& site, const LayerInfo& info, StoredRouter& router) {
  router.options.scale = share_of_each(site);
  const StoredTensor* gate = find_module(site.ledger.store(), site.blocks.main, shared_gate_names);
  if ((gate != nullptr) != site.architecture.gates_shared) {
    if (gate == nullptr) fail("its gate is missing from the checkpoint");
    fail("how ", site.model(), " uses ", quote(gate->name), " is not known");
  }
  if (!site.known && !site.settings.text(combination_keys)) {
    site.refuse_to_guess("whether it is added to the routed experts or averaged with them",
                         "shared_expert_combination_strategy=sum");
  }
  if (gate == nullptr) return;
  if (float_format(gate->dtype)) {
    // GGUF keeps the one row as a vector.
    check_floats(gate, info.hidden_size, "its gate");
    router.weights = {gate, *float_format(gate->dtype), {1, info.hidden_size}};
  } else {
    router.weights = find_weights_alone(site.ledger.store(), std::string(module_of(gate->name)));
    if (router.weights->shape != Shape{1, info.hidden_size}) fail(gate->label(), " is not one row");
  }
  router.options.scores = Scores::sigmoid;
  router.options.normalize = false;
}

std::string summary_of(const StoredRouter& router) {
  const RouteOptions& options = router.options;
  std::ostringstream text;
  text << to_string(options.scores);
  if (router.selection_bias != nullptr) text << ", selection bias";
  if (options.groups > 1)
    text << ", best " << options.top_groups << " of " << options.groups << " groups";
  if (options.normalize) text << ", normalized";
  if (options.scale != 1) text << ", times " << options.scale;
  if (router.expert_scales != nullptr) text << ", a scale for each expert";
  return text.str();
}

std::vector<float> floats_of(const StoredTensor* tensor) {
  return tensor == nullptr ? std::vector<float>() : tensor->to_floats().values;
}

}  // namespace

StoredRouter resolve_router(Site& site, LayerInfo& info) {
  const bool routed = site.role == Role::routed &&
                      (info.expert_count > 1 ||
                       find_module(site.ledger.store(), site.block, router_names) != nullptr);
  info.top_k = info.expert_count == 1
                   ? 1
                   : site.settings.count(top_k_keys)
                         .value_or(std::min(site.architecture.default_top_k, info.expert_count));
  if (info.top_k > info.expert_count) {
    fail("the checkpoint is inconsistent: its settings choose ", info.top_k,
         " experts per token, and ", quote(info.name), " has ", info.expert_count);
  }
  StoredRouter router;
  try {
    if (routed) find_routed(site, info, router);
    if (site.role == Role::shared) find_shared(site, info, router);
    if (router.weights) info.routing = summary_of(router);
  } catch (const Error& error) {
    router = {};
    router.refusal = std::string("the router cannot run: ") + error.what();
    info.notes.push_back(router.refusal);
  }
  info.has_router = router.refusal.empty();
  if (routed) {
    for (const std::string_view prefix : router_prefixes) {
      site.ledger.take_under(site.block.prefix + std::string(prefix));
    }
  }
  return router;
}

Router read_router(const StoredRouter& router, std::int64_t hidden_size, std::int64_t top_k) {
  RouteOptions options = router.options;
  options.top_k = top_k;
  if (!router.weights) return {Tensor(Format::float32, {1, hidden_size}), {}, options};

  Tensor weights = dequantize(read_all(*router.weights));
  const Shape shape = weights.shape();
  if (router.input_scales != nullptr) {
    const std::vector<float> scales = floats_of(router.input_scales);
    const float common = 1 / std::sqrt(static_cast<float>(shape.columns));
    auto* values = static_cast<float*>(weights.view().data);
    for (std::int64_t i = 0; i < shape.rows * shape.columns; ++i) {
      values[i] *= scales[i % shape.columns] * common;
    }
  }
  std::vector<float> bias = floats_of(router.bias);
  bias.resize(shape.rows);
  const std::vector<float> selection_bias = floats_of(router.selection_bias);
  const std::vector<float> expert_scales = floats_of(router.expert_scales);
  options.selection_bias = selection_bias;
  options.expert_scales = expert_scales;
  return {weights, View(bias.data(), {shape.rows}), options, router.logits};
}

}  // namespace tilefold::detail
