"""`f.sensitivity`: what each narrowed weight costs in accuracy, on the user's own inputs.

The model is compiled again as far as its precision's pass, which proposes a narrow op beside each
float one. The reference evaluator then runs the model once for each weight, with only that narrow.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from ...dialects.graph import FuncOp
from ...errors import Error, InputError
from ...lowering.compilation import Compilation, Sample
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
                f"{x.bytes / 1e6:.2f}",
                ", ".join(x.names),
            )
            for x in self.layers
        ]
        summary = f"{self.error:.2e} with all {len(rows)} weight(s) narrowed"
        return f"{table([('error', 'share', 'float MB', 'layers'), *rows], '>>><')}\n{summary}"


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
    sample, module = Sample(inputs, sizes_of(program.signature, inputs)), imported.module
    proposals: list[Proposal] = []
    for step in steps:
        if isinstance(step.run, NarrowingPass):
            proposals = step.run.propose(compilation, module)
            break
        step.apply(compilation, module)
    trials = _Trials(module, proposals, compilation, sample)

    def layer(weight: str) -> LayerSensitivity:
        readers = (x.op for x in proposals if x.weight == weight)
        names = dict.fromkeys(x for op in readers for x in compilation.layers.names_of(op, weight))
        size = compilation.weights[weight].nbytes
        return LayerSensitivity(tuple(names), trials.error([weight]), size)

    layers = map(layer, record.narrowed)
    return Sensitivity(sorted(layers, key=lambda x: -x.error), trials.error(record.narrowed))


class _Trials:
    def __init__(
        self,
        module: ModuleOp,
        proposals: Sequence[Proposal],
        compilation: Compilation,
        sample: Sample,
    ) -> None:
        self._module, self._proposals = module, proposals
        self._weights, self._sample = compilation.weights, sample
        try:
            self._expected = self._results(())
        except Stopped as stop:
            raise InputError(f"The model cannot be measured: {stop.why}") from None

    def error(self, weights: Collection[str]) -> float:
        """The largest relative error among the results, with only `weights` narrowed."""
        try:
            return max(map(_relative_error, self._results(weights), self._expected), default=0)
        except Stopped:
            return math.inf

    def _results(self, weights: Collection[str]) -> list[np.ndarray]:
        chosen = [x for x in self._proposals if x.weight in weights]
        function = FuncOp.of(trial_copy(self._module, chosen))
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
