"""A tiny model of every architecture that llama.cpp's own fixtures can make."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

MODELS = sorted(Path(os.environ["LLAMA_ARCHITECTURES"]).glob("*.gguf"))
SCENARIOS = {
    "plain": {},
    "small batches": {"ubatch": 5},
    "no outputs": {"ubatch": 8, "outputs": 0},
    "one cache": {"sequences": 3, "unified": 1},
    "a cache each": {"sequences": 3},
    "shifted": {"shift": 6},
}
# These read a batch in one pass, and keep no cache.
DIFFUSION = {"dream-dense", "llada-dense", "llada-moe-moe", "rnd1-moe"}


def run_all(llama, path, plugin):
    """The log, and each scenario's logits."""
    names = ["plain", "one cache"] if path.stem in DIFFUSION else SCENARIOS
    common = {"model": path, "prompt": 24, "steps": 3, "threads": 1, "ring": 1, "repack": 0}
    runs = [common | {"out": llama.folder / name} | SCENARIOS[name] for name in names]
    done = llama.start(runs, plugin=plugin)
    assert done.returncode == 0, done.stderr[-500:]
    return done.stderr, {name: np.fromfile(llama.folder / name, np.float32) for name in names}


def test_they_are_all_there():
    assert len(MODELS) == 150


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_architecture(llama, path):
    _, stock = run_all(llama, path, False)
    log, ours = run_all(llama, path, True)
    for name, logits in ours.items():
        assert np.linalg.norm(logits - stock[name]) < 0.03 * np.linalg.norm(stock[name]), name
    line = re.search(r"tilefold: multiplies (\d+)%.*", log)
    assert int(line[1]) >= 99
    if line[0].endswith("the same bits in any batch") and "small batches" in ours:
        assert np.array_equal(ours["small batches"], ours["plain"])
