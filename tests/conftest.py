import gc
import os
from unittest.mock import patch

import filecheck.main  # noqa: F401, before the folder tests/filecheck takes its name
import numpy as np
import pytest
import torch

from stepwell.dialects.aten import OPERATORS
from stepwell.dialects.tensor import DType
from stepwell.lowering.to_kernel.operators import LOWERINGS
from stepwell.lowering.to_loops.schedules.registry import SCHEDULES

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
def exact_numbers(monkeypatch):
    """Leaves out the balancing and the rotation of int8's factors, which would make fractions."""
    package = "stepwell.lowering.kernel.precision"
    monkeypatch.setattr(f"{package}.quantised.spreads_for", lambda w, x: np.float32(w != 0))
    monkeypatch.setattr(f"{package}.integers.SIGNED", DType.q8)


@pytest.fixture
def own_registries():
    """Undoes the formulas and the schedules that a test registers."""
    with patch.dict(LOWERINGS), patch.dict(OPERATORS), patch.dict(SCHEDULES):
        yield
