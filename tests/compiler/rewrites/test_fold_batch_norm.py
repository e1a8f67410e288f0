from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from support import (
    HALVES,
    Model,
    assert_matches,
    check,
    check_on_and_off,
    count_kernels,
    ops_in,
    randomised,
    remarks_of,
)
from torch import nn

import stepwell

r = torch.randn
PASS = "fold-batch-norm"
NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


def folded(model, *args, **options):
    return check_on_and_off(PASS, randomised(model), *args, **options)


def declined(model, *args):
    compiled = check(randomised(model), *args)
    assert not remarks_of(compiled, PASS, True)
    return "".join(remarks_of(compiled, PASS, False))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("affine", [True, False])
def test_after_a_linear(bias, affine):
    model = nn.Sequential(nn.Linear(5, 7, bias), nn.BatchNorm1d(7, affine=affine))
    assert ops_in(folded(model, r(3, 5)), PASS) == ["linear"]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_after_a_convolution(rank, kind, groups):
    convolution = getattr(nn, f"{kind}{rank}d")(6, 6, 3, 2, 1, groups=groups, bias=groups != 2)
    model = randomised(nn.Sequential(convolution, NORMS[rank - 1](6)))
    assert ops_in(check(model, r(2, 6, *[6] * rank)), PASS) == ["convolution"]


def test_constants_fold_until_nothing_changes():
    def body(m, x):
        y = m.second(m.first(m.conv(x) * m.c + 0.5) / m.c.exp() - m.c[None])
        return torch.sub(m.c, 3 * (1 - y), alpha=0.25)

    layers = {"conv": nn.Conv2d(3, 4, 2), "first": nn.BatchNorm2d(4), "second": nn.BatchNorm2d(4)}
    compiled = folded(Model(body, c=r(4, 1, 1), **layers), r(2, 3, 5, 5))
    assert ops_in(compiled, PASS) == ["convolution"]
    assert len(remarks_of(compiled, PASS, True)) == 9


def test_weights_that_are_computed_from_weights():
    norm = randomised(nn.BatchNorm1d(5))
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 5, 2)), norm).eval()
    nn.init.normal_(model[0].parametrizations.weight.original0)
    assert ops_in(check(model, r(2, 4, 3)), PASS) == ["convolution"]


def test_a_frozen_norm_that_is_spelled_out():
    def body(m, x):
        scale = m.gamma.reshape(1, -1, 1) * (m.variance.reshape(1, -1, 1) + 1e-5).rsqrt()
        return m.conv(x) * scale + (m.beta[:, None] - m.mean[:, None] * scale)

    statistics = {"gamma": r(5), "beta": r(5), "mean": r(5), "variance": torch.rand(5) + 0.3}
    model = Model(body, conv=nn.Conv1d(4, 5, 2), **statistics)
    assert ops_in(check(model, r(2, 4, 3)), PASS) == ["convolution"]


def test_integer_products_are_left_exact():
    model = Model(lambda m, x: (x @ m.w + 2**60) * 3 + 1, w=torch.randint(-9, 9, (3, 4)))
    x = torch.randint(-9, 9, (2, 3))
    assert torch.equal(stepwell.compile(model, x)(x), model(x))


def test_what_is_not_a_scale_for_each_channel_stays():
    def body(m, x, y):
        return m.conv(x) * m.c, m.c[:, None, None] / m.conv(y), m.conv(x + y) * m.c[:1].double()

    model = Model(body, conv=nn.Conv2d(3, 4, 1, bias=False), c=r(4))
    reasons = declined(model, *(torch.rand(2, 3, 4, 4).round() + 1 for _ in "xy"))
    assert "not the product's channel axis" in reasons and "shape or the dtype" in reasons


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.norm(m.fc(x).transpose(1, 2)).transpose(1, 2),
        lambda m, x: m.norm(m.fc(x).flatten(0, 1)),
        lambda m, x: m.fc(m.norm(x.transpose(1, 2)).transpose(1, 2)),
        lambda m, x: m.fc(m.norm(m.norm(x.flatten(0, 1)))),
        lambda m, x: m.norm(m.wide(x.flatten(0, 1)).view(-1, 6, 2)),
        lambda m, x: m.tall(m.norm(x.flatten(0, 1)[..., None].repeat(1, 1, 2)).flatten(1)),
    ],
)
def test_through_views_and_before_a_linear(body):
    layers = {"fc": nn.Linear(6, 6), "wide": nn.Linear(6, 12), "tall": nn.Linear(12, 3, bias=False)}
    model = Model(body, norm=nn.BatchNorm1d(6), **layers)
    compiled = folded(model, r(2, 6, 6), dynamic_shapes=[({0: "batch", 1: "seq"},)])
    assert not any("norm" in op or op in ("mul", "add") for op in ops_in(compiled, PASS))
    assert_matches(compiled, model, r(6, 5, 6))


