"""tilefold simulate, emit, plan --chip and compare."""

import json
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from ascend_command import refusal, result, run
from safetensors.numpy import save_file


def problem(chip, m, n, k):
    return "--chip", chip, "--m", m, "--n", n, "--k", k


def test_simulate_reports_time_bytes_and_bound():
    arguments = ("simulate", *problem("ascend950", 128, 81920, 4096), "--format", "mxfp4")
    report = result(*arguments, "--step", 7)
    assert report["time_us"] == pytest.approx(170.07, rel=0.15)
    assert report["pipes"]["cube MTE2"]["max_bytes"] == 5_849_088
    assert report["bound"] == "cube MTE2"
    assert report["idle_cores"] == {"cube": 0, "vector": 64}
    assert report["roofline"]["bytes"] == (128 + 81920) * (2048 + 128) + 128 * 81920 * 2
    assert "6963200" in run(*arguments, "--step", 6).stdout


@pytest.mark.parametrize(
    ("chip", "options"),
    [
        ("ascend950", "--format mxfp4 --step 0"),
        ("ascend910b1", "--format int8 --residency resident"),
        ("ascend910b3", "--kernel swiglu --counts 30,0,40 --schedule row_blocks"),
        ("ascend950", "--kernel all-to-all --ranks 3 --link 50"),
        ("ascend910b1", "--kernel all-to-all --ranks 3 --link 50"),
        ("ascend910b1", "--kernel grouped --counts 30,0,40 --output-format float16"),
        ("ascend910b1", "--kernel grouped-k --counts 100,0,284"),
    ],
)
def test_simulate_checks_and_verifies(chip, options):
    report = result(
        "simulate", *problem(chip, 70, 200, 384), *options.split(), "--check", "--verify"
    )
    assert report["faults"] == []
    matrices = 0.5 if "swiglu" in options else 3 if "grouped-k" in options else 1
    assert report["verification"]["values"] == matrices * 70 * 200
    assert report["verification"]["wrong"] == 0


def test_simulate_writes_a_timeline_and_a_roofline(tmp_path):
    timeline, roofline = tmp_path / "t.json", tmp_path / "r.svg"
    arguments = ("simulate", *problem("ascend910b1", 256, 512, 1024), "--timeline", timeline)
    report = result(*arguments, "--roofline", roofline)
    events = json.loads(timeline.read_text())["traceEvents"]
    assert {"cube core 0", "MTE2", "V"} <= {e["args"]["name"] for e in events if e["ph"] == "M"}
    end = max(e["ts"] + e["dur"] for e in events if e["ph"] == "X")
    assert end == pytest.approx(report["time_us"], abs=0.5)
    assert "ascend910b1" in "".join(ElementTree.parse(roofline).getroot().itertext())

    timeline.write_text("old")
    refusal(*arguments, "--roofline", tmp_path / "missing" / "r.svg")
    assert timeline.read_text() == "old"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--format mxfp4", "ascend910b1 cannot multiply mxfp4"),
        ("--step 8", "--step"),
        ("--residency resident", "over half of L1"),
        ("--tile 128", "--tile"),
        ("--counts 1,2", "--kernel swiglu"),
        ("--kernel swiglu --counts 1,2", "the counts sum to 3"),
        ("--kernel all-to-all", "--ranks"),
    ],
)
def test_simulate_refuses(options, cause):
    assert cause in refusal("simulate", *problem("ascend910b1", 512, 512, 4096), *options.split())


def test_published_figures_are_listed():
    (chip,) = result("simulate", "--published", "--chip", "ascend910b1")["chips"]
    assert len(chip["figures"]) == 10
    assert max(abs(figure["error"]) for figure in chip["figures"]) < 0.15


