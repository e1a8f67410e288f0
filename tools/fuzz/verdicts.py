"""Compiles a case, runs it as usual and in the checking mode, and compares with eager."""

import logging
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from io import StringIO
from typing import Any
from unittest.mock import patch

import torch
from cases import CALLS, Case
from checking import compile_and_check
from oracle import Results, disagreement, distance, named

import stepwell
from stepwell.compiler.stages.listing import Listing
from stepwell.lowering.kernel.bands import plan
from stepwell.lowering.kernel.winograd import choice
from stepwell.lowering.target.cpu import NAMED_TARGETS
from stepwell.lowering.target.machine import Machine

FAULTS = "wrong", "crash", "hang"


@dataclass(frozen=True)
class Verdict:
    outcome: str
    """One of `FAULTS`, `matching`, `refused`, or `some sizes refused` and the others matching."""
    detail: str = ""

    @property
    def is_fault(self) -> bool:
        return self.outcome in FAULTS


def judge(case: Case) -> Verdict:
    return judged(lambda: _judge(case))


def judged(attempt: Callable[[], Verdict]) -> Verdict:
    unprinted = patch.object(Listing, "of")  # an eighth of the time, for no use
    try:
        with _quiet(), torch.no_grad(), unprinted:
            return attempt()
    except stepwell.CompileError as error:
        return Verdict("refused", str(error))
    except Exception as error:
        return Verdict("crash", "".join(traceback.format_exception(error, limit=-4)))


def _judge(case: Case) -> Verdict:
    options = case.options
    with small_cache(options.target, options.cache_bytes):
        usual, *checked = compile_and_check(
            case.model(),
            case.arguments(0),
            dynamic_shapes=case.dynamic_shapes,
            target=options.target,
            threads=options.threads,
            disable=options.disable,
        )
    actual, calls, refusal = Results(), [], None
    for call in range(CALLS):
        try:
            actual |= _call(usual, case, call)
            calls.append(call)
        except stepwell.InputError as error:
            refusal = str(error)
    if fault := disagreement(case, calls, actual):
        return Verdict("wrong", fault)
    for function in checked:
        for call in calls:
            for name, tensor in _call(function, case, call).items():
                if distance(tensor, actual[name]):
                    return Verdict("wrong", f"{name} is another in the checking mode")
    if refusal is None:
        return Verdict("matching")
    return Verdict("some sizes refused" if calls else "refused", refusal)


def _call(function: Any, case: Case, call: int) -> Results:
    inputs = case.arguments(call)
    return named(case, call, function(*inputs), inputs)


@contextmanager
def small_cache(target: str | None, size: int | None) -> Iterator[None]:
    """So that small images count as large, and are cut into bands and blocks at any price."""
    with ExitStack() as patches:
        if target and size:
            machine = Machine(l2_bytes=size, l3_bytes_per_cycle=1e-3)
            smaller = {target: replace(NAMED_TARGETS[target], machine=machine)}
            patches.enter_context(patch.dict(NAMED_TARGETS, smaller))
            patches.enter_context(patch.object(choice, "LEAST_GAIN", 0))
            patches.enter_context(patch.object(plan, "PIECE_COLUMNS", (11, 4)))
        yield


@contextmanager
def _quiet() -> Iterator[None]:
    """A failed export prints its whole graph."""
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
