"""ggml's types, as the gguf package decodes them, alone and mixed within a layer."""

import struct

import gguf
import numpy as np
import pytest
import torch
from cli_support import error, refusal, report

import tilefold

E, SIZE = 3, 256
TYPES = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
MIXES = [("Q4_K", "Q4_K", "Q6_K"), ("Q5_K", "IQ4_XS", "Q8_0"), ("Q8_0", "MXFP4", "Q5_1")]
MIXES += [("Q2_K", "Q3_K", "IQ3_S"), ("IQ2_XXS", "IQ2_XS", "IQ3_XXS"), ("IQ1_S", "IQ1_M", "IQ2_S")]
MIXES += [("TQ1_0", "TQ2_0", "Q4_K")]


def random_blocks(rng, kind):
    """Any bytes but those that make a weight huge or not finite, and their values."""
    dtype = gguf.GGMLQuantizationType[kind]
    values, size = gguf.GGML_QUANT_SIZES[dtype]
    pool = rng.integers(256, size=(4000, size), dtype=np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.quants.dequantize(pool, dtype)).max(axis=1)
    pool = pool[(largest > 1e-3) & (largest < 0.5)]
    data = rng.choice(pool, (E, SIZE, SIZE // values)).reshape(E, SIZE, -1)
    return data, gguf.quants.dequantize(data, dtype)


def write(path, kinds):
    rng, writer, stacks = np.random.default_rng(0), gguf.GGUFWriter(path, "qwen3moe"), []
    writer.add_expert_used_count(2)
    router = rng.standard_normal((E, SIZE), np.float32) / 16
    writer.add_tensor("blk.0.ffn_gate_inp.weight", router)
    for name, kind in zip(("gate", "up", "down"), kinds, strict=True):
        data, values = random_blocks(rng, kind)
        writer.add_tensor(
            f"blk.0.ffn_{name}_exps.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind]
        )
        stacks.append(torch.from_numpy(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return torch.from_numpy(router), *stacks


@pytest.mark.parametrize("kinds", [(each,) * 3 for each in TYPES] + MIXES, ids="+".join)
def test_a_layer_runs_as_it_is_stored(tmp_path, kinds):
    router, gate, up, down = write(tmp_path / "m.gguf", kinds)
    x = torch.randn(5, SIZE, generator=torch.Generator().manual_seed(0))
    top = (x @ router.T).topk(2)
    hidden = torch.nn.functional.silu(x @ gate.mT) * (x @ up.mT)
    shares = torch.zeros(5, E).scatter(1, top.indices, top.values.softmax(1))
    expected = torch.einsum("te,eth->th", shares, hidden @ down.mT)

    np.save(tmp_path / "x.npy", x.numpy())
    files = ["--input", tmp_path / "x.npy", "--output", tmp_path / "y.npy"]
    facts = report("run", tmp_path / "m.gguf", *files, "--seconds", 0)
    y = torch.from_numpy(np.load(tmp_path / "y.npy"))
    assert facts["fault"] is None
    assert error(y, expected) < 0.03
    assert facts["error"] == pytest.approx(error(y[[0, 1, 2, 4]], expected[[0, 1, 2, 4]]), rel=0.01)
    assert set(report("info", tmp_path / "m.gguf")["layers"][0]["dtypes"]) == set(kinds)

    checkpoint = tilefold.Checkpoint(tmp_path / "m.gguf")
    assert torch.equal(checkpoint.load_experts()(x, *checkpoint.load_router()(x)), y)
    stored = checkpoint.read_weights("blk.0.ffn_up_exps")
    assert stored.format == kinds[1].lower()
    np.testing.assert_allclose(stored.dequantize(), up, atol=1e-7)


@pytest.mark.parametrize("format", tilefold._native.BLOCKS)
def test_a_file_may_hold_every_type(tmp_path, format):
    """The gguf package does not know the newest types, so each number is tried in the header."""
    values, size = tilefold._native.BLOCKS[format]
    name = format.removeprefix("ggml_").upper()
    header = b"GGUF" + struct.pack("<IQQQ8sIQQ", 3, 1, 0, 8, b"w.weight", 2, SIZE, 1)
    found = []
    for number in range(64):
        path = tmp_path / f"{number}.gguf"
        path.write_bytes((header + struct.pack("<IQ", number, 0)).ljust(4096, b"\0"))
        found += [each.nbytes for each in tilefold.Checkpoint(path).tensors() if each.dtype == name]
    assert found == [SIZE // values * size], f"src/checkpoint/gguf.cpp needs a row for {name}"


def test_other_types_are_named(tmp_path):
    path = tmp_path / "m.gguf"
    write(path, ("Q4_K", "Q4_K", "Q8_0"))
    shape = np.uint64([SIZE, SIZE, E]).tobytes()
    q8_0, i8 = np.uint32(8).tobytes(), np.uint32(24).tobytes()
    path.write_bytes(path.read_bytes().replace(shape + q8_0, shape + i8))
    assert "I8" in refusal("run", path)


def test_a_file_that_is_cut_short_or_has_broken_blocks(tmp_path):
    path = tmp_path / "m.gguf"
    write(path, MIXES[0])
    whole = path.read_bytes()
    path.write_bytes(whole[:-100])
    assert "truncated" in refusal("run", path)
    path.write_bytes(
        whole.replace(np.uint64([SIZE, SIZE, E]).tobytes(), np.uint64([128, SIZE, E]).tobytes())
    )
    assert "not whole blocks of 256" in refusal("run", path)
