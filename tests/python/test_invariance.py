"""Whole models give the same bits however their tokens are batched."""

import copy
import functools
import sys
import warnings

import pytest
import torch
import transformers

from tilefold.torch import _direct
from tilefold.transformers import convert, from_pretrained

SIZES = {"vocab_size": 99, "hidden_size": 72, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = {**SIZES, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 44}
MOE = {**LLAMA, "num_local_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
LATENT = {"q_lora_rank": 24, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
CONFIGS = {
    "gpt_oss": {**MOE, "sliding_window": 9},
    "qwen3_moe": {**MOE, "num_experts": 6, "norm_topk_prob": True},
    "deepseek_v3": {
        **MOE,
        **LATENT,
        "head_dim": 8,
        "v_head_dim": 12,
        "num_key_value_heads": 4,
        "n_routed_experts": 6,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    },
    "llama": {**LLAMA, "tie_word_embeddings": True},
    # It passes its mask by name, and gates its attention with a sigmoid.
    "afmoe": {**MOE, "num_experts": 6, "sliding_window": 9},
    "gemma2": {**LLAMA, "sliding_window": 9, "attn_logit_softcapping": 0.5},
    "qwen3_5_text": {
        **LLAMA,
        **HYBRID,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 24,
    },
    "granitemoehybrid": {
        **MOE,
        **HYBRID,
        "head_dim": 18,
        "shared_intermediate_size": 40,
        "mamba_n_heads": 6,
        "mamba_d_state": 16,
        "mamba_chunk_size": 8,
    },
    "lfm2": {**LLAMA, "layer_types": ["conv", "full_attention"]},
}
TOKENS = (torch.arange(70) * 37 % 97 + 1)[None]


def build(kind, dtype=torch.float32, config=None, **options):
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(kind, **config or CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, **options)
    for name, each in model.named_parameters():
        each.data.normal_(1 if "norm" in name else 0, 0.15)
    return model.eval()


def quietly_converted(model, *arguments, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The bits")
        return convert(model, *arguments, **options)


def in_chunks(model, size, cache=None):
    cache = cache or transformers.DynamicCache(config=model.config)
    parts = [model(each, cache=cache).logits for each in TOKENS.split(size, dim=1)]
    return torch.cat(parts, dim=1)


def left_padded(model):
    length = TOKENS.shape[1]
    tokens = torch.randint(99, (3, length + 13))
    tokens[1, 13:] = TOKENS
    mask = torch.arange(length + 13) >= torch.tensor([[0], [13], [60]])
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    return model(tokens, attention_mask=mask, position_ids=positions).logits[1:2, 13:]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_logits_have_the_same_bits_every_way(kind, dtype, set_threads):
    model = quietly_converted(build(kind, dtype))
    assert model.config._attn_implementation == "tilefold"
    set_threads(1)
    alone = model(TOKENS).logits
    assert alone.isfinite().all()
    assert torch.equal(in_chunks(model, 1), alone)
    set_threads(3)
    assert torch.equal(model(TOKENS).logits, alone)
    assert torch.equal(left_padded(model), alone)
    assert torch.equal(in_chunks(model, 23), alone)
    assert torch.equal(in_chunks(model, 23, transformers.StaticCache(model.config, 90)), alone)
    with torch.enable_grad():
        assert torch.equal(copy.deepcopy(model)(TOKENS).logits, alone)


@pytest.mark.parametrize("kind", CONFIGS)
@torch.no_grad()
def test_the_values_are_those_of_eager_attention(kind):
    theirs = build(kind, attn_implementation="eager")
    ours = quietly_converted(copy.deepcopy(theirs), None, attn_implementation="tilefold")
    torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits, atol=1e-3, rtol=0)
    weights = [each(TOKENS, output_attentions=True).attentions for each in (ours, theirs)]
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


@torch.no_grad()
def test_routers_and_the_head_keep_their_weights_and_follow_changes():
    model = build("qwen3_moe")
    router, head = model.model.layers[0].mlp.gate.weight, model.lm_head.weight
    values = router.clone()
    convert(model)
    assert model.model.layers[0].mlp.gate.weight is router and torch.equal(router, values)
    twin, before = copy.deepcopy(model), model(TOKENS).logits
    head.mul_(2)
    assert torch.equal(model(TOKENS).logits, 2 * before)
    assert torch.equal(twin(TOKENS).logits, before)


def test_a_cache_grows_in_place_and_its_copies_go_their_own_ways():
    model = convert(build("llama"))
    cache = transformers.DynamicCache(config=model.config)
    with torch.inference_mode():
        alone = model(TOKENS).logits
        model(TOKENS[:, :8], cache=cache)
        model(TOKENS[:, 8:9], cache=cache)
    with torch.no_grad():
        model(TOKENS[:, 9:10], cache=cache)
        address = cache.layers[0].keys.data_ptr()
        shallow = copy.copy(cache)
        shallow.layers = [copy.copy(each) for each in cache.layers]
        others = [shallow, copy.deepcopy(cache)]
        model(TOKENS[:, 10:12], cache=cache)
        assert cache.layers[0].keys.data_ptr() == address
        assert "update" not in vars(cache.layers[0])
        for other in others:
            model(TOKENS[:, 40:45], cache=other)
            other.crop(-5)
        for each, start in zip([*others, cache], [10, 10, 12], strict=True):
            assert torch.equal(model(TOKENS[:, start:], cache=each).logits, alone[:, start:])


@pytest.mark.parametrize(("kind", "fused"), [("llama", True), ("cohere", False)])
@torch.no_grad()
def test_only_a_rotation_with_the_same_bits_is_fused(kind, fused):
    """Cohere rotates neighbours instead of halves."""
    model = convert(build(kind, config=LLAMA))
    rotate = sys.modules[type(model).__module__].apply_rotary_pos_emb
    assert isinstance(rotate, functools.partial) == fused
    for step in [1, 2] if fused else []:
        q, k = torch.randn(2, 3, 5, 4, 10 * step)[..., ::step].transpose(2, 3)
        arguments = q, k[:, :2], *torch.randn(2, 1, 5, 10)
        assert (_direct.rotate_halves(*arguments) is None) == (step > 1)
        assert all(map(torch.equal, rotate(*arguments), rotate.args[0](*arguments)))


def test_gradients_reach_the_layers_that_stay_floats():
    theirs = build("llama", config={**LLAMA, "tie_word_embeddings": False})
    theirs.model.embed_tokens.requires_grad_(False)
    theirs.model.layers[0].requires_grad_(False)
    ours = convert(copy.deepcopy(theirs), None, skip=["layers.1"])
    for model in (ours, theirs):
        model(TOKENS, labels=TOKENS).loss.backward()
    gradients = [each.model.layers[1].self_attn.k_proj.weight.grad for each in (ours, theirs)]
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


def test_a_caller_who_names_another_attention_gets_it(tmp_path):
    build("llama").save_pretrained(tmp_path)
    models = {
        "tilefold": [from_pretrained(tmp_path)],
        "sdpa": [
            from_pretrained(tmp_path, attn_implementation="sdpa"),
            quietly_converted(build("llama"), attn_implementation="sdpa"),
        ],
        "eager": [quietly_converted(build("llama", attn_implementation="eager"))],
    }
    for name, each in models.items():
        assert {model.config._attn_implementation for model in each} == {name}


def test_attention_that_differs_from_the_models_own_is_not_used(monkeypatch):
    from transformers.models.gpt_oss import modeling_gpt_oss as source

    original = source.eager_attention_forward
    doubled = lambda *a, **k: (2 * original(*a, **k)[0], None)  # noqa: E731
    monkeypatch.setattr(source, "eager_attention_forward", doubled)
    with pytest.warns(UserWarning, match="matmul in GptOssAttention"):
        assert convert(build("gpt_oss")).config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("kind", "config", "cause"),
    [
        ("bloom", SIZES, "baddbmm in BloomAttention"),
        (
            "granitemoehybrid",
            CONFIGS["granitemoehybrid"] | {"time_step_limit": (0.1, 9.0)},
            "time_step_limit in ",
        ),
        ("llama", {**LLAMA, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
    ],
)
def test_one_warning_names_what_is_not_invariant_and_the_model_runs(kind, config, cause):
    theirs = build(kind, config=config)
    with pytest.warns(UserWarning, match=f"may depend on the batch.*{cause}") as caught:
        ours = convert(copy.deepcopy(theirs), None)
    assert [each.filename for each in caught] == [__file__]
    torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits, atol=1e-3, rtol=0)
