"""The errors that docs/numerics.md states for the functions that are computed in float64 lanes."""

import math
from functools import cache

import mpmath
import numpy as np
import pytest
import torch
from support import INF, NAN, in_sweep

import stepwell
from stepwell.compiler.assembly import needs_of
from stepwell.lowering.target.cpu import NAMED_TARGETS

F32, F64 = torch.float32, torch.float64
UNARY = """exp exp2 expm1 sinh cosh tanh log log2 log10 log1p asinh acosh atanh
    sin cos tan asin acos atan erf erfc erfinv lgamma""".split()  # noqa: SIM905
BINARY = ["pow", "atan2", "hypot", "fmod"]
# Those that NumPy lacks.
IN_MPMATH = {x: getattr(mpmath, x) for x in ("erf", "erfc", "erfinv")} | {
    "lgamma": lambda x: mpmath.loggamma(x)
}
# test_vector_math.py has these.
IN_FLOAT32_LANES = "exp", "erf", "tanh"
MOST_ULPS = {
    F32: dict.fromkeys(UNARY + BINARY, 0.52) | dict.fromkeys(("log", "log2", "log10"), 0.50001),
    F64: dict.fromkeys(UNARY + BINARY, 1.1) | {"erfinv": 2.0, "lgamma": 2.0},
}
BUILDS = [
    *((dtype, None) for dtype in (F32, F64)),
    *(in_sweep(dtype, target) for dtype in (F32, F64) for target in ("x86-64-v2", "x86-64-v3")),
]
# All samples go through the compiled code in pieces of this length.
PIECE = 4096


def names_for(dtype):
    return [x for x in UNARY + BINARY if dtype is F64 or x not in IN_FLOAT32_LANES]


def eager(name, x, y):
    return getattr(torch, name)(*[x, y][: 1 + (name in BINARY)])


@cache
def compiled(dtype, target):
    """A function from two vectors to a dictionary with each elementary function of them."""
    if target and needs_of(NAMED_TARGETS[target]).missing():
        pytest.skip(f"this CPU cannot run {target}")
    examples = torch.ones(PIECE, dtype=dtype), torch.ones(PIECE, dtype=dtype)
    return stepwell.compile(
        lambda x, y: {name: eager(name, x, y) for name in names_for(dtype)}, examples, target=target
    )


def ours(x, y, target=None):
    x, y = torch.broadcast_tensors(x, y)
    padded = (torch.cat([v.flatten(), v.new_ones(-v.numel() % PIECE)]).split(PIECE) for v in (x, y))
    pieces = list(map(compiled(x.dtype, target), *padded))
    return {n: torch.cat([p[n] for p in pieces])[: x.numel()].view(x.shape) for n in pieces[0]}


def exact(name, x, y):
    """The true results, with 11 or more bits beyond the operands' precision."""
    if x.dtype is F32 and name != "fmod":
        return eager(name, x.double(), y.double()).numpy()
    if name in IN_MPMATH:  # which is slow, and only asked where the result is not plain
        results = eager(name, x, y).numpy().astype(np.longdouble)
        with mpmath.workprec(80):
            for n in (
                (x.abs() < {"erfinv": 1, "lgamma": INF}.get(name, 28)).nonzero().flatten().tolist()
            ):
                results[n] = np.longdouble(mpmath.nstr(IN_MPMATH[name](float(x[n])), 25))
        return results
    return getattr(np, name)(
        *(v.numpy().astype(np.longdouble) for v in [x, y][: 1 + (name in BINARY)])
    )


def worst_ulps(name, actual, x, y):
    with np.errstate(all="ignore"):
        actual, true = actual.numpy(), exact(name, x, y)
        info, rounded = np.finfo(actual.dtype), true.astype(actual.dtype)
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(actual[~finite], rounded[~finite], name)
        exponent = np.frexp(np.maximum(abs(true), info.tiny))[1]
        return float(np.ldexp(abs(actual - true), info.nmant + 1 - exponent)[finite].max(initial=0))


def samples(dtype, count):
    """Pairs from all exponents, from everyday ranges, and close to where digits cancel."""
    info, integers = torch.finfo(dtype), torch.int32 if dtype is F32 else torch.int64

    def between(low, high):
        return torch.empty(count, dtype=F64).uniform_(low, high)

    def any_bits():
        return torch.empty(count, dtype=integers).random_(-(2 ** (info.bits - 1)), None).view(dtype)

    def small():
        return between(-1, 1) * between(math.log(info.eps), 0).exp()

    def with_any_power(x):
        return x, between(-1.05, 1.05) * math.log(info.max) / x.to(dtype).log()

    pairs = [
        (any_bits(), any_bits()),
        (between(-1, 1), between(-1, 1)),
        (between(-7, 7), between(-30, 30).round()),
        (between(-30, 30), between(-3, 3)),
        (between(-1.1, 1.1) * math.log(info.max), between(-3, 3)),
        (small(), small()),
        (small() * info.tiny * 64, small() * between(math.log(info.tiny), 5).exp()),
        (small() - 1, between(0, 3)),
        with_any_power(small() + 1),
        with_any_power(between(0, 3)),
        (between(0, 44).exp2().round() * (math.pi / 2), between(0, 9)),
    ]
    return [torch.cat([x.to(dtype) for x in side]) for side in zip(*pairs, strict=True)]


