import gc
import os

import numpy as np
import pytest
import torch

# A test compiles for itself, unless it is about the cache.
os.environ["STEPWELL_CACHE_SIZE"] = "0"


def pytest_collection_finish():
    """PyTorch and transformers hold millions of objects, which each full collection would visit."""
    gc.freeze()
    gc.set_threshold(20_000)
    torch.set_num_threads(1)  # the cores are taken by the other workers


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def exact_rotation(monkeypatch):
    """The real one would make fractions. This is orthogonal too, and keeps the numbers."""
    signs = np.float32([1, -1, -1, 1, -1, 1, 1, 1, -1, -1, 1, -1, 1, 1, -1, 1])
    monkeypatch.setattr(
        "stepwell.lowering.kernel.precision.rotation.MATRIX", np.roll(np.diag(signs), 3, axis=1)
    )
