"""ggml's types against the gguf package's decoder."""

import gguf
import numpy as np
import pytest

import tilefold

SCALED_OTHERWISE = {"ggml_mxfp4", "ggml_nvfp4", "iq1_m"}
ODD_FACTORS = [0, -0.0, 6e-8, -3e-5, -1, 65504, -65504, np.inf, -np.inf, np.nan]


def ggml_type(format):
    return gguf.GGMLQuantizationType[format.removeprefix("ggml_").upper()]


def decoded(data, format):
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(data, ggml_type(format))


def is_decodable(kind):
    """tests/llama holds the other types to ggml's own decoder."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    try:
        return values > 1 and gguf.quants.dequantize(np.zeros(size, np.uint8), kind).size == values
    except NotImplementedError:
        return False


def factors_of(format):
    """Where a block has its float16 factors, which is wherever a NaN spoils a value."""
    size = gguf.GGML_QUANT_SIZES[ggml_type(format)][1]
    places = np.arange(0, size - 1, 2)
    blocks = np.full((len(places), size), 0x11, np.uint8)
    blocks[np.arange(len(places)), places + 1] = 0x7E
    return places[np.isnan(decoded(blocks, format)).any(axis=1)].tolist()


DECODABLE = {kind.name for kind in gguf.GGMLQuantizationType if is_decodable(kind)}
FACTORS = {
    format: factors_of(format)
    for format in tilefold._native.BLOCKS
    if format.removeprefix("ggml_").upper() in DECODABLE
}


def random_blocks(format, rows, k, seed=0, factors=None):
    """Random bytes, under ordinary factors or under those of a list."""
    rng = np.random.default_rng(seed)
    values, size = gguf.GGML_QUANT_SIZES[ggml_type(format)]
    blocks = rng.integers(0, 256, (*rows, k // values, size), dtype=np.uint8)
    shape = (*blocks.shape[:-1], 1)
    for place in FACTORS[format]:
        drawn = rng.normal(0, 1e-3, shape) if factors is None else rng.choice(factors, shape)
        blocks[..., place : place + 2] = drawn.astype(np.float16).view(np.uint8)
    if format == "ggml_nvfp4":
        blocks[..., :4] = rng.integers(
            *((8, 40) if factors is None else (0, 128)), (*shape[:-1], 4)
        )
    if format == "iq1_m":  # Its one factor is in the top nibbles of the last four halfwords.
        drawn = rng.normal(0, 1e-3, shape) if factors is None else rng.choice(factors, shape)
        nibbles = drawn.astype(np.float16).view(np.uint16) >> np.arange(0, 16, 4) & 15
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles << 4
    if format == "ggml_mxfp4":
        blocks[..., :1] = rng.integers(*((118, 124) if factors is None else (0, 253)), shape)
    return blocks.reshape(*rows, -1)


def test_every_type_that_the_gguf_package_decodes_is_here_with_its_sizes():
    assert {ggml_type(format).name for format in FACTORS} == DECODABLE
    for format in FACTORS:
        assert tilefold._native.BLOCKS[format] == gguf.GGML_QUANT_SIZES[ggml_type(format)]
    assert {format for format in FACTORS if not FACTORS[format]} == SCALED_OTHERWISE


@pytest.mark.parametrize("factors", [None, ODD_FACTORS], ids=["ordinary", "odd"])
@pytest.mark.parametrize("format", FACTORS)
def test_values_are_those_of_the_gguf_package(format, factors):
    """With 30 indices for each entry of the largest code book, every entry is reached."""
    data = random_blocks(format, (3, 220), 768, factors=factors)
    q = tilefold.Quantized(data, None, format)
    assert q.shape == (3, 220, 768)
    np.testing.assert_array_equal(q.dequantize(), decoded(data, format))
    np.testing.assert_array_equal(q[1].dequantize(), decoded(data[1], format))


@pytest.mark.parametrize("rows", [1, 256])
@pytest.mark.parametrize("format", FACTORS)
def test_the_kernels_see_those_values(format, rows):
    """Rows of the identity pick out each weight, on the integer and on the float path."""
    data = random_blocks(format, (40,), 256)
    w = tilefold.pack(tilefold.Quantized(data, None, format))
    picks = np.eye(256, dtype=np.int8)[-rows:]
    want = decoded(data, format).T[-rows:]
    on_integers = tilefold.matmul(tilefold.Quantized(picks, np.ones(rows, np.float32), "int8"), w)
    np.testing.assert_array_equal(on_integers, want)
    on_floats = tilefold.matmul(picks.astype(np.float32), w, input_format="bfloat16")
    np.testing.assert_array_equal(on_floats, want)


@pytest.mark.parametrize("format", [format for format in FACTORS if FACTORS[format]])
def test_odd_factors_spoil_only_their_own_columns(format):
    data = random_blocks(format, (200,), 256)
    data[::3] = random_blocks(format, (67,), 256, factors=ODD_FACTORS)
    x = np.random.default_rng(1).standard_normal((5, 256), dtype=np.float32)
    w = decoded(data, format).astype(np.float64)
    finite = np.isfinite(w).all(axis=1)
    got = tilefold.matmul(x, tilefold.pack(tilefold.Quantized(data, None, format)))
    assert not np.isfinite(got[:, ~finite]).any()
    error = np.abs(got[:, finite] - x @ w[finite].T)
    assert (error <= 0.04 * np.linalg.norm(w[finite], axis=1)).all()


def test_gate_up_and_down_may_each_have_their_own_type():
    formats = ["q4_k", "q5_0", "q6_k"]
    data = [random_blocks(format, (3, 256), 256, seed) for seed, format in enumerate(formats)]
    gate, up, down = (
        tilefold.pack(tilefold.Quantized(blocks, None, format))
        for blocks, format in zip(data, formats, strict=True)
    )
    experts = tilefold.Experts(tilefold.join(gate, up), down)
    assert [part.format for part in experts.gate_up.parts] == formats[:2]

    x = np.random.default_rng(3).standard_normal((4, 256), dtype=np.float32)
    got = experts(x, np.full((4, 1), 2, np.int32), np.ones((4, 1), np.float32))
    g, u, d = (decoded(blocks[2], format) for blocks, format in zip(data, formats, strict=True))
    want = (x @ g.T / (1 + np.exp(-x @ g.T)) * (x @ u.T)) @ d.T
    assert np.linalg.norm(got - want) < 0.03 * np.linalg.norm(want)


def test_borrowed_weights_are_the_mapped_file_and_keep_it_open(tmp_path):
    data = random_blocks("iq2_xs", (2, 40), 512)
    (tmp_path / "weights").write_bytes(b"odd" + data.tobytes())
    mapped = np.memmap(tmp_path / "weights", np.uint8, "r", offset=3, shape=data.shape)
    w = tilefold.borrow(tilefold.Quantized(mapped, None, "iq2_xs"))
    del mapped
    x = np.random.default_rng(4).standard_normal((3, 512), dtype=np.float32)
    packed = tilefold.pack(tilefold.Quantized(data, None, "iq2_xs"))
    want = tilefold.grouped_matmul(x, packed, counts=[1, 2])
    np.testing.assert_array_equal(tilefold.grouped_matmul(x, w, counts=[1, 2]), want)
    with (tmp_path / "weights").open("r+b") as file:
        file.write(bytes(3 + data.nbytes))
    assert not tilefold.grouped_matmul(x, w, counts=[1, 2]).any()
    with pytest.raises(tilefold.Error, match="weights of int8 must be packed"):
        tilefold.borrow(tilefold.quantize(x, "int8"))


def test_what_is_not_whole_blocks_of_weights_is_refused():
    data = random_blocks("q4_k", (4,), 256)
    q = tilefold.Quantized(data, None, "q4_k")
    x = np.zeros((1, 256), np.float32)
    for call, message in [
        (lambda: tilefold.Quantized(data[:, :100], None, "q4_k"), "not whole blocks of q4_k"),
        (lambda: tilefold.Quantized(data, None, "q4_k", k=200), "hold 256 values"),
        (lambda: tilefold.Quantized(data, data, "q4_k"), "scales must be None"),
        (lambda: tilefold.Quantized(data, None, "q8_k"), "format is 'q8_k'"),
        (lambda: tilefold.quantize(x, "q4_k"), "format is 'q4_k'"),
        (lambda: tilefold.matmul(q, tilefold.pack(q)), "a cannot be q4_k"),
        (lambda: tilefold.matmul(x, tilefold.pack(q), out_format="q8_0"), "cannot be q8_0"),
    ]:
        with pytest.raises(tilefold.Error, match=message):
            call()
