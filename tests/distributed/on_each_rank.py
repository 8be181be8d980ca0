"""What test_mpi.py runs under mpirun. Each rank checks its own results against one process."""

import sys

import numpy as np
import pytest
from mpi4py import MPI

import tilefold
from tilefold import distributed

comm = MPI.COMM_WORLD
rank, ranks = comm.rank, comm.size
last = rank == ranks - 1
# Every rank draws the data of all.
random = np.random.default_rng(0)


def normal(*shape):
    return random.standard_normal(shape, dtype=np.float32)


def assert_same_bits(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert got.tobytes() == expected.tobytes()


def assert_shared_error(words, call):
    with pytest.raises(tilefold.Error, match=words) as caught:
        call()
    assert set(comm.allgather(str(caught.value))) == {str(caught.value)}


def check_all_to_all_matmul():
    xs, w = normal(ranks, ranks * 7, 64), normal(10, ranks * 64)
    a = np.hstack(list(xs[:, rank * 7 : (rank + 1) * 7]))
    options = {"bias": normal(10), "activation": "swiglu", "out_format": "float16"}
    for format, group in (("int8", 64), ("mxfp4", None), ("mxfp8_e4m3", None)):
        packed = tilefold.pack(tilefold.quantize(w, format))
        expected = tilefold.matmul(tilefold.quantize(a, format, group=group), packed, **options)
        x = tilefold.quantize(xs[rank], format)
        for chunks in (0, 3):
            got = distributed.all_to_all_matmul(x, packed, comm, chunks=chunks, **options)
            assert_same_bits(got, expected)
    out = np.empty((10, 7), np.float32).T
    assert distributed.all_to_all_matmul(xs[rank].astype("f2"), packed, comm, out=out) is out
    assert_same_bits(out, tilefold.matmul(a.astype("f2"), packed))


def check_matmul_all_to_all():
    xs, residual = normal(ranks, 7, 40), normal(7, ranks * 3)
    w = tilefold.pack(tilefold.quantize(normal(ranks * 3, 40), "mxfp4"))
    products = np.vstack([tilefold.matmul(x, w, residual=residual) for x in xs])
    got = distributed.matmul_all_to_all(xs[rank], w, comm, chunks=3, depth=2, residual=residual)
    assert_same_bits(got, products[:, rank * 3 : (rank + 1) * 3])


def check_experts(path):
    whole = tilefold.load_experts(path, 0)
    layer = distributed.load_experts(path, 0, comm)
    assert layer.expert_count == whole.expert_count
    assert layer.first_expert == (comm.exscan(layer.local.expert_count) or 0)
    tokens = 5 * rank
    x, weights = normal(tokens, whole.hidden_size), normal(tokens, 2)
    ids = random.integers(-1, whole.expert_count, (tokens, 2))
    assert_same_bits(layer(x, ids, weights), whole(x, ids, weights))
    assert_shared_error("4294967296", lambda: layer(x, ids * 0 + (last << 32), weights))
    assert_shared_error(
        "missing", lambda: distributed.load_experts(path + last * "missing", 0, comm)
    )
    if ranks > 1:
        assert_shared_error(
            "layer 0.*layer 1", lambda: distributed.load_experts(path, int(last), comm)
        )
        other = f"{path}/other" if last else path
        assert_shared_error("hash to", lambda: distributed.load_experts(other, 0, comm))
        some = range(int(last), whole.expert_count)
        assert_shared_error("range", lambda: distributed.load_experts(path, 0, comm, experts=some))


def check_errors():
    x, w = np.ones((ranks, 32), np.float32), tilefold.pack(np.ones((4, ranks * 32), np.float32))

    def call(**on_last):
        arguments = {"a": x, "w": w, "comm": comm} | (on_last if last else {})
        return lambda: distributed.all_to_all_matmul(**arguments)

    assert_shared_error(f"tilefold.pack.*rank {ranks - 1}", call(w=x))
    assert_shared_error("TypeError", call(chunks="many"))
    assert_shared_error("TypeError", call(colour="red"))
    assert_shared_error("do not divide", call(a=x[1:]))
    assert_shared_error("disagree", call(a=x.astype("f2")))
    assert (call()() == ranks * 32).all()

    freed = comm.Dup()
    assert (distributed.all_to_all_matmul(x, w, freed) == ranks * 32).all()
    freed.Free()
    assert_shared_error("freed", lambda: distributed.all_to_all_matmul(x, w, freed))
    assert_shared_error("mpi4py", lambda: distributed.all_to_all_matmul(x, w, None))


check_all_to_all_matmul()
check_matmul_all_to_all()
check_errors()
check_experts(sys.argv[1])
print("passed")
