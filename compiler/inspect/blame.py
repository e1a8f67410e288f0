"""Finds the op at which a stage diverges from the one before.

Passes replace ops, but their sources stay. So a tensor is compared with those of its size that the
stage before computed for the same operator of the model.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from xdsl.ir import Operation, OpResult, SSAValue

from ...dialects.graph import StoredOp
from ...dialects.source import Source, sources_within
from ..analysis.rounding import widened


def difference(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference, relative to the largest value. Integers, NaNs and infs must agree."""
    if ours.shape != theirs.shape:
        return math.inf
    if ours.dtype.kind in "biu":
        return 0 if np.array_equal(ours, theirs) else math.inf
    ours, theirs = widened(ours), widened(theirs)
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    if not differs.any():
        return 0
    with np.errstate(all="ignore"):
        largest = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
        error = np.abs(ours - theirs).max(where=differs, initial=0) / largest
    return math.inf if np.isnan(error) else float(error)


class Snapshot:
    """The tensors of a stage that was correct, by source. It outlives that stage's ops."""

    def __init__(self, computed: Mapping[SSAValue, np.ndarray], tolerance: float) -> None:
        self._tolerance = tolerance
        self._tensors: dict[tuple[Source, int, np.dtype], list[np.ndarray]] = defaultdict(list)
        for value, array in computed.items():
            for source in _sources_of(value):
                self._tensors[source, array.size, array.dtype].append(array)

    def culprit(
        self, wrong: Iterable[SSAValue], computed: Mapping[SSAValue, np.ndarray]
    ) -> Operation | None:
        """The first op whose result differs from the snapshot, among those that `wrong` needs."""
        pending, seen, changed = list(wrong), set[SSAValue](), set[SSAValue]()
        while pending:
            if (value := pending.pop()) in seen or not isinstance(value, OpResult):
                continue
            seen.add(value)
            errors = list(self._errors(value, computed[value])) if value in computed else []
            if errors and min(errors) <= self._tolerance:
                continue
            if errors:  # otherwise it is a new step on the way to something else
                changed.add(value)
            pending += [operand for op in value.op.walk() for operand in op.operands]
        first = next((value for value in computed if value in changed), None)
        return first.op if isinstance(first, OpResult) else None

    def _errors(self, value: SSAValue, array: np.ndarray) -> Iterator[float]:
        keys = ((source, array.size, array.dtype) for source in _sources_of(value))
        for earlier in {id(x): x for key in keys for x in self._tensors.get(key, ())}.values():
            if earlier.shape == array.shape:
                yield difference(array, earlier)
            else:  # a pass may choose another layout
                yield difference(*(np.sort(widened(x), axis=None) for x in (array, earlier)))


def _sources_of(value: SSAValue) -> list[Source]:
    """The sources of the op that computes `value`. Weights have none, as folding changes them."""
    if not isinstance(value, OpResult) or isinstance(value.op, StoredOp):
        return []
    return sources_within(value.op) or [Source()]
