"""Kernels that Tilefold did not write, through `simulate --compiled` and against NumPy."""

import json

import ml_dtypes
import numpy as np
import pytest
from ascend_command import refusal, result

TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
TYPES |= {f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)}
FLAGS = ["--enable-hfusion-compile", "--enable-triton-kernel-compile", "--enable-auto-multi-buffer"]
BLOCKS = 3
RANDOM = np.random.default_rng(0)


def sizes(array):
    return "x".join([*map(str, array.shape[1:]), TYPES[array.dtype.name]])


def window(name, array):
    """Block i has `array[i]`."""
    strides = [stride // array.itemsize for stride in array.strides[1:]]
    kind = f"memref<{sizes(array)}, strided<{strides}, offset: ?>>"
    text = f"""
    %{name}_at = affine.apply affine_map<()[s0] -> (s0 * {array[0].size})>()[%block]
    %{name}_global = memref.reinterpret_cast %{name}_all to offset: [%{name}_at],
        sizes: {list(array.shape[1:])}, strides: {strides}
        : memref<?x{TYPES[array.dtype.name]}> to {kind}"""
    return text, kind


def write_kernel(folder, body, out, *, flags=(), tolerance=0.0, **inputs):
    """`body` makes the tensor %out from the tensors that are named as the inputs."""
    arrays = {name: np.ascontiguousarray(it) for name, it in {**inputs, "out": out}.items()}
    text = ""
    for name in inputs:
        view, kind = window(name, arrays[name])
        local = f"memref<{sizes(arrays[name])}>"
        text += f"""{view}
    %{name}_local = memref.alloc() : {local}
    memref.copy %{name}_global, %{name}_local : {kind} to {local}
    %{name} = bufferization.to_tensor %{name}_local restrict writable : {local}"""
    view, kind = window("out", arrays["out"])
    parameters = "".join(f"%{n}_all: memref<?x{TYPES[a.dtype.name]}>, " for n, a in arrays.items())
    (folder / "mine.mlir").write_text(f"""module {{
  func.func @mine(%lock: memref<?xi8>, %workspace: memref<?xi8>, {parameters}
      %gx: i32, %gy: i32, %gz: i32, %px: i32, %py: i32, %pz: i32)
      attributes {{SyncBlockLockArgIdx = 0 : i64, WorkspaceArgIdx = 1 : i64,
          global_kernel = "local", mix_mode = "{"mix" if "matmul" in body else "aiv"}",
          parallel_mode = "simd"}} {{
    %block = arith.index_cast %px : i32 to index{text}
    %empty = tensor.empty() : tensor<{sizes(out)}>
    {body}{view}
    bufferization.materialize_in_destination %out in writable %out_global
        : (tensor<{sizes(out)}>, {kind}) -> ()
    return
  }}
}}""")
    arguments = [
        {"name": name, "type": it.dtype.name, "shape": it.shape, "role": "input"}
        for name, it in arrays.items()
    ]
    arguments[-1] |= {"role": "output", "atol": tolerance, "rtol": tolerance}
    manifest = {"source": "mine.mlir", "entry": "mine", "chip": "ascend910b1"}
    manifest |= {"target": "Ascend910B1", "grid": [len(out), 1, 1], "flags": [*FLAGS, *flags]}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"arguments": arguments}))
    for name, array in arrays.items():
        array.tofile(folder / (f"{name}.bin" if name in inputs else "out.expected.bin"))


def passes(folder, body, out, **options):
    write_kernel(folder, body, out, **options)
    report = result("simulate", "--compiled", folder, "--check", "--verify")
    assert report["faults"] == []
    assert report["verification"]["values"] == 3 * out.size
    assert report["verification"]["wrong"] == 0
    return report


def normal(*shape, dtype=np.float32, blocks=BLOCKS):
    return RANDOM.standard_normal((blocks, *shape)).astype(dtype)


def reduction(name, operation, source, start, shape, dimension):
    matrix, vector = f"tensor<{shape[0]}x{shape[1]}xf32>", f"tensor<{shape[1 - dimension]}xf32>"
    return f"""
    %{name}_start = arith.constant {start} : f32
    %{name}_empty = tensor.empty() : {vector}
    %{name}_filled = linalg.fill ins(%{name}_start : f32) outs(%{name}_empty : {vector}) -> {vector}
    %{name}_few = linalg.reduce {{{operation}}} ins(%{source} : {matrix})
        outs(%{name}_filled : {vector}) dimensions = [{dimension}]
    %{name} = linalg.broadcast ins(%{name}_few : {vector}) outs(%empty : {matrix})
        dimensions = [{dimension}]"""