def assert_within_bounds(dtype, target, count, for_mpmath):
    torch.manual_seed(0)
    x, y = samples(dtype, count)
    worst = {}
    for name, actual in ours(x, y, target).items():
        step = count // for_mpmath if dtype is F64 and name in IN_MPMATH else 1
        kept = (x > 0) | (name != "lgamma")  # the rest is the C library's
        worst[name] = worst_ulps(name, *(v[kept][::step] for v in (actual, x, y)))
    print({name: round(ulps, 5) for name, ulps in worst.items()})
    assert not {name: ulps for name, ulps in worst.items() if not ulps <= MOST_ULPS[dtype][name]}
    assert worst["fmod"] == 0


@pytest.mark.parametrize(("dtype", "target"), BUILDS)
def test_samples(dtype, target):
    assert_within_bounds(dtype, target, 1000, for_mpmath=20)


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "target"), BUILDS)
def test_many_samples(dtype, target):
    assert_within_bounds(dtype, target, 200_000, for_mpmath=1000)


@pytest.mark.parametrize(("dtype", "target"), BUILDS)
def test_edge_values_and_signs_of_zero(dtype, target):
    info = torch.finfo(dtype)
    sizes = [0, info.tiny * info.eps, info.tiny, 0.5, 1 - info.eps / 2, 1, 1 + info.eps, 2, 3]
    sizes += [1 / info.eps + 1, 1e22, info.max / 2, info.max, INF]
    edges = torch.tensor([NAN, *sizes, *(-float(size) for size in sizes)], dtype=dtype)
    x, y = torch.cartesian_prod(edges, edges).T
    for name, actual in ours(x, y, target).items():
        if name in IN_MPMATH:
            true = eager(name, x.double(), y).numpy()
        else:
            with np.errstate(all="ignore"):
                true = exact(name, x.double(), y.double())
        with np.errstate(over="ignore"):
            expected = torch.from_numpy(true.astype(actual.numpy().dtype))
        close = torch.isclose(actual, expected, 2 * info.eps, sizes[1], equal_nan=True)
        right = close & ((actual.signbit() == expected.signbit()) | expected.isnan())
        assert right.all(), (name, x[~right], y[~right], actual[~right])


@pytest.mark.parametrize(("dtype", "target"), BUILDS)
def test_exact_cases_are_exact(dtype, target):
    def assert_gives(name, rows):
        x, y, expected = torch.tensor(rows, dtype=dtype).T
        assert torch.equal(ours(x, y, target)[name], expected), name

    exponents, digits = (range(-149, 128), 24) if dtype is F32 else (range(-1074, 1024), 53)
    assert_gives("exp2", [(n, 0, 2.0**n) for n in exponents])
    assert_gives("log2", [(2.0**n, 0, n) for n in exponents])
    assert_gives("log10", [(10.0**n, 0, n) for n in range(23) if 5**n < 2**digits])
    powers = [(x, n) for x in range(-200, 2000) for n in range(54) if abs(x) ** n < 2**digits]
    assert_gives("pow", [(x, n, float(x**n)) for x, n in powers])
    assert_gives("pow", [(2, n, 2.0**n) for n in exponents])
    assert_gives("pow", [(x * x, 1.5, x**3) for x in range(256)])
    assert_gives("hypot", [(3 * n, 4 * n, 5 * n) for n in range(1000)])


def test_the_logarithms_of_relative_positions_are_correctly_rounded():
    """T5 and DeBERTa truncate a multiple of them to the number of a bucket."""
    x = torch.arange(1, 4097) / torch.tensor([[8], [16], [32], [128], [127]])
    assert torch.equal(ours(x, x)["log"], x.double().log().float())


@pytest.mark.sweep
@pytest.mark.parametrize("name", [x for x in UNARY if x not in IN_FLOAT32_LANES])
def test_every_257th_float(name):
    x = torch.arange(-(2**31), 2**31, 257).int().view(F32)
    function = stepwell.compile(lambda x: eager(name, x, x), x)
    pieces = zip(function(x).split(2**20), x.split(2**20), strict=True)
    worst = max(worst_ulps(name, actual, x, x) for actual, x in pieces)
    print(f"{name}: {worst:.5f} ulps")
    assert worst <= MOST_ULPS[F32][name]
