"""Conversions between float32 and the half types give PyTorch's bits."""

import numpy as np
import pytest
import torch
from support import HALVES, assert_stages_parse_back, check

import stepwell
from stepwell.compiler.analysis.rounding import rounded, widened
from stepwell.dialects.tensor import DType
from stepwell.lowering.target.cpu import host_architecture
from stepwell.runtime.call.arrays import from_torch

# x86-64-v2 has no instruction for float16.
TARGETS = [None, "x86-64-v2"] if host_architecture() == "x86_64" else [None]


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def around_every_tie(dtype):
    values = every_value(dtype).double()
    ties = torch.cat(
        [(values[:-1] + values[1:]).div(2).float(), torch.tensor([65520, 1e38, 1e-45])]
    )
    return torch.cat([(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)])


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("target", TARGETS)
def test_conversions(dtype, target):
    def convert(halves, floats):
        return halves.float(), floats.to(dtype), floats.to(dtype).float() * 1

    inputs = every_value(dtype), around_every_tie(dtype)
    compiled = stepwell.compile(convert, inputs, target=target)
    assert_stages_parse_back(compiled)
    for actual, expected in zip(compiled(*inputs), convert(*inputs), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("dtype", HALVES)
def test_conversions_at_compile_time(dtype):
    def numbers(array):
        return torch.from_numpy(widened(array))

    assert_same_bits(numbers(from_torch(every_value(dtype))), every_value(dtype).double())
    floats, ours = around_every_tie(dtype), DType(str(dtype).removeprefix("torch."))
    assert_same_bits(numbers(rounded(floats.double().numpy(), ours)), floats.to(dtype).double())


@pytest.mark.parametrize("dtype", HALVES)
def test_fused_arithmetic_rounds_after_each_operator(dtype):
    def chain(x, y):
        return (x * y + 0.1) * 0.3 - y / 7, x * 1e5, x + 1e5, x == 0.1

    x, y = (torch.randn(2, 1001) * 0.1).to(dtype)
    for actual, expected in zip(stepwell.compile(chain, (x, y))(x, y), chain(x, y), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
def test_sums_accumulate_in_float32(dtype):
    ones = torch.ones(2, 4000, dtype=dtype)
    sums = check(lambda x: (x.sum(1), x @ x.T, x.cumsum(1)[:, -1]), ones)(ones)
    assert all(total.eq(4000).all() for total in sums)


def test_numpy_has_float16_but_no_bfloat16():
    x = np.arange(4, dtype=np.float16)
    half, brain = stepwell.compile(lambda x: (x + 1, x.bfloat16()), x)(x)
    assert (half.dtype, half.tolist()) == (np.float16, [1, 2, 3, 4])
    assert (brain.dtype, brain.tolist()) == (torch.bfloat16, [0, 1, 2, 3])
    with pytest.raises(stepwell.InputError, match="dtype float16, but was compiled for bfloat16"):
        stepwell.compile(torch.relu, brain)(x)