@pytest.mark.parametrize(("shape", "dimension"), [((5, 333), 1), ((37, 24), 0), ((1, 5000), 1)])
def test_softmax(tmp_path, shape, dimension):
    x, kind = normal(*shape), f"tensor<{shape[0]}x{shape[1]}xf32>"
    body = f"""{reduction("top", "arith.maximumf", "x", "0xFF800000", shape, dimension)}
    %shifted = arith.subf %x, %top : {kind}
    %powers = math.exp %shifted : {kind}
    {reduction("total", "arith.addf", "powers", "0.0", shape, dimension)}
    %out = arith.divf %powers, %total : {kind}"""
    powers = np.exp(x.astype(np.float64))
    out = (powers / powers.sum(dimension + 1, keepdims=True)).astype(np.float32)
    report = passes(tmp_path, body, out, tolerance=1e-6, x=x)
    assert report["idle_cores"] == {"cube": 24, "vector": 48 - BLOCKS}


def test_more_blocks_than_cores_and_a_selection(tmp_path):
    x, y = normal(300, blocks=100), normal(300, blocks=100)
    body = """
    %less = arith.cmpf olt, %x, %y : tensor<300xf32>
    %size = math.absf %x : tensor<300xf32>
    %root = math.sqrt %size : tensor<300xf32>
    %out = arith.select %less, %root, %y : tensor<300xi1>, tensor<300xf32>"""
    passes(tmp_path, body, np.where(x < y, np.sqrt(np.abs(x)), y), x=x, y=y)


def test_integers(tmp_path):
    x, y = RANDOM.integers(-(2**31), 2**31, (2, BLOCKS, 77), dtype=np.int32)
    body = """
    %product = arith.muli %x, %y : tensor<77xi32>
    %mixed = arith.xori %product, %x : tensor<77xi32>
    %least = arith.minsi %mixed, %y : tensor<77xi32>
    %out = arith.trunci %least : tensor<77xi32> to tensor<77xi16>"""
    passes(tmp_path, body, np.minimum(x * y ^ x, y).astype(np.int16), x=x, y=y)


@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32])
def test_transposition(tmp_path, dtype):
    x = (normal(64, 96) * 30).astype(dtype)
    out = x.transpose(0, 2, 1)
    body = f"""%out = linalg.transpose ins(%x : tensor<{sizes(x)}>)
        outs(%empty : tensor<{sizes(out)}>) permutation = [1, 0]"""
    passes(tmp_path, body, out, x=x)


