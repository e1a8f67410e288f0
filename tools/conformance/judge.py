"""Compiles an entry's samples, and compares with eager PyTorch at its default tolerances."""

import logging
import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

import torch
from samples import Calls, Sample, samples_of
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

import stepwell

# From the worst. An entry has the worst outcome of its samples.
OUTCOMES = "crash", "wrong", "rounding", "refused", "matching", "not exportable", "out of scope"


@dataclass
class Verdict:
    """For one entry in one dtype."""

    entry: str
    dtype: str
    counts: dict[str, int] = field(default_factory=dict)
    """How many samples had each outcome."""
    reasons: dict[str, str] = field(default_factory=dict)
    """The first reason for each."""

    def add(self, outcome: str, reason: str = "", count: int = 1) -> None:
        self.counts[outcome] = self.counts.get(outcome, 0) + count
        self.reasons.setdefault(outcome, reason)

    @property
    def outcome(self) -> str:
        worst = min(self.counts, key=OUTCOMES.index, default="out of scope")
        is_random = self.reasons.get("out of scope") == "random"  # though some samples may not be
        return "out of scope" if is_random and worst not in ("wrong", "crash") else worst


class _Watch(TorchDispatchMode):
    """Notes whether an operator draws random numbers."""

    is_random = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before = torch.get_rng_state() if torch.Tag.nondeterministic_seeded in func.tags else None
        result = func(*args, **(kwargs or {}))
        self.is_random |= before is not None and not torch.equal(before, torch.get_rng_state())
        return result


def judge(entry: str, dtype: str, most: int | None, seed: int) -> Verdict:
    verdict, usable = Verdict(entry, dtype), []
    with _quiet(), torch.no_grad():
        for sample in samples_of(entry, dtype, most, seed):
            if reason := _out_of_scope(entry, sample):
                verdict.add("out of scope", reason)
            else:
                usable.append(sample)
        if usable:
            _judge_together(verdict, usable)
    return verdict


def _out_of_scope(entry: str, sample: Sample) -> str | None:
    model = Calls(entry, [sample])
    try:
        with _Watch() as watch:
            results = pytree.tree_leaves(model(*model.inputs()))
    except Exception:
        return "fails in eager on the CPU"
    tensors = [x for x in (*sample.tensors, *results) if isinstance(x, torch.Tensor)]
    if any(tensor.is_complex() for tensor in tensors):
        return "complex"
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return "sparse"
    return "random" if watch.is_random else None


def _judge_together(verdict: Verdict, samples: Sequence[Sample]) -> None:
    """If one graph of them all fails, each is tried on its own."""
    model = Calls(verdict.entry, samples)
    try:
        actual = stepwell.compile(model, model.inputs(), threads=1, cache=False)(*model.inputs())
    except Exception as error:
        if len(samples) > 1:
            for sample in samples:
                _judge_together(verdict, [sample])
        else:
            verdict.add(*_failure(error, model))
        return
    expected = model(*model.inputs())
    for sample, ours, theirs in zip(samples, actual, expected, strict=True):
        if "empty" in verdict.entry or verdict.entry.startswith("resize"):
            ours, theirs = (_defined_part(x, verdict.entry, sample) for x in (ours, theirs))
        if (difference := _difference(ours, theirs)) is None:
            verdict.add("matching")
        else:
            is_rounding = _is_rounding(Calls(verdict.entry, [sample]), ours, theirs)
            verdict.add(
                "rounding" if is_rounding else "wrong", f"sample {sample.number}: {difference}"
            )


def _failure(error: Exception, model: Calls) -> tuple[str, str]:
    if not isinstance(error, stepwell.Error):
        return "crash", "".join(traceback.format_exception(error, limit=-3))
    try:
        torch.export.export(model, model.inputs()).run_decompositions()
    except Exception as theirs:
        return "not exportable", type(theirs).__name__
    if isinstance(error, stepwell.InputError):  # eager took these inputs
        return "wrong", str(error)
    lacking = re.findall(r"^  (.*?), at ", str(error), re.MULTILINE)
    return "refused", ", ".join(lacking) or re.split(r"[.:,]\s", str(error))[0]


def _defined_part(result: torch.Tensor, entry: str, sample: Sample) -> torch.Tensor:
    """New memory holds anything. The shape, the dtype and what a resize keeps are compared."""
    kept = sample.tensors[0].numel() if entry.startswith("resize") else 0
    is_kept = torch.arange(result.numel()).view(result.shape) < kept
    return torch.where(is_kept, result, torch.zeros_like(result))


def _difference(ours: Any, theirs: Any) -> str | None:
    try:
        torch.testing.assert_close(*map(pytree.tree_leaves, (ours, theirs)), equal_nan=True)
    except (AssertionError, TypeError) as error:
        return " ".join(str(error).split())[:300]
    return None


def _is_rounding(model: Calls, ours: Any, theirs: Any) -> bool:
    """Whether eager in float64 shows our result to be as right as eager's own in float32.

    It must be within the tolerance of that, or no further off than twice eager's largest error.
    """
    try:
        (exact,) = model(*(x.double() if x.is_floating_point() else x for x in model.inputs()))
    except Exception:
        return False
    for our, their, true in zip(*map(pytree.tree_leaves, (ours, theirs, exact)), strict=True):
        if _difference(our, their) is None:
            continue
        if not isinstance(our, torch.Tensor) or not our.is_floating_point():
            return False
        if (our.shape, our.dtype) != (their.shape, their.dtype):
            return False
        margin = 2 * float((their - true).nan_to_num(0, 0, 0).abs().max())
        if margin > 1e-3 * float(true.nan_to_num(0, 0, 0).abs().max()) + 1e-5:
            return False  # then eager's two results differ by more than rounding
        if not torch.allclose(
            our.double(), true.double(), 1.3e-6, max(margin, 1e-5), equal_nan=True
        ):
            return False
    return True


@contextmanager
def _quiet() -> Iterator[None]:
    """A failed export prints its whole graph."""
    logging.disable()
    try:
        with warnings.catch_warnings(), redirect_stderr(StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(logging.NOTSET)
