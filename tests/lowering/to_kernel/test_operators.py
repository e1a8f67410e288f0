"""Every operator in the table, against eager PyTorch."""

import re
from pathlib import Path

import pytest
import torch
from operator_cases import CASES
from operator_cases.basic import binary, comparisons
from operator_cases.inputs import DTYPES, INTEGERS, r, sample
from support import HALVES, INF, assert_stages_parse_back, check, in_sweep, parse
from torch import nn

from stepwell.compiler.frontend.comparison.in_pytorch import check_shapes
from stepwell.compiler.frontend.decompositions.table import decompositions
from stepwell.compiler.frontend.torch_compat import is_composite
from stepwell.compiler.stages.wellformed import check_module
from stepwell.dialects.graph import FuncOp
from stepwell.lowering.to_kernel.operators import LOWERINGS


@pytest.fixture(scope="module")
def seen():
    return {}


def run_case(name, seen):
    if name not in seen:
        torch.manual_seed(0)
        seen[name] = check(*CASES[name]())
    return seen[name]


@pytest.mark.parametrize("name", CASES)
def test_matches_eager_and_parses_back(name, seen):
    """Parsing is slow, so this takes the stages that show each op's syntax at its level."""
    loops = ["expand-math"] * (list(CASES).index(name) % 8 == 0)
    assert_stages_parse_back(run_case(name, seen), ["import", "plan-memory", *loops])


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_every_stage_parses_back(name, seen):
    assert_stages_parse_back(run_case(name, seen))


@pytest.mark.sweep
@pytest.mark.parametrize("name", CASES)
def test_the_reference_evaluator_agrees_at_every_stage(name):
    model, *inputs = CASES[name]()
    assert check(model, *inputs).verify(*inputs)


@pytest.mark.parametrize("name", CASES)
def test_right_ir_passes_the_checks_on_users_ir(name, seen):
    check_module(module := parse(run_case(name, seen).stages["import"]))
    check_shapes(FuncOp.of(module))


IN_HALF = (
    "unary activations binary arithmetic clamp comparisons powers reductions reductions-with-nan "
    "mean-and-var norms scalars empty softmax layer-norm rms-norm batch-norm batch-statistics "
    "views cat placements running-sums creation embedding gather products addmm attention "
    "functions extremes running-extremes sort pooling group-norm scatter-reduce masks"
)


def in_turns(names, dtypes, always=()):
    """All pairs. The quick ones give the dtypes to the names in turn, besides `always`."""
    others = [dtype for dtype in dtypes if dtype not in always]
    return [
        (name, dtype) if dtype in (*always, others[n % len(others)]) else in_sweep(name, dtype)
        for n, name in enumerate(names.split())
        for dtype in dtypes
    ]


@pytest.mark.parametrize(("name", "dtype"), in_turns(IN_HALF, HALVES))
def test_half_types(name, dtype):
    model, *inputs = CASES[name]()
    model = model.to(dtype) if isinstance(model, nn.Module) else model
    check(model, *(x.to(dtype) if x.is_floating_point() else x for x in inputs))


def test_every_operator_has_a_case(seen):
    stages = (run_case(name, seen).stages[stage] for name in CASES for stage in ("import", "cse"))
    assert set(LOWERINGS) - set(re.findall(r"aten\.[\w.]+", "".join(stages))) == set()


def test_every_operator_is_documented():
    page = (Path(__file__).parents[3] / "docs/operators.md").read_text()
    assert {name.removeprefix("aten.") for name in LOWERINGS} - set(
        re.findall(r"`([\w.]+)`", page)
    ) == set()


@pytest.mark.parametrize("dtype", DTYPES)
def test_conversion_and_promotion(dtype):
    def mixed(x, *others):
        return [(x.to(y.dtype), *binary(x, y), *comparisons(x, y), x < y[0]) for y in others]

    check(mixed, sample(dtype, 21), *(sample(other, 21) for other in DTYPES))


def test_stacking_many_tensors():
    check(lambda x: torch.stack(x.unbind(), 1), r(350, 3))


def test_zeros_of_both_signs_are_kept_apart():
    compiled = check(lambda x: (1 / (x * 0.0), 1 / (x * -0.0), x + 1, x + 1.0), torch.arange(1, 4))
    assert compiled(torch.arange(1, 4))[1].tolist() == [-INF] * 3


def test_a_long_sum_keeps_its_precision():
    x = torch.rand(3_000_000, 2) + 1
    for actual in check(lambda x: (x.sum(0), x.T.contiguous().sum(1)), x)(x):
        torch.testing.assert_close(actual, x.double().sum(0).float(), rtol=2e-7, atol=0)


IN_INTEGERS = "integer-arithmetic extremes running-extremes sort scatter-reduce"


@pytest.mark.parametrize(("name", "dtype"), in_turns(IN_INTEGERS, INTEGERS, [torch.uint8]))
def test_integer_types(name, dtype):
    model, *inputs = CASES[name]()
    check(model, *(x.to(dtype) if x.dtype in (torch.float32, torch.int32) else x for x in inputs))


def test_every_core_operator_compiles():
    names = (
        name.removeprefix("aten::").partition(".")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::")
    )
    overloads = [
        getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names
    ]
    table = decompositions()
    lacking = {
        op.__name__.partition(".")[0]
        for op in overloads
        if torch.Tag.core in op.tags
        and op not in table
        and not is_composite(op)
        and not {str(op), str(op.overloadpacket)} & LOWERINGS.keys()
    }
    numbers = {"_local_scalar_dense", "sym_numel", "sym_storage_offset"}  # the frontend reads them
    # The decomposition makes resize_ functional.
    assert {name for name in lacking if "backward" not in name} <= numbers | {"resize_"}