def matmul_then_magnitude(dtype, flags=()):
    a, b = normal(48, 200, dtype=dtype), normal(200, 72, dtype=dtype)
    out = np.abs(a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
    kind = f"tensor<{sizes(out)}>"
    body = f"""
    %zero = arith.constant 0.0 : f32
    %zeros = linalg.fill ins(%zero : f32) outs(%empty : {kind}) -> {kind}
    %sums = linalg.matmul ins(%a, %b : tensor<{sizes(a)}>, tensor<{sizes(b)}>)
        outs(%zeros : {kind}) -> {kind}
    %out = math.absf %sums : {kind}"""
    return {"body": body, "out": out, "tolerance": 1e-5, "flags": flags, "a": a, "b": b}


@pytest.mark.parametrize(
    ("dtype", "flags"),
    [(np.float16, []), (ml_dtypes.bfloat16, ["--enable-hivm-unit-flag-sync"]), (np.float32, [])],
)
def test_a_matmul_whose_cores_the_compiler_synchronizes(tmp_path, dtype, flags):
    report = passes(tmp_path, **matmul_then_magnitude(dtype, flags))
    assert report["roofline"]["operations"] == 2 * BLOCKS * 48 * 200 * 72


@pytest.mark.parametrize(
    ("flag", "mend"),
    [
        ("--disable-hivm-auto-inject-sync", "add SetFlag<MTE2, V> after lowered.mlir:"),
        ("--disable-auto-inject-block-sync", "add CrossCoreSetFlag on FIXPIPE"),
    ],
)
def test_missing_flags_are_reported_and_spoil_the_result(tmp_path, flag, mend):
    write_kernel(tmp_path, **matmul_then_magnitude(np.float16, [flag]))
    report = result("simulate", "--compiled", tmp_path, "--check", "--verify", status=1)
    assert any(mend in fault for fault in report["faults"])
    assert report["verification"]["wrong"] > 0


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_a_matmul_with_a_transposed_a(tmp_path, dtype):
    a, b = (RANDOM.integers(-128, 128, (BLOCKS, 96, n)).astype(dtype) for n in (64, 72))
    out = a.astype(np.int32).transpose(0, 2, 1) @ b.astype(np.int32)
    out = out if dtype == np.int8 else out.astype(np.float32)
    rows, sums = f"tensor<{sizes(a.transpose(0, 2, 1))}>", f"tensor<{sizes(out)}>"
    body = f"""
    %room = tensor.empty() : {rows}
    %rows = linalg.transpose ins(%a : tensor<{sizes(a)}>) outs(%room : {rows}) permutation = [1, 0]
    %zeros = arith.constant dense<{out.dtype.type(0)}> : {sums}
    %out = linalg.matmul ins(%rows, %b : {rows}, tensor<{sizes(b)}>) outs(%zeros : {sums})
        -> {sums}"""
    passes(tmp_path, body, out, a=a, b=b)


def test_a_matmul_with_a_bias_stays_on_the_cube(tmp_path):
    a, b, bias = normal(48, 80, dtype=np.float16), normal(80, 72, dtype=np.float16), normal(72)
    out = a.astype(np.float64) @ b.astype(np.float64) + bias[:, None]
    body = """
    %start = linalg.broadcast ins(%bias : tensor<72xf32>) outs(%empty : tensor<48x72xf32>)
        dimensions = [0]
    %out = linalg.matmul ins(%a, %b : tensor<48x80xf16>, tensor<80x72xf16>)
        outs(%start : tensor<48x72xf32>) -> tensor<48x72xf32>"""
    report = passes(tmp_path, body, out.astype(np.float32), tolerance=1e-5, a=a, b=b, bias=bias)
    assert report["idle_cores"]["vector"] == 48


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def test_scalar_arguments(tmp_path):
    x = normal(50)
    body = """
    %shift = arith.sitofp %count : i32 to f32
    %product = arith.mulf %shift, %factor : f32
    %all = linalg.fill ins(%product : f32) outs(%empty : tensor<50xf32>) -> tensor<50xf32>
    %out = arith.addf %x, %all : tensor<50xf32>"""
    write_kernel(tmp_path, body, x - np.float32(17.5), x=x)
    edit(tmp_path / "mine.mlir", "%gx: i32", "%count: i32, %factor: f32, %gx: i32")
    scalars = '{"name": "count", "type": "int32", "value": -7}, '
    scalars += '{"name": "factor", "type": "float32", "value": 2.5}'
    edit(tmp_path / "manifest.json", "}]}", "}, " + scalars + "]}")
    assert result("simulate", "--compiled", tmp_path, "--verify")["verification"]["wrong"] == 0


@pytest.mark.parametrize(
    ("operation", "combine"), [("add", np.sum), ("max", np.max), ("min", np.min), (None, np.sum)]
)
def test_blocks_may_share_an_output_only_atomically(tmp_path, operation, combine):
    x, start = (RANDOM.integers(-99, 99, (n, 40), dtype=np.int32) for n in (BLOCKS, 1))
    write_kernel(tmp_path, "%out = arith.addi %x, %x : tensor<40xi32>", x, x=x)
    source = tmp_path / "mine.mlir"
    edit(source, "offset: [%out_at]", "offset: [%zero]")
    edit(source, "%block =", "%zero = arith.constant 0 : index\n%block =")
    if operation:
        text = source.read_text()
        kind = window("out", x)[1]
        store = f"hivm.hir.store ins(%out : tensor<40xi32>) outs(%out_global : {kind})"
        plain = text[text.index("bufferization.materialize") : text.index("return")]
        edit(source, plain, f"{store} atomic = <{operation}>\n")
    np.repeat(start, BLOCKS, 0).tofile(tmp_path / "out.bin")
    expected = combine(np.vstack([start, 2 * x]), 0).astype(np.int32)
    np.vstack([expected, start, start]).tofile(tmp_path / "out.expected.bin")
    arguments = ("simulate", "--compiled", tmp_path, "--check", "--verify")
    report = result(*arguments, status=0 if operation else 1)
    assert bool(report["faults"]) == bool(report["verification"]["wrong"]) == (not operation)


def test_a_kernel_that_is_not_triton_s(tmp_path):
    x = normal(64, blocks=1)
    write_kernel(tmp_path, "", x + x, x=x)
    (tmp_path / "mine.mlir").write_text("""
    !global = memref<64xf32, #hivm.address_space<gm>>
    !local = memref<64xf32, #hivm.address_space<ub>>
    func.func @mine(%x: !global, %out: !global)
        attributes {hacc.entry, hacc.function_kind = #hacc.function_kind<DEVICE>} {
      %values = memref.alloc() : !local
      hivm.hir.load ins(%x : !global) outs(%values : !local)
      %sums = memref.alloc() : !local
      hivm.hir.vadd ins(%values, %values : !local, !local) outs(%sums : !local)
      hivm.hir.store ins(%sums : !local) outs(%out : !global)
      return
    }""")
    edit(tmp_path / "manifest.json", json.dumps(FLAGS), "[]")
    assert result("simulate", "--compiled", tmp_path, "--verify")["verification"]["wrong"] == 0


def test_a_hang_is_reported(tmp_path):
    x = normal(64)
    body = """hivm.hir.sync_block_wait[<VECTOR>, <PIPE_FIX>, <PIPE_S>] flag = 3
    %out = math.absf %x : tensor<64xf32>"""
    write_kernel(tmp_path, body, np.abs(x), x=x)
    report = result("simulate", "--compiled", tmp_path, status=1)
    assert "time_us" not in report
    assert "CrossCoreWaitFlag(3)" in report["faults"][0]


def test_an_unknown_instruction_is_an_error(tmp_path):
    x = normal(64)
    body = """%out = hfusion.sort ins(%x : tensor<64xf32>) descending = false sort_axis = 0
        -> tensor<64xf32>"""
    write_kernel(tmp_path, body, np.sort(x), x=x)
    message = refusal("simulate", "--compiled", tmp_path)
    assert "VBS32.f32: the runner does not know this instruction" in message


def test_a_manifest_that_does_not_fit_its_kernel_is_refused(tmp_path):
    x = normal(64)
    write_kernel(tmp_path, "%out = math.absf %x : tensor<64xf32>", np.abs(x), x=x)
    path = tmp_path / "manifest.json"
    good = path.read_text()
    for old, new, reason in [
        ('"grid": [3', '"grid": [4', "reads 256 bytes at 768 of 'x', which has 768"),
        ('"output"', '"input"', "writes 'out', which is an input"),
        ('"float32"', '"int32"', "'x' as an array of int32, and the kernel takes an array of f32"),
        ('"entry": "mine"', '"entry": "yours"', "no entry function 'yours'"),
        ('"Ascend910B1"', '"Ascend950PR_9589"', "the runner does not know this intrinsic"),
        ('"Ascend910B1"', '"Pentium"', "bishengir-compile refuses the kernel"),
    ]:
        path.write_text(good.replace(old, new, 1))
        assert reason in refusal("simulate", "--compiled", tmp_path)


def test_a_broadcast_of_halves(tmp_path):
    x = normal(200, dtype=np.float16)
    body = """%out = linalg.broadcast ins(%x : tensor<200xf16>) outs(%empty : tensor<7x200xf16>)
        dimensions = [0]"""
    passes(tmp_path, body, np.repeat(x[:, None], 7, 1), x=x)


def test_an_all_to_all_is_driven_on_every_rank(tmp_path):
    shape = ("--m", 40, "--n", 70, "--k", 128, "--tile", "16,64", "--chunks", 3)
    kernel = ("--chip", "ascend950", "--kernel", "all-to-all", "--ranks", 2)
    result("emit", *kernel, *shape, "--data", "--output", tmp_path)
    report = result("simulate", "--compiled", tmp_path, "--check", "--verify", "--orders", 1)
    assert (report["launches"], report["vendor_library"], report["faults"]) == (6, False, [])
    assert (report["verification"]["values"], report["verification"]["wrong"]) == (2 * 40 * 70, 0)
    edit(tmp_path / "manifest.json", '"chunk_rows":16', '"chunk_rows":32')
    assert "the exchange does not agree" in refusal("simulate", "--compiled", tmp_path)


def test_an_emitted_folder_gives_a_timeline_and_its_results(tmp_path):
    shape = ("--m", 40, "--n", 300, "--k", 200)
    result("emit", "--chip", "ascend910b3", *shape, "--data", "--output", tmp_path / "kernel")
    files = ("--save", tmp_path / "saved", "--timeline", tmp_path / "timeline.json")
    report = result("simulate", "--compiled", tmp_path / "kernel", *files)
    assert report["time_us"] > report["launch_us"]
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert {"multiply", "load", "store", "VMUL.f32"} <= {event["name"] for event in events}
    assert "hivm.hir.wait_flag" in (tmp_path / "saved/lowered.mlir").read_text()

    def stored(name, dtype):
        return np.fromfile(tmp_path / f"kernel/{name}.bin", dtype)

    a, w = (stored(name, np.int8).reshape(-1, 200).astype(np.int32) for name in "aw")
    # The workspaces are kept too: each core's first tile is in its ring.
    ring = np.fromfile(tmp_path / "saved/ring.bin", np.int32).reshape(20, 2, 48, -1)
    assert any(np.array_equal(stage[:16, :32], a[:16] @ w[:32].T) for stage in ring[0])
    out = (a @ w.T).astype(np.float32) * stored("w_scales", np.float32)
    out *= stored("a_scales", np.float32)[:, None]
    assert (tmp_path / "saved/out.bin").read_bytes() == out.astype(ml_dtypes.bfloat16).tobytes()
