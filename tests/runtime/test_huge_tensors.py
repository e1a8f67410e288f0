"""Tensors of more than 2^31 elements. Pages that are never written take no memory."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import stepwell
from stepwell.runtime.memory import allocate

ROWS, COLUMNS = (1 << 16) + 3, (1 << 16) + 1
MARKS = {(0, 5): 1, (40_000, 7): 2, (ROWS - 2, 3): 3, (ROWS - 1, COLUMNS - 1): 4}


def marked(dtype, rows=ROWS):
    x = allocate(rows * COLUMNS * dtype.itemsize, may_be_huge=False)
    x = torch.from_numpy(x).view(dtype).view(rows, COLUMNS)
    for (row, column), value in MARKS.items():
        x[row % rows if row < ROWS - 2 else row - ROWS, column] = value
    return x


def compiled_for(model, x, *others, is_dynamic):
    if not is_dynamic:
        return stepwell.compile(model, (x, *others))
    shapes = [{0: "rows", 1: "columns"}, *[None] * len(others)]
    return stepwell.compile(model, (x[:50, :40].clone(), *others), dynamic_shapes=shapes)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_reads_beyond_2_to_the_32(is_dynamic):
    def reads(x, rows, places):
        return x[-2:, :8] * 2, x[:, -1] + 1, x.t()[3].argmax(), x[rows], x.flatten()[places]

    x = marked(torch.uint8)
    indices = torch.tensor([40_000, -1, ROWS - 2]), torch.tensor([-1, 40_000 * COLUMNS + 7])
    small = [torch.zeros_like(index) for index in indices]
    results = compiled_for(reads, x, *small, is_dynamic=is_dynamic)(x, *indices)
    assert all(map(torch.equal, results, reads(x, *indices)))
    assert results[-1].tolist() == [4, 2]


WHOLE = {
    "map": (torch.uint8, lambda x: x + 1),
    "transpose": (torch.uint8, lambda x: x.t().contiguous()),
    "reductions": (torch.uint8, lambda x: (x.amax(0), x.amax(1), x.argmax(), x.max())),
    "arena": (torch.uint8, lambda x: x.cumsum(1, dtype=torch.uint8).flip(0).amax(1)),
    "write": (torch.uint8, lambda x: x[-1].add_(x[0])),
    "nonzero": (torch.bool, lambda x: x.nonzero()),
    "product": (torch.float32, lambda x: (x @ x[-3:].t(), x[:, :8].t() @ x)),
    "convolution": (
        torch.float32,
        lambda x: F.conv2d(x[None], x[None, None, -2:, 2:4] + 1, None, 3),
    ),
}


@pytest.mark.sweep
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize("name", WHOLE)
def test_kernels_that_run_over_more_than_2_to_the_31(name, is_dynamic):
    """It needs 10 GB."""
    dtype, model = WHOLE[name]
    rows = (1 << 15) + 3
    ours, theirs = marked(dtype, rows), marked(dtype, rows)
    results = [compiled_for(model, ours, is_dynamic=is_dynamic)(ours), model(theirs)]
    actual, expected = (x if isinstance(x, tuple) else (x,) for x in results)
    assert all(map(torch.equal, (*actual, ours[-2:]), (*expected, theirs[-2:])))
    assert np.count_nonzero(expected[0])