def test_plan_for_a_chip():
    arguments = ("plan", *problem("ascend950", 8448, 4096, 4096), "--format", "mxfp4")
    plan = result(*arguments)
    assert (plan["tiling"]["rows"], plan["tiling"]["columns"]) == (256, 256)
    assert (plan["schedule"]["base_tiles"], plan["schedule"]["rounds"]) == (528, 17)
    assert "32 cores with tiles of up to 256x128" in run(*arguments).stdout
    thin = result("plan", *problem("ascend950", 272, 4096, 512), "--format", "mxfp4")["schedule"]
    assert (thin["lowest_tile"], thin["highest_tile"]) == (128, 144)
    assert result("plan", *problem("ascend910b3", 64, 64, 64))["format"] == "int8"
    assert "--experts" in refusal(*arguments, "--experts", 2)
    assert "tiles" in refusal("plan", *problem("ascend950", 2**24, 2**24, 64))


@pytest.fixture
def save(tmp_path):
    def write(name, array):
        path = tmp_path / name
        if name.endswith(".npy"):
            np.save(path, array)
        elif name.endswith(".safetensors"):
            save_file(array if isinstance(array, dict) else {"y": array}, path)
        else:
            array.tofile(path)
        return path

    return write


@pytest.mark.parametrize("kind", ["npy", "safetensors", "bin"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.int64])
def test_compare_finds_one_wrong_element(save, kind, dtype):
    expected = np.arange(-30, 30).reshape(3, 4, 5).astype(dtype)
    golden = save("golden.npy", expected)
    assert result("compare", save(f"a.{kind}", expected), golden)["passed"]
    expected[2, 1, 3] = 99
    (found,) = result("compare", save(f"a.{kind}", expected), golden, status=1)["tensors"]
    assert found["worst"] == [{"index": [2, 1, 3], "actual": 99, "expected": 18}]
    assert (found["max_error"], found["mean_error"]) == (81, pytest.approx(81 / 60))
    assert found["rows"]["worst"][0]["first_row"] == 9


def test_compare_locates_a_saturated_tile(save):
    expected = np.random.default_rng(0).integers(-100, 100, (300, 600), dtype=np.int8)
    actual = expected.copy()
    actual[256:, 256:512] = 127
    files = save("a.bin", actual), save("e.npy", expected)
    (found,) = result("compare", *files, status=1)["tensors"]
    tile = {"first_row": 256, "rows": 44, "first_column": 256, "columns": 256, "failures": 44 * 256}
    assert found["tiles"] == {"count": 9, "failing": 1, "worst": [tile]}
    assert found["saturation"] == {"actual": 44 * 256, "expected": 0, "explains_failures": True}
    text = run("compare", *files).stdout
    assert "rows 256-299, columns 256-511" in text
    assert "saturated" in text
    assert text.endswith("FAIL\n")


@pytest.mark.parametrize(
    ("actual", "expected", "options", "status"),
    [
        ([np.nan, np.inf], [np.nan, np.inf], "", 0),
        ([np.nan], [1.0], "--atol 1e30", 1),
        ([1.0], [np.inf], "--rtol 1", 1),
        ([-np.inf], [np.inf], "", 1),
        ([1 + 1e-9], [1.0], "", 0),
        ([1 + 1e-9], [1.0], "--atol 0", 1),
        ([2**62 + 1], [2**62], "", 1),
        ([5], [4], "--atol 1", 0),
        (3.0, 4.0, "", 1),
        ([], [], "", 0),
    ],
)
def test_compare_tolerances(save, actual, expected, options, status):
    files = save("a.npy", np.array(actual)), save("e.npy", np.array(expected))
    assert result("compare", *files, *options.split(), status=status)["passed"] == (status == 0)


def test_compare_matches_tensors_by_name_and_keeps_names_as_text(save):
    ones = np.ones(4, np.float32)
    actual = save("a.safetensors", {"y": ones, "\x1b[2J": 2 * ones})
    expected = save("e.safetensors", {"y": ones, "\x1b[2J": ones})
    assert [t["passed"] for t in result("compare", actual, expected, status=1)["tensors"]] == [
        False,
        True,
    ]
    assert "\x1b" not in run("compare", actual, expected).stdout
    assert result("compare", actual, save("y.npy", ones), "--tensor", "y")["passed"]
    assert "--tensor" in refusal("compare", actual, save("y.npy", ones))
    assert "--tensor" in refusal("compare", save("y.safetensors", ones), expected)


