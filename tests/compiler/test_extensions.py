"""A user's passes on kernels, formulas and schedules."""

import runpy
from pathlib import Path

import pytest
import torch
from support import assert_matches, check, stage_file
from wrong_passes import Edit

import stepwell
from stepwell.compiler.user_passes import is_extended
from stepwell.passes import (
    KernelBuilder,
    KernelPass,
    Scalar,
    Schedule,
    Tensor,
    formula,
    pointwise_formula,
    register_schedule,
)

EXAMPLES = Path(__file__).parents[2] / "examples"
pytestmark = pytest.mark.usefixtures("own_registries")


@torch.library.custom_op("tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / 2)


halved.register_fake(torch.empty_like)


def example(name):
    names = runpy.run_path(str(EXAMPLES / name))
    return names["f"], names["model"], names


def test_a_pass_on_kernels(tmp_path):
    f, model, names = example("own_kernel_pass.py")
    stages = list(f.stages)
    assert stages[stages.index("avoid-division") - 1] == "fold-padding"
    assert [f.stages[x].count("arith.divf") for x in ("fold-padding", "avoid-division")] == [2, 1]
    assert_matches(f, model, x := torch.randn(4, 8))

    passes = [names["AvoidDivision"]()]
    check(model, x, dump=tmp_path, disable=["fold-padding"])
    resumed = stepwell.compile(stage_file(tmp_path, "fuse-rows"), passes=passes)
    assert resumed.stages["llvm"] == f.stages["llvm"]
    with pytest.raises(stepwell.CompileError, match=r"runs after fold-padding, and .* is past it"):
        stepwell.compile(stage_file(tmp_path, "plan-memory"), passes=passes)


@pytest.mark.parametrize("after", ["plan-memory", "fuse", None])
def test_a_pass_cannot_run_after_everything(after):
    late = type("Late", (KernelPass,), {"name": "late", "after": after, "REWRITES": ()})
    with pytest.raises(stepwell.CompileError, match=r"Choose one of the stages import, "):
        stepwell.compile(torch.relu, torch.ones(3), passes=[late()])


def test_a_faulty_pass_on_kernels_is_named():
    edit = Edit("kernel.load", lambda op, _: op.parent.erase_op(op.parent.last_op))
    vars(edit)["after"] = "fuse-rows"
    with pytest.raises(stepwell.CompileError, match="The pass edit left a faulty"):
        stepwell.compile(torch.relu, torch.ones(3), passes=[edit])


def test_formulas_for_operators_that_cannot_be_traced():
    f, model, _ = example("own_operator.py")
    assert "aten.example.manhattan %x, %y" in f.stages["import"]
    assert f.stages["select-schedules"].count("kernel.map") == 1
    assert_matches(f, model, torch.randn(33, 24), torch.randn(9, 24))


def test_a_changed_formula_is_never_served_from_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("STEPWELL_CACHE_SIZE", "1")
    for factor in (0.5, 0.25):

        @pointwise_formula("tests::halved")
        def scaled(x: Scalar):
            return x * factor

        f = stepwell.compile(lambda x: halved(x), x := torch.randn(5))
        assert torch.equal(f(x), x * factor) and f.verify(x).ok == (factor == 0.5)
    assert not list(tmp_path.iterdir())


def test_an_operators_parameters_may_have_the_names_of_the_compilers_own():
    @torch.library.custom_op("tests::blend", mutates_args=())
    def blend(a: torch.Tensor, b: torch.Tensor, scales: float, types: int) -> torch.Tensor:
        return torch.from_numpy(a.numpy() * scales + b.numpy() + types)

    @pointwise_formula("tests::blend")
    def _(a: Scalar, b: Scalar, scales: float, types: int):
        return a * scales + b + types

    blend.register_fake(lambda a, *_: torch.empty_like(a))
    assert check(lambda x: blend(x, x[0], 3.0, 2), x := torch.randn(2, 5)).verify(x)


def misnamed(b: KernelBuilder, y: Tensor):
    return y


def misshapen(b: KernelBuilder, x: Tensor):
    return b.map([2], lambda i: x[i])


def failing(b: KernelBuilder, x: Tensor):
    return x.transposed


def reserved(b: KernelBuilder, name: Tensor):
    return name


@pytest.mark.parametrize(
    ("operator", "function", "message"),
    [
        ("halved", misnamed, "an operator of your own"),
        ("aten::relu", misnamed, "an operator of your own"),
        ("tests::halved", lambda b, x: x, "x of the formula for tests::halved needs a type"),
        ("tests::halved", reserved, "rename that parameter"),
        ("tests::halved", misnamed, "a formula that takes y, and not x"),
        ("tests::halved", misshapen, r"must return tensors of the shapes \[5\]"),
        ("tests::halved", failing, r"at test_extensions.py:\d+, failed: AttributeError"),
    ],
)
def test_a_bad_formula_is_named(operator, function, message):
    with pytest.raises(stepwell.CompileError, match=message):
        formula(operator)(function)
        stepwell.compile(lambda x: halved(x), torch.randn(5))


def test_a_schedule_of_ones_own(tmp_path):
    assert not is_extended()
    f, model, _ = example("own_schedule.py")
    assert is_extended() and "schedule squares(" in f.stages["select-schedules"]
    assert "squares: a square uses all" in f.remarks[-1].message
    assert "schedule across_rows" in check(torch.relu, torch.randn(9, 9)).stages["plan-memory"]

    check(model, x := torch.randn(77, 45), dump=tmp_path)
    file = stage_file(tmp_path, "select-schedules")
    file.write_text(file.read_text().replace("side = ", "side = 1"))
    assert_matches(stepwell.compile(file), model, x)
    assert_matches(f, model, torch.randn(77, 500))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"name": "mine"}, "must define applies_to, emit, tasks"),
        ({"name": "my schedule", "applies_to": 1, "emit": 1, "tasks": 1}, "needs a `name`"),
        ({"name": "sort", "applies_to": 1, "emit": 1, "tasks": 1}, "a built-in schedule"),
    ],
)
def test_a_bad_schedule_is_refused(members, message):
    with pytest.raises(stepwell.CompileError, match=message):
        register_schedule(type("Mine", (Schedule,), members))