@pytest.mark.parametrize("rank", [3, 4, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_sizes_that_only_coincide_become_an_epilogue(rank, dtype):
    size = 32 if rank == 4 else 8
    model = randomised(nn.Sequential(nn.Linear(size, size), NORMS[rank - 3](size))).to(dtype)
    compiled = check_on_and_off(PASS, model, r(3, *[size] * (rank - 1)).to(dtype))
    assert ops_in(compiled, PASS)[:3] == ["linear", "mul", "add"]
    assert count_kernels(compiled) == 1
    assert "axis 1" in remarks_of(compiled, PASS, False)[0]


def test_before_a_linear_along_another_axis():
    assert "axis 1" in declined(nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 6)), r(2, 6, 6))


def nearest(exact, dtype):
    """Found by exact arithmetic, among the neighbours of a value that was rounded twice."""
    bits = torch.tensor(exact).to(dtype).view(torch.int16)
    neighbours = [(bits + step).view(dtype).item() for step in (-1, 0, 1)]
    return min(neighbours, key=lambda near: abs(Fraction(near) - Fraction(exact)))


@pytest.mark.parametrize("dtype", HALVES)
def test_half_weights_are_rounded_once(dtype):
    model = randomised(nn.Sequential(nn.Linear(8, 40, bias=False), nn.BatchNorm1d(40, eps=2**-30)))
    linear, norm = model[0].to(dtype), model[1]
    with torch.no_grad():
        norm.bias.zero_()
        norm.running_mean.zero_()
        # The first product lies just below a tie, which it would round to in float32.
        linear.weight[0, 0], norm.running_var[0] = 1, 1
        norm.weight[0] = 1 + 1.5 * torch.finfo(dtype).eps
        scale = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
        exact = (linear.weight.double() * scale[:, None]).T
    identity = torch.eye(8, dtype=dtype)
    weights = stepwell.compile(model, identity)(identity)
    assert weights.tolist() == [[nearest(x, dtype) for x in row] for row in exact.tolist()]
    assert weights[0, 0] != exact[0, 0].float().to(dtype)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float64])
def test_other_dtypes(dtype):
    model = randomised(nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5))).to(dtype)
    compiled = check_on_and_off(PASS, model, r(2, 3, 6, 6).to(dtype))
    assert ops_in(compiled, PASS) == ["convolution"]


@pytest.mark.parametrize(
    ("factor", "inputs", "reason"),
    [(2.0**20, 2.0**-12, "finite"), (2.0**-20, 2.0**12, "underflow")],
)
def test_weights_that_would_leave_the_range_of_their_dtype(factor, inputs, reason):
    model = Model(lambda m, x: m.fc(x) * factor, fc=nn.Linear(9, 4, bias=False)).half()
    assert reason in declined(model, (r(3, 9) * inputs).half())


def test_a_large_mean_is_taken_off_before_the_linear():
    model = randomised(nn.Sequential(nn.BatchNorm1d(64), nn.Linear(64, 4)))
    model[0].running_mean += 200
    compiled = check(model.half(), (r(3, 64) + 200).half())
    assert "would cancel" in remarks_of(compiled, PASS, False)[0]


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (lambda m, x, w: (m.norm(y := m.fc(x)), y), "is also used by graph.return"),
        (lambda m, x, w: (m.norm((y := m.fc(x)).view(5, 5, 1)), y), "is also used by graph.return"),
        (lambda m, x, w: (m.fc(y := m.norm(x)), y), "its result is also used by graph.return"),
        (lambda m, x, w: m.norm(F.linear(x, w)), "not constant"),
        (lambda m, x, w: F.batch_norm(m.fc(x), w[0], m.norm.running_var), "not constant"),
        (lambda m, x, w: m.by_batch(m.fc(x)), "no running statistics"),
        (lambda m, x, w: m.fc(m.by_batch(x)), "no running statistics"),
    ],
)
def test_declines(body, reason):
    by_batch = nn.BatchNorm1d(5, track_running_stats=False)
    model = Model(body, fc=nn.Linear(5, 5), norm=nn.BatchNorm1d(5), by_batch=by_batch)
    assert reason in declined(model, r(5, 5), r(5, 5))


def test_one_layer_under_two_norms_and_none():
    norms = {"a": nn.BatchNorm1d(7), "b": nn.BatchNorm1d(7, affine=False)}
    model = Model(
        lambda m, x, y: (m.a(m.fc(x)), m.b(m.fc(y)), m.fc(x)), fc=nn.Linear(5, 7), **norms
    )
    assert ops_in(folded(model, r(3, 5), r(3, 5)), PASS) == ["linear"] * 3


def test_a_layer_that_runs_twice_keeps_one_copy_of_its_folded_weights():
    block = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.ReLU())
    compiled = folded(Model(lambda m, x: m.block(m.block(x)), block=block), r(3, 5))
    assert compiled.stages["cse"].count("graph.weight") == 2
