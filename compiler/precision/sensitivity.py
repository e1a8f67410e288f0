"""`f.sensitivity`: what each narrowed weight costs in accuracy, on the user's own inputs.

The model is compiled again as far as its precision's passes, which propose a narrow op beside
each float one. The reference evaluator then runs it once for each weight, with only that narrow.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects.graph import FuncOp
from ...errors import Error, InputError
from ...lowering.compilation import Sample, Weights
from ...lowering.kernel.precision.proposals import Proposal, trial_copy
from ...runtime.program import Program
from ..analysis.rounding import widened
from ..inspect.probes import inputs_of, sizes_of
from ..inspect.record import Record
from ..inspect.reference.graph import Evaluator, Stopped
from ..inspect.tables import table
from ..inspect.verifier import imported_again
from .measurement import observed
from .passes import NarrowingPass


@dataclass(frozen=True)
class LayerSensitivity:
    names: tuple[str, ...]
    """The layers that share this weight, as `keep_float` takes them."""
    precision: str
    error: float
    """The relative error of the model's results, with only this weight narrowed."""
    bytes: int
    """The size of the weight if it stays in float."""


@dataclass(frozen=True, repr=False)
class Sensitivity:
    """The cost of each narrowed weight. It prints as a table."""

    layers: Sequence[LayerSensitivity]
    """The costliest comes first."""
    error: float
    """The relative error of the model's results, with all these weights narrowed."""

    def worst(self, count: int) -> list[str]:
        """The names for `keep_float` that keep the `count` costliest weights in float."""
        return list(dict.fromkeys(name for layer in self.layers[:count] for name in layer.names))

    def __repr__(self) -> str:
        # Independent errors add up in their squares.
        total = sum(layer.error**2 for layer in self.layers)
        rows = [
            (
                f"{x.error:.2e}",
                f"{x.error**2 / total:.1%}" if 0 < total < math.inf else "",
                x.precision,
                f"{x.bytes / 1e6:.2f}",
                ", ".join(x.names),
            )
            for x in self.layers
        ]
        summary = f"{self.error:.2e} with all {len(rows)} weight(s) narrowed"
        headings = "error", "share", "as", "float MB", "layers"
        return f"{table([headings, *rows], '>><><')}\n{summary}"


def sensitivity(
    program: Program, record: Record, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Sensitivity:
    if not record.narrowed:
        raise Error(
            "This function has no narrowed weight, so none costs it accuracy.\n"
            "Compile with a lower `precision`. The remarks say why a weight stays in float."
        )
    inputs = inputs_of(program.signature, args, kwargs)
    imported, compilation, steps = imported_again(program, record, "sensitivity")
    passes = {x.run.PRECISION: x.run for x in steps if isinstance(x.run, NarrowingPass)}
    for step in takewhile(lambda x: not isinstance(x.run, NarrowingPass), steps):
        step.apply(compilation, imported.module)
    sample = Sample(inputs, sizes_of(program.signature, inputs))
    reference = _Reference(imported.module, compilation.weights, sample)

    def propose(precision: str, module: ModuleOp) -> list[Proposal]:
        proposals = passes[precision].propose(compilation, module)
        return [x for x in proposals if record.narrowed.get(x.weight) == precision]

    layers, whole = list[LayerSensitivity](), imported.module
    for precision in (x for x in passes if x in record.narrowed.values()):
        proposals = propose(precision, module := imported.module.clone())
        for weight in dict.fromkeys(x.weight for x in proposals):
            own = [x for x in proposals if x.weight == weight]
            names = (name for x in own for name in compilation.layers.names_of(x.op, weight))
            error, size = (
                reference.error(trial_copy(module, own)),
                compilation.weights[weight].nbytes,
            )
            layers.append(LayerSensitivity(tuple(dict.fromkeys(names)), precision, error, size))
        if whole is not imported.module:  # an earlier pass has narrowed other weights
            proposals = propose(precision, module := whole)
        whole = trial_copy(module, proposals)
    return Sensitivity(sorted(layers, key=lambda x: -x.error), reference.error(whole))


class _Reference:
    """The results of the model in float, to compare those of narrower copies with."""

    def __init__(self, module: ModuleOp, weights: Weights, sample: Sample) -> None:
        self._weights, self._sample = weights, sample
        try:
            self._expected = self._results(module)
        except Stopped as stop:
            raise InputError(f"The model cannot be measured: {stop.why}") from None

    def error(self, module: ModuleOp) -> float:
        """The largest relative error among the results of `module`."""
        try:
            return max(map(_relative_error, self._results(module), self._expected), default=0)
        except Stopped:
            return math.inf

    def _results(self, module: ModuleOp) -> list[np.ndarray]:
        function = FuncOp.of(module)
        # What is only written, such as a cache, would count a layer's own error as a result's.
        written = {x.value for x in function.writes}.difference(function.terminator.values)
        results = [x for x in observed(function) if x not in written] or observed(function)
        evaluator = Evaluator(self._weights, self._sample.sizes)
        return evaluator.estimate(function, self._sample.inputs, results)


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference over that of `expected`, where that is finite."""
    if actual.shape != expected.shape:
        return math.inf
    is_finite = np.isfinite(right := widened(expected))
    ours, right = (x[is_finite].astype(np.float64) for x in (widened(actual), right))
    difference, size = (float(np.linalg.norm(x)) for x in (ours - right, right))
    return difference and (difference / size if size and math.isfinite(difference) else math.inf)
