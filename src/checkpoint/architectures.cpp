#include "checkpoint/architectures.hpp"

#include <span>

#include "checkpoint/text.hpp"

namespace tilefold::detail {
namespace {

constexpr Has maybe = Has::maybe;
constexpr Has always = Has::always;
constexpr Scores sigmoid = Scores::sigmoid;
constexpr std::string_view gelu_tanh_name = "gelu_pytorch_tanh";

// clang-format off
/// By the `model_type` of config.json.
constexpr Architecture transformers_architectures[] = {
    // Dense
    {.types = "cohere cohere2 ernie4_5 exaone4 falcon_h1 glm glm4 granite hunyuan_v1_dense lfm2 llama "
              "ministral mistral olmo olmo2 olmo3 phi3 qwen2 qwen3 qwen3_5 seed_oss smollm3"},
    {.types = "gemma gemma2 gemma3 gemma3n", .activation = gelu_tanh_name},
    {.types = "t5", .activation = "relu"},
    {.types = "arcee nemotron", .activation = "relu2", .gated = false},

    // Softmax
    {.types = "aria granitemoe granitemoe_swa granitemoehybrid granitemoeshared hunyuan_v1_moe minimax "
              "mixtral qwen3_vl_moe"},
    {.types = "jamba", .normalizes = Normalizes::never},
    {.types = "jetmoe", .output_bias = "bias"},
    {.types = "flex_olmo olmoe qwen3_moe", .normalizes = Normalizes::on_request},
    {.types = "lara_mini mellum qwen3_omni_moe", .normalizes = Normalizes::by_default},
    {.types = "qwen2_moe", .normalizes = Normalizes::on_request, .gates_shared = true},
    {.types = "qwen3_next qwen4_exp qwen4_moe", .normalizes = Normalizes::by_default, .gates_shared = true},
    {.types = "qwen3_5_moe", .gates_shared = true},
    {.types = "gpt_oss", .interleaved = true, .turns_stacks = true,
     .clamp = Clamp::gpt_oss, .default_limit = 7, .default_top_k = 4},
    {.types = "openai_privacy_filter", .turns_stacks = true, .clamp = Clamp::gpt_oss, .default_limit = 7},
    {.types = "ernie4_5_moe", .selection_bias = always},
    {.types = "deepseek_ocr2 deepseek_v2 unlimited_ocr",
     .normalizes = Normalizes::never, .groups = maybe, .group_top_k = 1, .scale = maybe},
    {.types = "mistral4", .normalizes = Normalizes::by_default, .groups = maybe, .scale = maybe},
    {.types = "mistral_large4", .groups = maybe, .scale = maybe},
    {.types = "diffusion_gemma gemma4", .activation = gelu_tanh_name, .gemma_router = true,
     .around = "pre_feedforward_layernorm_2 post_feedforward_layernorm_2"},
    {.types = "cohere2_moe",
     .scores_vary = true, .normalizes = Normalizes::softmax_or_by_default, .averages_shared = true},

    // Sigmoid
    {.types = "flint", .scores = sigmoid, .normalizes = Normalizes::by_default},
    {.types = "llama4", .turns_stacks = true, .weighs_inputs = true,
     .scores = sigmoid, .normalizes = Normalizes::never},
    {.types = "minimax_m2", .scores = sigmoid, .selection_bias = always},
    {.types = "afmoe hy_v3", .scores = sigmoid, .selection_bias = always, .scale = always},
    {.types = "laguna", .scores = sigmoid, .selection_bias = always, .scale = maybe, .softcap = maybe},
    {.types = "lfm2_moe",
     .scores = sigmoid, .normalizes = Normalizes::by_default, .selection_bias = maybe, .scale = maybe},
    {.types = "kolibri1 kolibri1_1",
     .scores = sigmoid, .normalizes = Normalizes::on_request, .selection_bias = always,
     .selection_bias_name = "moe.router.expert_bias", .selects_by_logits = true},
    {.types = "minimax_m3_vl", .clamp = Clamp::gpt_oss, .default_limit = 7,
     .scores = sigmoid, .selection_bias = always, .scale = always},
    {.types = "step3p5", .clamp = Clamp::outputs,
     .scores = sigmoid, .selection_bias = always, .scale = maybe},

    // Sigmoid in groups, as DeepSeek-V3
    {.types = "beam deepseek_v3 deepseek_v32 kimi_k2",
     .scores = sigmoid, .normalizes = Normalizes::by_default, .selection_bias = always,
     .groups = always, .scale = always},
    {.types = "axk1",
     .scores = sigmoid, .normalizes = Normalizes::by_default, .selection_bias = always,
     .groups = always, .scale = always, .around = "post_mlp_layernorm"},
    {.types = "axk2 exaone_moe glm4_moe_lite glm_moe_dsa kimi_linear minicpm5_moe param2moe sarvam_mla "
              "sarvam_moe",
     .scores = sigmoid, .normalizes = Normalizes::by_default, .selection_bias = always,
     .groups = maybe, .scale = always},
    {.types = "dots3_note glm4_moe glm4v_moe mimo_v2_flash solar_open",
     .scores = sigmoid, .normalizes = Normalizes::by_default, .selection_bias = always,
     .groups = maybe, .scale = maybe},
    {.types = "dots1",
     .scores = sigmoid, .normalizes = Normalizes::on_request, .selection_bias = always,
     .groups = maybe, .scale = maybe},
    {.types = "glm5_next", .clamp = Clamp::inputs, .default_limit = 10,
     .scores = sigmoid, .normalizes = Normalizes::by_default, .selection_bias = always,
     .groups = maybe, .scale = always},
    {.types = "hy_v4 hy_v4_vl", .clamp = Clamp::inputs, .clamps_up_to = Role::routed, .default_limit = 10,
     .scores = sigmoid, .normalizes = Normalizes::by_default, .selection_bias = always,
     .groups = maybe, .scale = always},
    {.types = "bailing_hybrid", .clamp = Clamp::outputs, .clamps_up_to = Role::shared,
     .scores = sigmoid, .normalizes = Normalizes::by_default, .selection_bias = always,
     .groups = always, .scale = always},
    {.types = "nemotron_h", .activation = "relu2", .gated = false,
     .scores = sigmoid, .normalizes = Normalizes::by_default, .selection_bias = always,
     .groups = maybe, .scale = maybe, .around = "fc1_latent_proj fc2_latent_proj"},

    {.types = "deepseek_v4", .clamp = Clamp::inputs, .default_limit = 10,
     .scores = Scores::sqrt_softplus, .scores_vary = true, .selection_bias = always,
     .selection_bias_name = "gate.bias", .scale = always},

    // Known, but not wholly within reach
    {.types = "phimoe", .other_routing = "routes with SparseMixer"},
    {.types = "zaya", .other_routing = "routes with an MLP that carries a state from layer to layer"},
    {.types = "longcat_flash", .other_routing = "also routes to experts that pass their input on"},
    {.types = "inkling", .other_routing = "weighs its shared experts together with the chosen ones"},
    {.types = "inkling2 inkling2_loop", .other_experts = "caps its SwiGLU softly"},
    {.types = "ergo muse_spark", .other_experts = "has a norm after each expert"},
    {.types = "ernie4_5_vl_moe", .other_experts = "has separate experts for text and for images"},
    {.types = "dbrx", .other_experts = "keeps all its experts in one matrix"},
    {.types = "nllb-moe switch_transformers", .other_experts = "drops the tokens that an expert has no room for"},
};

/// By `general.architecture`. GGUF leaves less to the architecture, and more to its metadata.
constexpr Architecture gguf_architectures[] = {
    {.types = "dbrx ernie4_5 exaone4 glm4 granite granite_swa granitehybrid granitemoe hunyuan-dense "
              "hunyuan-moe lfm2 llama minimax-01 mistral3 olmo olmo2 qwen qwen2 qwen2vl qwen3 qwen35 "
              "qwen3moe qwen3vl qwen3vlmoe seed_oss smollm3"},
    {.types = "gemma gemma-embedding gemma-embedding2 gemma2 gemma3 gemma3n gemma4-assistant grok t5 t5encoder",
     .activation = gelu_tanh_name},
    {.types = "arcee nemotron", .activation = "relu2", .gated = false},
    {.types = "jamba llada-moe olmoe", .normalizes = Normalizes::never},
    {.types = "qwen2moe", .normalizes = Normalizes::never, .gates_shared = true},
    {.types = "qwen35moe qwen3next qwen4exp", .gates_shared = true},
    {.types = "deepseek", .normalizes = Normalizes::never, .scale = maybe},
    {.types = "gpt-oss", .clamp = Clamp::gpt_oss, .default_limit = 7, .default_top_k = 4},
    {.types = "ernie4_5-moe", .selection_bias = maybe},
    {.types = "gemma4", .activation = gelu_tanh_name, .gemma_router = true,
     .around = "pre_ffw_norm_2 post_ffw_norm_2"},
    {.types = "llama4", .weighs_inputs = true, .scores = sigmoid, .normalizes = Normalizes::never},
    {.types = "mimo2", .scores = sigmoid, .selection_bias = maybe, .groups = maybe},
    {.types = "lfm2moe minimax-m2", .scores = sigmoid, .scores_vary = true, .selection_bias = always},
    {.types = "kimi-linear",
     .scores = sigmoid, .scores_vary = true, .selection_bias = always, .groups = maybe, .scale = maybe},
    {.types = "bailingmoe bailingmoe2 deepseek2 deepseek32 dots1 exaone-moe mistral4",
     .scores_vary = true, .normalizes = Normalizes::on_request, .selection_bias = maybe,
     .groups = maybe, .scale = maybe},
    {.types = "afmoe glm-dsa glm4moe hy_v3",
     .scores = sigmoid, .scores_vary = true, .normalizes = Normalizes::on_request,
     .selection_bias = maybe, .groups = maybe, .scale = maybe},
    {.types = "step35", .clamp = Clamp::outputs,
     .scores = sigmoid, .scores_vary = true, .normalizes = Normalizes::on_request,
     .selection_bias = maybe, .groups = maybe, .scale = maybe},
    {.types = "deepseek4 glm5-next hy_v4", .clamp = Clamp::inputs,
     .scores = sigmoid, .scores_vary = true, .normalizes = Normalizes::on_request,
     .selection_bias = maybe, .groups = maybe, .scale = maybe},
    {.types = "nemotron_h nemotron_h_moe", .activation = "relu2", .gated = false,
     .scores = sigmoid, .normalizes = Normalizes::on_request, .selection_bias = maybe,
     .groups = maybe, .scale = maybe, .around = "ffn_latent_down ffn_latent_up"},
    {.types = "phimoe", .other_routing = "routes with SparseMixer"},
    {.types = "smallthinker", .activation = "relu", .other_routing = "routes before its attention"},
    {.types = "inkling2 inkling2_loop kimi-k3 kimi-k31", .other_experts = "caps its SwiGLU softly"},
};

/// The types of whole models that are exceptions to `transformers_finds_quantized`.
constexpr std::string_view renamed_plain_types =
    "dory exaone hrm_text lfm3 olmo_hybrid switch_transformers";
constexpr std::string_view portable_types =
    "afmoe axk1 beam cohere2_moe deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32 dots1 "
    "dots3_note_text ernie4_5_moe exaone_moe flex_olmo flint gemma3 glm4_moe glm4_moe_lite glm4v_moe "
    "glm_moe_dsa hunyuan_v1_moe hy_v3 jamba kolibri1 kolibri1_1 laguna lfm2_moe longcat_flash mellum "
    "mimo_v2_flash minicpm5_moe minimax minimax_m2 minimax_m3_vl mixtral olmoe qwen2_moe qwen3_5_moe "
    "qwen3_5_moe_text qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen4_exp qwen4_exp_text qwen4_moe "
    "qwen4_moe_text sarvam_mla solar_open";
// clang-format on

}  // namespace

const Architecture* find_architecture(std::string_view type, bool gguf) {
  constexpr std::string_view text_suffix = "_text";
  if (type.ends_with(text_suffix)) type.remove_suffix(text_suffix.size());
  using Table = std::span<const Architecture>;
  for (const Architecture& row : gguf ? Table(gguf_architectures) : transformers_architectures) {
    if (has_word(row.types, type)) return &row;
  }
  return nullptr;
}

bool transformers_finds_quantized(std::string_view type, bool plain) {
  return has_word(plain ? renamed_plain_types : portable_types, type) != plain;
}

}  // namespace tilefold::detail
