"""Measures the error in each layer and in the model's results when weights are quantised."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...dialects.graph import FuncOp, StateOp, StoredOp
from ...dialects.kernel import KernelOp
from ...dialects.tensor import type_of
from ...lowering.compilation import Compilation, Sample
from ...lowering.kernel.precision.proposals import Proposal, trial_copy
from ..inspect.reference.graph import Evaluator, Stopped
from .distance import Distance, distance, typical_error
from .samples import candidates, with_tones

# A tone is like nothing that an image model was trained on, and there it triples the usual error.
SHARE_OF_TONE = 1 / 3


@dataclass(frozen=True)
class _Reference:
    """One reference call of the model, with all weights at full precision."""

    sample: Sample
    stored: Mapping[str, np.ndarray]
    """The weights, and the state that the call starts from."""
    results: Sequence[np.ndarray]
    share: float
    """The factor by which an error on this sample is scaled."""


class Measurement:
    def __init__(
        self, module: ModuleOp, proposals: Sequence[Proposal], compilation: Compilation
    ) -> None:
        self.layer_errors: dict[str, float] = {}
        """The typical error of each weight's own products or lookups, if any gave more than 0."""
        self._module, self._proposals = module, {x.op: x for x in proposals}
        self._references: list[_Reference] = []
        function, weights = FuncOp.of(module), compilation.weights
        for sample in candidates(function, compilation.example):
            with suppress(Stopped):
                self._add_reference(sample, weights, 1)
                break
        else:
            return
        if function.states:  # a first state of zeros hides the weights that multiply it
            with suppress(Stopped):
                self._add_reference(sample, _after_a_call(function, sample, weights), 1)
        if tones := with_tones(function, sample):
            with suppress(Stopped):
                self._add_reference(tones, weights, SHARE_OF_TONE)

    def error(self, weights: Collection[str]) -> Distance:
        """The worst error over all samples and results, with only `weights` quantised."""
        chosen = [proposal for proposal in self._proposals.values() if proposal.weight in weights]
        function, worst = FuncOp.of(trial_copy(self._module, chosen)), Distance()
        for right in self._references:
            evaluator = Evaluator(right.stored, right.sample.sizes)
            try:
                results = evaluator.estimate(function, right.sample.inputs, observed(function))
            except Stopped:
                return Distance(math.inf)
            for found in map(distance, results, right.results):
                worst = worst.at_least(found, right.share)
        return worst

    def _add_reference(
        self, sample: Sample, stored: Mapping[str, np.ndarray], share: float
    ) -> None:
        """Record a reference call on `sample`, and update `layer_errors`.

        Each proposal is computed beside the op that it may replace, from the same inputs.
        """

        def compare(op: Operation, values: Mapping[SSAValue, np.ndarray]) -> None:
            if (proposal := self._proposals.get(op)) is None:
                return
            if (error := typical_error(values[proposal.narrow], values[op.results[0]])) is not None:
                so_far = self.layer_errors.get(proposal.weight, 0)
                self.layer_errors[proposal.weight] = max(so_far, share * error)

        function, evaluator = FuncOp.of(self._module), Evaluator(stored, sample.sizes)
        results = evaluator.estimate(function, sample.inputs, observed(function), compare)
        self._references.append(_Reference(sample, stored, results, share))


def _after_a_call(
    function: FuncOp, sample: Sample, stored: Mapping[str, np.ndarray]
) -> Mapping[str, np.ndarray]:
    """`stored`, with the states updated by one call on `sample`."""
    written = {
        write.target.owner.key.data: write.value
        for write in function.writes
        if isinstance(write.target.owner, StateOp)
    }
    state = Evaluator(stored, sample.sizes).estimate(function, sample.inputs, [*written.values()])
    return {**stored, **dict(zip(written, state, strict=True))}


def observed(function: FuncOp) -> list[SSAValue]:
    """The tensors to compare: floats that are returned or written, or that feed labels or flags.

    A near tie would make the labels themselves a poor measure.
    """
    pending = [*(write.value for write in function.writes), *function.terminator.values]
    found: dict[SSAValue, None] = {}
    seen = set(pending)
    for value in pending:
        op = value.owner
        if not isinstance(op, Operation) or isinstance(op, StoredOp):
            continue
        if type_of(value).dtype.is_float or not isinstance(op, KernelOp) or op.product:
            found[value] = None
        else:
            pending += [source for source in op.inputs() if source not in seen]
            seen.update(op.inputs())
    return list(found)
