// The activation of a layer, from its architecture and its settings.
#include <cmath>

#include "checkpoint/layer.hpp"

namespace tilefold::detail {
namespace {

constexpr std::string_view activation_keys[] = {
    "dense_act_fn", "hidden_activation", "mlp_hidden_act", "hidden_act", "activation_function"};
constexpr std::string_view t5_keys[] = {"feed_forward_proj"};
constexpr std::string_view alpha_keys[] = {"swiglu_alpha"};
constexpr std::string_view routed_limit_keys[] = {"swiglu_limit", "swiglu_limits",
                                                  "expert_swiglu_limit_list", "swiglu_clamp_exp"};
constexpr std::string_view other_limit_keys[] = {
    "swiglu_limit", "swiglu_limits_shared", "share_expert_swiglu_limit_list", "swiglu_clamp_shexp"};
/// Gemma 3n's: the share that is dropped, and in GGUF its quantile.
constexpr std::string_view sparsity_keys[] = {"activation_sparsity_pattern"};
constexpr std::string_view quantile_keys[] = {"activation_sparsity_scale"};

bool multiplies_in_mlp(std::string_view name) { return name == "mlp_multipliers"; }

/// Whether a setting of an unknown model sounds as if it changed what the MLP computes.
bool may_change_mlp(std::string_view name) {
  return name.starts_with("situ_") || name.ends_with("glu_alpha") ||
         (contains_any(name, {"glu", "mlp", "ffn", "expert", "moe", "activation", "hidden"}) &&
          contains_any(name, {"limit", "clamp", "clip", "softcap", "multiplier"}));
}

void refuse_other_steps(const Site& site) {
  const LayerSettings& settings = site.settings;
  const auto refuse = [&](const std::string& setting, const std::string& why) {
    if (!setting.empty()) fail(quote(site.block.name()), " cannot run: ", setting, ", and ", why);
  };
  const char* sparsity = "dropping the smaller activations is not supported";
  if (settings.number(sparsity_keys).value_or(0) != 0) {
    refuse(settings.quoted(sparsity_keys), sparsity);
  }
  if (settings.number(quantile_keys).value_or(-HUGE_VAL) != -HUGE_VAL) {
    refuse(settings.quoted(quantile_keys), sparsity);
  }
  refuse(settings.first_with_effect(multiplies_in_mlp), "such multipliers are not supported");
  if (!site.known) {
    refuse(settings.first_with_effect(may_change_mlp),
           "what that does in " + site.model() + " is not known");
  }
}

std::string activation_name(const Site& site, bool gated) {
  if (const std::optional<std::string> name = site.settings.text(activation_keys)) {
    // The first Gemma's files say "gelu" for its approximation.
    return *name == "gelu" && site.type == "gemma" ? "gelu_pytorch_tanh" : *name;
  }
  if (const std::optional<std::string> t5 = site.settings.text(t5_keys)) {
    return *t5 == "gated-gelu" ? "gelu_new" : t5->substr(t5->find('-') + 1);
  }
  // A family's usual function says nothing of a member that lacks the family's gate.
  if (site.known && (gated || !site.architecture.gated)) {
    return std::string(site.architecture.activation);
  }
  site.refuse_to_guess("the activation of " + quote(site.block.name()),
                       gated ? "hidden_act=silu" : "hidden_act=relu");
}

ActivationKind kind_of(const std::string& name, bool gated) {
  using enum ActivationKind;
  if (is_one_of(name, {"silu", "swish", "swiglu"})) return gated ? swiglu : silu;
  if (is_one_of(name, {"gelu", "gelu_python"})) return gated ? geglu : gelu;
  if (is_one_of(name, {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_tanh"})) {
    return gated ? geglu_tanh : gelu_tanh;
  }
  if (name == "relu" && !gated) return relu;
  if (name == "relu2" && !gated) return relu2;
  fail("the ", gated ? "gated " : "", "activation ", quote(name), " is not supported");
}

}  // namespace

Activation resolve_activation(const Site& site, bool gated) {
  refuse_other_steps(site);
  const Architecture& architecture = site.architecture;
  const Spellings limit_keys = site.role == Role::routed ? routed_limit_keys : other_limit_keys;
  const auto limit =
      static_cast<float>(site.settings.number(limit_keys).value_or(architecture.default_limit));
  if (architecture.clamp == Clamp::gpt_oss && gated) {
    Activation activation = ActivationKind::swiglu_clamped;
    activation.alpha =
        static_cast<float>(site.settings.number(alpha_keys).value_or(activation.alpha));
    if (limit > 0) activation.limit = limit;
    return activation;
  }

  const ActivationKind kind = kind_of(activation_name(site, gated), gated);
  if (!(limit > 0) || site.role > architecture.clamps_up_to) return kind;
  if (architecture.clamp == Clamp::none || kind != ActivationKind::swiglu) {
    // Models differ in what they clamp, and only their type tells.
    fail(quote(site.block.name()), " cannot run: ", site.settings.quoted(limit_keys), ", and how ",
         site.model(), " clamps ", kind, " is not known");
  }
  return {architecture.clamp == Clamp::inputs ? ActivationKind::swiglu_clamped
                                              : ActivationKind::swiglu_capped,
          /*its_alpha=*/1, limit, /*its_shift=*/0};
}

}  // namespace tilefold::detail
