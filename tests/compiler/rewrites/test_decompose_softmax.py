import pytest
import torch
import torch.nn.functional as F
from support import HALVES, INF, NAN, assert_matches, check, check_on_and_off, count_kernels, ops_in

r = torch.randn
PASS = "decompose-softmax"
HARD_ROWS = [
    [1e4, -1e4, 9999, 0],
    [-1e4, -1e4, -10001, -INF],
    [410, -350, 409, 89],
    [-INF, -INF, 3, -INF],
    [-INF] * 4,
    [0, NAN, 1, 2],
    [NAN, -INF, -INF, -INF],
    [INF, 0, 1, 2],
]


def both_forms(x):
    return [
        op(x, dim) for op in (torch.softmax, torch.log_softmax) for dim in range(max(x.ndim, 1))
    ]


def test_the_pieces():
    assert ops_in(check(lambda x: x.softmax(0), r(3)), PASS) == [
        *("amax", "sub", "exp", "sum", "reciprocal", "mul")
    ]
    assert ops_in(check(lambda x: x.log_softmax(0), r(3)), PASS) == [
        *("amax", "sub", "exp", "sum", "log", "sub")
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, *HALVES])
def test_far_apart_masked_and_undefined_logits(dtype):
    rows = torch.tensor(HARD_ROWS).repeat(1, 9).to(dtype)

    def along_and_across(x, transposed):
        return x.softmax(1), x.log_softmax(1), transposed.softmax(0), transposed.log_softmax(0)

    check_on_and_off(PASS, along_and_across, rows, rows.T.contiguous())


@pytest.mark.parametrize("shape", [(), (1,), (0,), (3, 1), (3, 0), (0, 3), (1, 1, 2)])
def test_short_axes(shape):
    ops = ops_in(check_on_and_off(PASS, both_forms, r(shape)), PASS)
    assert sum("softmax" in op for op in ops) == 2 * shape.count(0)  # an empty axis has no max


@pytest.mark.parametrize("head", [8, 600])
def test_a_masked_row_is_nan_in_softmax_and_zero_in_attention(head):
    def both(q, k, keep):
        by_hand = (q @ k.mT).masked_fill(~keep, -INF).softmax(-1)
        return by_hand, F.scaled_dot_product_attention(q, k, k, keep)

    keep = torch.rand(5, 7) > 0.3
    keep[2] = False
    inputs = r(1, 2, 5, head) / head**0.5, r(1, 2, 7, head), keep
    by_hand, attention = check_on_and_off(PASS, both, *inputs)(*inputs)
    assert by_hand[:, :, 2].isnan().all() and not attention[:, :, 2].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", [torch.softmax, torch.log_softmax])
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_fusion_leaves_one_kernel_and_no_temporary(op, dim, dtype):
    def model(x):
        return op(x, dim)

    compiled = check(model, r(3, 9, 70).to(dtype), dynamic_shapes=[{0: "batch", 2: "seq"}])
    assert count_kernels(compiled) == 1
    assert "arena(0)" in compiled.stages["plan-memory"]
    assert_matches(compiled, model, (r(17, 9, 1) * 9).to(dtype))


def test_both_forms_of_one_tensor_are_a_kernel_each():
    compiled = check(lambda x: (x.softmax(-1), x.log_softmax(-1), x.softmax(0)), r(5, 70))
    assert count_kernels(compiled) == 3


def test_a_wider_result():
    check_on_and_off(PASS, lambda x: x.softmax(-1, dtype=torch.float32), (r(3, 50) * 9).half())