def test_compare_refuses_bad_input(save):
    braces = np.full(12, ord("{"), np.uint8)
    raw, npy = save("a.bin", braces), save("e.npy", braces)
    assert result("compare", raw, raw, "--dtype", "float16", "--shape", "2,3")["passed"]
    assert "--dtype" in refusal("compare", raw, raw)
    assert "12 bytes" in refusal("compare", raw, npy, "--dtype", "int32")
    assert "[3, 4] in EXPECTED" in refusal("compare", npy, save("f.npy", braces.reshape(3, 4)))
    assert "--atol" in refusal("compare", npy, npy, "--atol", "nan")
    npy.write_bytes(npy.read_bytes()[:-1])
    assert "e.npy" in refusal("compare", raw, npy)


def test_emit_writes_a_whole_folder_or_nothing(tmp_path):
    kernel = ("emit", *problem("ascend950", 3, 40, 128), "--format", "mxfp4", "--output")
    report = result(*kernel, tmp_path / "mx", "--data")
    assert sorted(report["files"]) == sorted(file.name for file in (tmp_path / "mx").iterdir())
    arguments = json.loads((tmp_path / "mx/manifest.json").read_text())["arguments"]
    shapes = {it["name"]: it["shape"] for it in arguments}

    def stored(name):
        return np.fromfile(tmp_path / f"mx/{name}.bin", np.uint8).reshape(shapes[name])

    def values(pairs, scales):
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)
        steps = np.exp2(scales - 127.0).repeat(32, 1)
        return codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64) * steps

    product = values(stored("a"), stored("a_scales")) @ values(stored("w").T, stored("w_scales")).T
    expected = np.fromfile(tmp_path / "mx/out.expected.bin", ml_dtypes.bfloat16)
    assert np.array_equal(expected, product.astype(ml_dtypes.bfloat16).ravel())

    assert "not an empty folder" in refusal(*kernel, tmp_path / "mx")
    assert "bytes of UB" in refusal(*kernel, tmp_path / "no", "--tile", "256,256")
    assert [file.name for file in tmp_path.iterdir()] == ["mx"]


def test_emit_lays_weights_out_in_nz_and_says_when_a_step_is_the_compiler_s(tmp_path):
    kernel = ("emit", *problem("ascend910b1", 3, 40, 100), "--data", "--output")
    assert result(*kernel, tmp_path / "nd")["notes"] == []
    options = ("--weights", "nz", "--step", 5)
    assert "the compiler decides" in run(*kernel, tmp_path / "nz", *options).stdout
    plain = np.fromfile(tmp_path / "nd/w.bin", np.int8).reshape(40, 100)
    blocks = np.pad(plain, ((0, 8), (0, 28))).reshape(3, 16, 4, 32).transpose(2, 0, 1, 3)
    assert (tmp_path / "nz/w.bin").read_bytes() == blocks.tobytes()


def test_a_compiled_simulation_checks_its_folder_before_it_needs_the_compiler(
    tmp_path, monkeypatch
):
    result("emit", *problem("ascend910b1", 3, 40, 128), "--output", tmp_path)
    simulate = ("simulate", "--compiled", tmp_path)
    monkeypatch.setenv("PATH", "")
    assert "bishengir-compile is not on the PATH" in refusal(*simulate)
    assert "the folder has no a.bin" in refusal(*simulate, "--verify")
    assert "from the folder's manifest" in refusal(*simulate, "--m", 3)
    assert "kernel.mlir" in refusal(*simulate, "--timeline", tmp_path / "kernel.mlir")
    (tmp_path / "w.bin").write_bytes(b"short")
    assert "w.bin has 5 bytes" in refusal(*simulate)
    assert "manifest.json" in refusal("simulate", "--compiled", tmp_path / "absent")
