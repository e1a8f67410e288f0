"""A slice of the modules in `make fuzz`, and the proof that it would notice."""

from unittest.mock import patch

import pytest
from module_verdicts import judge_module
from modules import Module, Part, draw_module, shrink_module

from stepwell.compiler.frontend.shapes import regions
from stepwell.compiler.frontend.state.copying import Copier
from stepwell.compiler.frontend.state.later_calls import LaterCalls


@pytest.mark.parametrize("seed", range(16))
def test_a_random_module_is_served_or_refused_and_left_alone(seed):
    verdict = judge_module(module := draw_module(seed))
    assert not verdict.is_fault, f"{verdict.detail}\n{module}"


FAULTS = {
    "the model itself is traced": (
        patch.object(Copier, "__call__", lambda _, model: model),
        Part("self.calls += 1", "self.calls = 0"),
        "the model has changed",
    ),
    "a counter is compiled in": (
        patch.object(LaterCalls, "require_same", lambda *_: None),
        Part("self.calls += 1\nx = x * (self.calls // 4)", "self.calls = 0", may_be_refused=True),
        "call 3 is off",
    ),
    "a branch is lost": (
        patch.object(regions, "are_same", lambda *_: True),
        # At the smallest sizes, the compiler's own comparison would find it first.
        Part("x = x if x.shape[0] == 2 else x * 2"),
        "call 2 is off",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name):
    planted, part, detail = FAULTS[name]
    module = Module((part,), ((3, 2), (1, 2), (2, 2), (5, 2)), "randn")
    with planted:
        assert judge_module(module).detail.startswith(detail)
    assert not judge_module(module).is_fault


def test_a_failure_shrinks_to_its_cause():
    parts = Part("x = x + 1"), Part("x = -x"), Part("x = x * 2")
    small = shrink_module(Module(parts, ((1, 1),), "ones"), lambda x: "-x" in x.source)
    assert small.parts == parts[1:2]
