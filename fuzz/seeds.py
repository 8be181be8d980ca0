"""Writes a few valid inputs for each fuzz target: `python fuzz/seeds.py FOLDER`."""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

#: The targets that read their input as a series of choices.
MADE_UP = ("layers", "operators", "borrowed", "attention", "recurrent", "program", "c_header")

CONFIG = {
    "model_type": "qwen3_moe",
    "hidden_act": "silu",
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "norm_topk_prob": True,
    "time_step_limit": [0.0, float("inf")],
    "text_config": {"swiglu_limit": 7.0, "feed_forward_proj": "gated-gelu", "n_group": 1},
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "config_groups": {
            "group_0": {"weights": {"group_size": 32, "type": "int", "num_bits": 4}},
            "group_1": {"weights": {"strategy": "block", "block_structure": [2, 4]}},
        },
    },
}

E4M3, ONE = ml_dtypes.float8_e4m3fn, np.ones((), np.float32)
ZEROS_AND_SCALES: dict[str, np.ndarray] = {
    "qzeros": np.full((1, 1), 0x77777777, np.int32),
    "scales": np.ones((1, 8), np.float16),
}
#: For each of the published schemes: its settings, and the tensors of a module of 8 x 8 weights.
SCHEMES: dict[str, tuple[dict[str, object], dict[str, np.ndarray]]] = {
    "fp8": (
        {"quant_method": "fp8", "weight_block_size": [3, 5]},
        {
            "weight": np.ones((8, 8), E4M3),
            "weight_scale_inv": np.ones((3, 2), np.float32),
            "input_scale": ONE,
        },
    ),
    "modelopt": (
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {
            "weight": np.ones((8, 4), np.uint8),
            "weight_scale": np.ones((8, 1), E4M3),
            "weight_scale_2": ONE,
        },
    ),
    "nvfp4": (
        {},
        {
            "weight_packed": np.ones((8, 4), np.uint8),
            "weight_scale": np.ones((8, 1), E4M3),
            "weight_global_scale": ONE,
        },
    ),
    "packed": (
        {"config_groups": {"a": {"weights": {"type": "int", "num_bits": 4, "symmetric": False}}}},
        {
            "weight_packed": np.ones((8, 1), np.int32),
            "weight_scale": np.ones((8, 1), np.float16),
            "weight_zero_point": np.ones((1, 1), np.int32),
            "weight_shape": np.array([8, 8]),
            "weight_g_idx": np.zeros(8, np.int32),
        },
    ),
    "gptq": (
        {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": {"a": {"bits": 8}}},
        {"qweight": np.ones((1, 8), np.int32), "g_idx": np.zeros(8, np.int32), **ZEROS_AND_SCALES},
    ),
    "awq": (
        {"quant_method": "awq", "bits": 4, "version": "gemm"},
        {"qweight": np.ones((8, 1), np.int32), **ZEROS_AND_SCALES},
    ),
}


def write_safetensors(folder: Path) -> None:
    floats: dict[str, np.ndarray] = {
        "h.0.gate_up_proj": np.ones((2, 2, 2), np.float16),
        "h.0.down_proj": np.ones((2, 2, 1), np.float32),
        "h.0.gate.weight": np.ones((2, 2), np.float16),
        "empty": np.ones((0, 3), np.int64),
    }
    save_file(floats, folder / "floats", {"tilefold.config": '{"num_experts_per_tok":1}'})
    for name, codes, scales in (("int8", np.int8, np.float32), ("mxfp4", np.uint8, np.uint8)):
        columns = 2 if name == "int8" else 1
        tensors = {f"w{i}.weight": np.ones((2, columns), codes) for i in (1, 2, 3)}
        tensors |= {f"w{i}.weight_scale": np.ones((2, 1), scales) for i in (1, 2, 3)}
        save_file(tensors, folder / name)
    for name, (settings, module) in SCHEMES.items():
        tensors = {f"w{i}.{leaf}": each for i in (1, 2, 3) for leaf, each in module.items()}
        config = json.dumps({"quantization_config": settings})
        save_file(tensors, folder / name, {"tilefold.config": config})


def write_gguf(folder: Path) -> None:
    for kind, size in (("F16", 2), ("Q8_0", 32), ("MXFP4", 32), ("NVFP4", 64)):
        dtype = gguf.GGMLQuantizationType[kind]
        writer = gguf.GGUFWriter(folder / kind, "gpt-oss")
        writer.add_custom_alignment(8)
        writer.add_expert_used_count(1)
        writer.add_array("nested", [["a", "b"], [1.5]])
        for name in ("gate", "up", "down"):
            if kind == "NVFP4":
                data = np.ones((1, size, 36), np.uint8)
                writer.add_tensor(f"blk.0.ffn_{name}_exps.scale", ONE.reshape(1))
            else:
                data = gguf.quants.quantize(np.ones((1, size, size), np.float32), dtype)
            writer.add_tensor(f"blk.0.ffn_{name}_exps.weight", data, raw_dtype=dtype)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def main(root: Path) -> None:
    for name in ("safetensors", "gguf", "npy", "config", *MADE_UP):
        (root / name).mkdir(parents=True, exist_ok=True)
    write_safetensors(root / "safetensors")
    write_gguf(root / "gguf")
    for index, dtype in enumerate(("<f2", ">f4", "<f8")):
        np.save(root / "npy" / f"{index}.npy", np.ones((2, 3), dtype, order="F" if index else "C"))
    (root / "config" / "config").write_text(json.dumps(CONFIG))
    (root / "config" / "index").write_text(json.dumps({"weight_map": {"a": "./x/y.safetensors"}}))
    for name, (settings, _) in SCHEMES.items():
        (root / "config" / name).write_text(json.dumps({"quantization_config": settings}))
    random = np.random.default_rng(0)
    for index in range(50):
        for name in MADE_UP:
            (root / name / str(index)).write_bytes(random.bytes(128))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
