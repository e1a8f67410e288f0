"""The passes for `precision=`: each large weight is narrowed, unless that spoils a result.

The reference evaluator runs the model with and without them. No limit on an input comes from those
runs, so nothing is ever clipped.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...lowering.compilation import Compilation
from ...lowering.kernel.fusion.narrowing import FuseIntoNarrowing
from ...lowering.kernel.precision.bf16 import RoundProduct, RoundTable
from ...lowering.kernel.precision.integers import (
    ProductToInt4,
    ProductToInt8,
    TableToInt4,
    TableToInt8,
)
from ...lowering.kernel.precision.proposals import Proposal, accept
from ...lowering.kernel.precision.rewrites import Narrowing
from ...lowering.rewriting import forget_unused_weights, walk
from .search import spoiling

# The limit on a layer's typical error. In int8 that is usually 0.01, and up to 0.04 in BERT-base.
LAYER_LIMIT = 0.1


@dataclass(frozen=True)
class NarrowingPass(ModulePass):
    REWRITES: ClassVar[Sequence[type[Narrowing]]]
    PRECISION: ClassVar[str]
    SLACK: ClassVar[float] = 1
    """By what factor its errors may exceed the limits."""
    OTHERWISE: ClassVar[str] = "stays in float"

    winograd: bool = True
    """Whether use-winograd follows, and gets the convolutions that it makes faster."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        proposals = self.propose(compilation := Compilation.of(ctx), op)
        keepers = ((x.weight, compilation.layers.keeper(x.op, x.weight)) for x in proposals)
        left = {weight: f"stays in float: keep_float has {x!r}" for weight, x in keepers if x}
        if others := [proposal for proposal in proposals if proposal.weight not in left]:
            refusals = self._refusals(op, others, compilation).items()
            left |= {weight: f"{self.OTHERWISE}: {why}" for weight, why in refusals}
        for x in proposals:
            outcome = left.get(x.weight, f"is stored as {self.PRECISION}")
            compilation.remark(self.name, x.op, x.weight not in left, f"{x.weight} {outcome}")
        accept(op, chosen := [x for x in proposals if x.weight not in left])
        compilation.narrowed |= {proposal.weight: self.PRECISION for proposal in chosen}
        forget_unused_weights(op, compilation.weights)
        walk(FuseIntoNarrowing(compilation, self.name), op)

    def propose(self, compilation: Compilation, module: ModuleOp) -> list[Proposal]:
        """Builds a narrow op beside each one that may be replaced."""
        proposals: list[Proposal] = []
        for kind in self.REWRITES:
            walk(rewrite := kind(compilation, self.name, self.winograd), module)
            proposals += rewrite.proposals
        return proposals

    def _refusals(
        self, module: ModuleOp, proposals: Sequence[Proposal], compilation: Compilation
    ) -> dict[str, str]:
        """The weights that must stay in float, each with the reason."""
        from .measurement import Measurement  # it imports PyTorch, which stepwell-opt does without

        weights = list(dict.fromkeys(proposal.weight for proposal in proposals))
        measurement = Measurement(module, proposals, compilation)
        reasons: dict[str, str] = {}
        for weight in weights:
            if (error := measurement.layer_errors.get(weight)) is None:
                reasons[weight] = "no example puts it to use, so its error is unknown"
            elif error > self.SLACK * LAYER_LIMIT:
                reasons[weight] = f"in {self.PRECISION}, its own layer is off {_amount(error)}"
        for group in spoiling(
            [x for x in weights if x not in reasons], measurement.error, self.SLACK
        ):
            others = len(group.weights) - 1
            who = f"it and {others} more move" if others else "it moves"
            error = max(group.error.largest, group.error.typical)
            why = f"in {self.PRECISION}, {who} the model's results {_amount(error)}"
            reasons |= dict.fromkeys(group.weights, why)
        return reasons


def _amount(error: float) -> str:
    return f"by {error:.1%}" if math.isfinite(error) else "without bound"


class RoundToBf16(NarrowingPass):
    name = "round-to-bf16"
    REWRITES = (RoundProduct, RoundTable)
    PRECISION = "bf16"


class _Quantise(NarrowingPass):
    def apply(self, ctx: Context, op: ModuleOp) -> None:
        from .input_sizes import measure_input_sizes  # it imports PyTorch too

        measure_input_sizes(op, Compilation.of(ctx))
        super().apply(ctx, op)


class QuantiseToInt8(_Quantise):
    name = "quantise-to-int8"
    REWRITES = (ProductToInt8, TableToInt8)
    PRECISION = "int8"


class QuantiseToInt4(_Quantise):
    """quantise-to-int8 follows it, and takes the weights that it leaves."""

    name = "quantise-to-int4"
    REWRITES = (ProductToInt4, TableToInt4)
    PRECISION = "int4"
    SLACK = 3
    OTHERWISE = "needs more bits"
