"""Every mixture-of-experts model of the installed transformers, tiny, random and not neutral."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING, model_type_to_module_name

HIDDEN, EXPERTS, TOP_K, LAYERS = 64, 8, 3, 4
TOKENS = torch.arange(16)[None] * 5 % 67 + 3

# The first pattern that matches the whole name of a setting gives its value.
SETTINGS = {
    "(text_|out_|projection_|projector_)?hidden_size": HIDDEN,
    "adapter_input_size|d_model|ple_embed_dim": HIDDEN,
    "(projector_(in|out)put|vision_output|output|projection_hidden|adapter_(in|out))_dims?": HIDDEN,
    "num_hidden_layers|n_layers|num_layers": LAYERS,
    "depth|(en|de)coder_layers|num_decoder_layers": 2,
    "(padded_|unpadded_)?vocab_size(_per_layer_input)?": 96,
    "moe_intermediate_size|expert_ffn_hidden_size|moe_hidden_size": 32,
    r"\w*intermediate_size\w*|\w*ffn_(hidden_size|dim)|d_ff|share_expert_dim|mlp_dim": 96,
    r"(num|n|\w+coder)_(\w*attention_)?heads|num_key_value_heads|swa_num_\w+_heads": 2,
    r"(index|indexer|linear)_(n|num)\w*_heads": 2,
    r"(global_|swa_|index_|indexer_|linear_|linear_key_|linear_value_|v_)?head_dim": 32,
    "kv_channels|d_kv": 32,
    "qk_(nope|rope)_head_dim|rotary_dim": 16,
    "(q|kv|o)_lora_rank|hc_lowrank|router_hidden_size|hidden_size_per_layer_input": 32,
    "(num_local|num|n_routed|moe_num)_experts": EXPERTS,
    "num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": TOP_K,
    "(n|num|moe_num)_shared_experts": 2,
    "n_group|num_expert_group": 4,
    "topk_group": 2,
    "(moe_)?route[dr]_scaling_factor|route_scale": 1.75,
    "swiglu_limit": 0.75,
    "swiglu_alpha": 1.25,
    "swiglu_limits|expert_swiglu_limit_list": [0.5, 0.0, 0.75, 1.0],
    "swiglu_limits_shared|share_expert_swiglu_limit_list": [1.0, 0.5, 0.0, 0.25],
    "moe_router_logit_softcapping": 2.0,
    "topk_method": "group_limited_greedy",
    "first_k_dense_replace|num_dense_layers": 1,
    "enable_moe_block": True,
    "(pad|bos|eos)_token_id": 0,
    "max_position_embeddings|max_seq_len": 256,
    "mamba_(n|num)_heads": 4,
    "mamba_(d_head|head_dim)": 32,
    "mamba_d_state|ssm_state_size|mamba_chunk_size|chunk_size|mamba_dt_rank": 8,
    "ngram_vocab_size_base": 128,
    "split_ngram_parts|zero_expert_num|n_groups|o_groups": 2,
    "position_embedding_size|downsample_hidden_size|merged_hidden_size": 64,
}

# What a type of model needs besides. None leaves a setting at its default.
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
ONE_DENSE = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
SAM = {"downsample_channels": [32, HIDDEN], "output_channels": 32}


def mrope(*sections):
    return {"rope_parameters": {"rope_theta": 1e4, "mrope_section": list(sections)}}


SPECIAL = {
    "bailing_hybrid": {"layer_group_size": 2},
    "cohere2_moe": {"expert_selection_fn": "sigmoid"},
    "DbrxAttentionConfig": {"rope_theta": 1e4, "clip_qkv": 8.0, "model_type": None},
    "DbrxFFNConfig": {"model_type": None},
    "deepseek_ocr2_sam_vision_model": SAM,
    "deepseek_ocr2_text": ONE_DENSE,
    "doge": {"is_moe": True, "num_experts": 16},
    "dots3_note_text": {"layer_types": ["full_attention"] * LAYERS},
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"] * LAYERS, "per_layer_config": {}},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 64]} | mrope(6, 6, 4),
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3n_text": {
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
    "glm4v_moe_text": mrope(2, 3, 3),
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "granitemoehybrid": HYBRID,
    "hy_v4_vl_text": mrope(2, 3, 3),
    "inkling_vision": {"patch_size": 4},
    "inkling_audio": {"n_mel_bins": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "muse_spark_audio": {"hidden_sizes": [32] * 4, "depths": [1] * 4},
    "nllb-moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 4},
    "siglip_vision_model": {"image_size": 32},
    "step3p5": {"sliding_window": 8},
    "unlimited_ocr_sam_vision_model": SAM,
    "zaya": {"num_experts_per_tok": 1},
}


def model_types():
    """Maps each type of model that has experts, and a head, to its class's name."""
    has_experts = re.compile(r"^class \w*(Experts|MoE|Moe)\(|=\"deepseek_v3\"\)", re.MULTILINE)
    folders = {
        file.parent.name
        for kind in ("modeling", "configuration")
        for file in Path(transformers.__file__).parent.glob(f"models/*/{kind}_*.py")
        if has_experts.search(file.read_text())
    }
    classes = {
        **modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    names = {name for kind, name in classes.items() if model_type_to_module_name(kind) in folders}
    return {kind: name for kind, name in sorted(classes.items()) if name in names}


def tiny_settings(config_class):
    settings = {}
    for field in dataclasses.fields(config_class):
        value = next((v for key, v in SETTINGS.items() if re.fullmatch(key, field.name)), None)
        settings[field.name] = value
    for name, part in config_class.sub_configs.items():
        if part is transformers.AutoConfig:
            part = type(getattr(config_class(), name))
        if dataclasses.is_dataclass(part):
            settings[name] = tiny_settings(part) | {"model_type": part.model_type}
    settings |= SPECIAL.get(config_class.model_type or config_class.__name__, {})
    return {name: value for name, value in settings.items() if value is not None}


def randomize(model):
    """Large enough for clamps to bite, and for every bias and scale to show."""
    for name, each in model.state_dict().items():
        if not each.is_floating_point():
            continue
        if each.ndim > 1 and "bias" not in name:
            each.normal_(std=0.125)
        elif "bias" in name and "dt_" not in name:
            each.normal_(std=0.1)
        elif name.endswith("scale"):
            each.uniform_(0.5, 1.5)
    return model.eval().requires_grad_(False)


def build(kind, class_name, **changes):
    torch.manual_seed(1)
    config_class = CONFIG_MAPPING[kind]
    config = config_class(**tiny_settings(config_class) | changes)
    with torch.device("meta"):
        size = sum(each.numel() for each in getattr(transformers, class_name)(config).parameters())
    assert size < 20e6, f"{kind} has {size} parameters: it needs smaller settings"
    return randomize(getattr(transformers, class_name)(config))


def logits(model):
    inputs = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    torch.manual_seed(2)  # a diffusion model draws its canvas
    with torch.no_grad():
        return model(input_ids=TOKENS, **inputs).logits.float()
