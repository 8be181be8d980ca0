import gc

import numpy as np
import pytest


@pytest.fixture(scope="session", autouse=True)
def freeze_imported_objects():
    """Otherwise each full collection walks all of PyTorch and transformers."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def rng():
    return np.random.default_rng(20)


@pytest.fixture
def normal(rng):
    """normal(2, 3) is a seeded float32 array of that shape."""
    return lambda *shape: rng.standard_normal(shape, dtype=np.float32)
