"""fuse-dequantise, on layers that are quantised by hand."""

import pytest
import torch
import torch.nn.functional as F
from support import INF, NAN, Model, assert_close_overall, in_sweep, remarks_of

import stepwell
from stepwell.compiler.assembly import needs_of
from stepwell.lowering.target.cpu import NAMED_TARGETS

r, i8, u8 = torch.randn, torch.int8, torch.uint8
RUNNABLE = [name for name, x in NAMED_TARGETS.items() if not needs_of(x).missing()]
INTEGERS, EXPANDED = "is multiplied in integers", "is expanded in registers"
IN_EACH_CALL = "is dequantised in each call"


def rounded(x, zero=4, dtype=i8, most=None):
    limits = torch.iinfo(dtype)
    codes = ((x * 32).round() + zero).clamp(limits.min, most or limits.max).to(dtype)
    return (codes.float() - zero) / 32


def layer(body, *shape, dtype=i8, axis=0, has_zeros=False, codes=None):
    """`body(x, w)`, for a weight with a scale and perhaps a zero point along `axis`."""
    limits, along = torch.iinfo(dtype), [n if i == axis else 1 for i, n in enumerate(shape)]
    codes = codes or (limits.min, limits.max + 1)
    return Model(
        lambda m, x, *more: body(x, (m.codes - m.zeros) * m.scales, *more),
        codes=torch.randint(*codes, shape, dtype=dtype),
        zeros=torch.randint(*codes, along) * has_zeros,
        scales=torch.rand(along) / 99,
    )


def check(model, how, *calls, shapes=None, **options):
    compiled = stepwell.compile(model, calls[0], dynamic_shapes=shapes and [shapes], **options)
    for inputs in calls:
        assert_close_overall(compiled(*inputs), model(*inputs))
    remarks = remarks_of(compiled, "fuse-dequantise", how != IN_EACH_CALL)
    assert remarks and all(how in remark for remark in remarks)
    return compiled


@pytest.mark.parametrize("dtype", [u8, in_sweep(i8)])
@pytest.mark.parametrize("target", [None, *map(in_sweep, RUNNABLE)])
def test_both_zero_points_are_corrected(dtype, target):
    def body(x, w):
        return F.linear(rounded(x, 100, dtype), w)

    model, calls = layer(body, 37, 53, dtype=dtype, has_zeros=True), [(r(n, 53),) for n in (5, 1)]
    check(model, INTEGERS if target is None else "", *calls, shapes=({0: "rows"},), target=target)


@pytest.mark.parametrize(
    ("zero", "options"),
    [(77, {"stride": 2, "dilation": 2}), in_sweep(0, {}), in_sweep(255, {"groups": 2})],
)
def test_a_convolution_pads_with_the_zero_point(zero, options):
    def body(x, w):
        return F.conv2d(rounded(x, zero, u8), w, padding=(2, 1), **options)

    model = layer(body, 20, 36 // options.get("groups", 1), 3, 3, has_zeros=zero == 77)
    calls = (r(2, 36, 9, 11),), (r(2, 36, 14, 11),)
    check(model, INTEGERS, *calls, shapes=({2: "height"},))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("body", "weight", "input", "axis", "how"),
    [
        (lambda x, w: w @ rounded(x), (32, 64), (64, 5), 0, INTEGERS),
        (lambda x, w: rounded(x) @ w, (3, 64, 32), (3, 5, 64), 2, INTEGERS),
        (lambda x, w: x @ w, (64, 32), (5, 64), 0, IN_EACH_CALL),
        (lambda x, w: F.conv1d(x, w, padding=3), (16, 22, 5), (2, 22, 15), 0, EXPANDED),
        (lambda x, w: F.conv1d(x, w, groups=16), (16, 1, 3), (2, 16, 9), 0, IN_EACH_CALL),
        (
            lambda x, w: F.conv_transpose2d(rounded(x), w, stride=2, padding=1),
            *((16, 20, 4, 4), (2, 16, 5, 6), 1, INTEGERS),
        ),
    ],
)
def test_other_products(body, weight, input, axis, how):
    check(layer(body, *weight, axis=axis), how, (r(input),))


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y.sigmoid().view(-1, 4, 8).flip(2).mT.tanh(),
        in_sweep(lambda y: y.roll(y.shape[0], 1).relu()),
        in_sweep(lambda y: y[:, y.shape[0] % 32].relu()),
        in_sweep(lambda y: y[:, 3] * 2),
    ],
)
def test_fusion_may_move_the_columns(after):
    model = layer(lambda x, w: after(F.linear(x, w)), 32, 64)
    check(model, EXPANDED, (r(5, 64),), (r(7, 64),), shapes=({0: "rows"},))


@pytest.mark.sweep
def test_seven_bits_take_the_faster_instruction():
    model = layer(lambda x, w: F.linear(rounded(x, 60, u8, most=127), w), 37, 61)
    assert "-> u7" in check(model, INTEGERS, (9 * r(5, 61),)).stages["fuse-dequantise"]


@pytest.mark.sweep
def test_seven_bits_have_no_room_for_a_larger_padding():
    model = layer(lambda x, w: F.conv1d(rounded(x, 200, u8, most=127), w, padding=1), 8, 16, 3)
    assert "-> u7" not in check(model, INTEGERS, (9 * r(2, 16, 5),)).stages["fuse-dequantise"]


@pytest.mark.sweep
def test_integer_products_keep_four_bits():
    model = layer(lambda x, w: F.linear(rounded(x), w), 37, 68, codes=(-8, 8), has_zeros=True)
    assert "u4[37, 72]" in check(model, INTEGERS, (r(5, 68),)).stages["fuse-dequantise"]


def test_a_tied_table_is_stored_once_and_in_four_bits():
    model = layer(lambda ids, w: F.linear(F.embedding(ids, w), w), 320, 256, codes=(-8, 8))
    compiled = check(model, "", (torch.randint(320, (3, 7)),))
    assert len(compiled._program.weights) < 0.6 * model.codes.numel()


@pytest.mark.sweep
def test_weights_of_zero_meet_infinities():
    model, x = layer(F.linear, 96, 16, codes=(-8, 8)), r(4, 16)
    x[0, 0], x[1, 3], x[2, 2] = NAN, INF, -INF
    torch.testing.assert_close(stepwell.compile(model, x)(x), model(x), equal_nan=True)


@pytest.mark.sweep
def test_without_the_pass_the_weights_stay_bytes():
    model, x = layer(F.linear, 64, 256), r(3, 256)
    compiled = stepwell.compile(model, x, disable="fuse-dequantise")
    assert_close_overall(compiled(x), model(x))
    assert len(compiled._program.weights) < 1.1 * model.codes.numel()
