"""A slice of `make fuzz`, and the proof that it would notice."""

import re
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from cases import Case, Kind, Options, Step, Tensor
from drawing import draw
from isolation import Isolated
from mutations import judge_file, mutant
from shrinking import shrink
from support import assert_every_op_has_a_source, assert_stages_parse_back, in_sweep
from verdicts import judge

import stepwell
from stepwell.lowering.kernel.memory import planning
from stepwell.lowering.to_llvm.instructions import RULES
from stepwell.lowering.to_loops.builder import LoopBuilder


@pytest.fixture(scope="module")
def isolated():
    stepwell.compile(torch.relu, torch.ones(1))  # or each child would set the compiler up
    with Isolated(judge) as isolated:
        yield isolated


@pytest.mark.parametrize("seed", [*range(10), *map(in_sweep, range(10, 20))])
def test_a_random_program_matches_eager_and_stays_in_its_buffers(seed, isolated):
    verdict = isolated(case := draw(seed))
    assert verdict.outcome == "matching", f"{verdict.detail}\n{case}"


@pytest.mark.parametrize("seed", [0, in_sweep(5), 10, in_sweep(15)])
def test_its_stages_parse_back_and_verify(seed):
    case = draw(seed)
    compiled = stepwell.compile(case.model(), case.arguments(0), None, case.dynamic_shapes)
    assert_stages_parse_back(compiled)
    assert_every_op_has_a_source(compiled)
    assert compiled.verify(*case.arguments(1))


def test_a_damaged_file_is_refused_or_right():
    mutants = list(map(mutant, range(1500)))
    with Isolated(judge_file) as isolated:
        verdicts = list(map(isolated, mutants))
    assert [f"{v.detail}\n{x}" for x, v in zip(mutants, verdicts, strict=True) if v.is_fault] == []
    assert {"refused", "matching"} <= {verdict.outcome for verdict in verdicts}


def case_of(*lines, shape=(5, 21)):
    steps = tuple(Step(f"v{n}", line, Kind.ROUNDS) for n, line in enumerate(lines, 1))
    x = Tensor("x0", torch.float32, tuple((extent,) * 3 for extent in shape))
    return Case((x,), steps, (steps[-1].name,), Options())


def load_without_mask(b, op, type, base, offset, mask, otherwise):
    """The result is right, so only a guard page can tell."""
    return b.select(mask, RULES["vector.load"](b, op, type, base, offset), otherwise)


def store_without_mask(b, op, type, base, offset, mask, value):
    b.store(value, b.address(op.operands[0].type, base, offset), align=4)


def sloppy_division(b, op, type, x, y):
    return b.fdiv(x, b.fmul(y, type(1.0001)))


def scratch_too_small(b, element, count, name, scratch=LoopBuilder.scratch):
    return scratch(b, element, max(count - 1, 1), name)


def rule(name, lowering):
    return patch.dict(RULES, {name: lowering})


FAULTS = {
    "a tail reads too far": (
        rule("vector.maskedload", load_without_mask),
        case_of("x0.tanh()", shape=(5, 23)),  # LLVM makes a scalar load of a tail of one
    ),
    "a tail writes too far": (
        rule("vector.maskedstore", store_without_mask),
        case_of("x0.tanh()", "v1.flatten().sort()[0][:64]"),
    ),
    "a tail of zeros is left out": (
        rule("vector.maskedstore", lambda *_: None),
        case_of("x0.abs().neg().relu()", "v1.flatten().sort()[0].sum()"),
    ),
    "scratch is too small": (
        patch.object(LoopBuilder, "scratch", scratch_too_small),
        case_of("F.scaled_dot_product_attention(x0, x0, x0)", shape=(1, 70, 64)),
    ),
    "tensors lie outside the arena": (
        patch.object(planning, "_end_of", lambda buffers, floor: floor),
        case_of("x0.cumsum(0)", "v1.cumsum(1)"),
    ),
    "a result is off by 1e-4": (rule("arith.divf", sloppy_division), case_of("x0 / 3")),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name, isolated):
    planted, case = FAULTS[name]
    with planted, Isolated(judge) as spoilt:
        verdict = spoilt(case)
    assert verdict.outcome == "wrong" or re.search("Segmentation|Violation", verdict.detail)
    assert isolated(case).outcome == "matching"


def test_a_failure_shrinks_to_its_cause():
    case = case_of("x0.tanh()", "v1.flip(0)", "v2.cumsum(1)", "v3 + v1", "v4.sum(0)")
    case = replace(case, options=Options(threads=5, disable=("cse",)))
    small = shrink(case, lambda x: "cumsum" in x.source and x.options.threads == 5)
    assert ([step.code for step in small.steps], small.options) == (
        ["x2.cumsum(1)"],
        Options(threads=5),
    )
    assert small.arguments(0)[0].shape == (1, 1)
