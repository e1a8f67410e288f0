"""round-attention: for a lower precision, the two products of attention multiply bfloat16.

    attention (j) { g(contract (k) { ... }), v[j, f] }  ->  attention bf16 (j) { ... }

That is done where the CPU has a dot product of bfloat16 that is faster than float32, and where the
reference evaluator finds that it does no harm.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr, f32
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from ...dialects.graph import FuncOp, ops_in
from ...dialects.kernel import AttentionOp, LoadOp, TensorOp
from ...dialects.tensor import DType
from ...lowering.compilation import Compilation
from ...lowering.kernel.precision.bf16 import has_fast_dot
from ...lowering.to_loops.schedules.attention.decode import is_decoding
from ..analysis.rounding import widened

# The limit on the norm of the change in an attention's result, over the norm of that result. It is
# usually below 0.01. Where large products cancel in a score, as in Pythia, it comes to 0.5.
ROUNDING_LIMIT = 0.05


class RoundAttention(ModulePass):
    name = "round-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        compilation, function = Compilation.of(ctx), FuncOp.of(op)
        obstacles = {
            kernel.product: _obstacle(kernel, kernel.product, compilation)
            for kernel in ops_in(function.block)
            if isinstance(kernel, TensorOp) and isinstance(kernel.product, AttentionOp)
        }
        # Keys that are stored as bfloat16 have an error of this size already.
        doubtful = [x for x, why in obstacles.items() if not (why or _is_narrow(x.similarity.rhs))]
        errors = _errors(function, doubtful, compilation) if doubtful else {}
        for attention in doubtful:
            if (error := errors.get(attention)) is None:
                obstacles[attention] = "no example puts it to use, so its error is unknown"
            elif not error <= ROUNDING_LIMIT:
                obstacles[attention] = f"in bfloat16, its result is off by {error:.1%}"
        for attention, why in obstacles.items():
            outcome = f"keeps its dtype: {why}" if why else "multiplies bfloat16"
            compilation.remark(self.name, attention, not why, f"attention {outcome}")
            if not why:
                attention.bf16 = UnitAttr()


def _obstacle(kernel: TensorOp, attention: AttentionOp, compilation: Compilation) -> str | None:
    if pattern := compilation.layers.keeper(attention, weight=""):
        return f"keep_float has {pattern!r}"
    if attention.result.type != f32:
        return "it is computed in float64"
    if not has_fast_dot(target := compilation.target):
        return f"{target.name} has no faster dot product of bfloat16"
    if is_decoding(kernel) and not all(map(_is_narrow, (attention.similarity.rhs, attention.rhs))):
        return "a single query's time goes to reading keys and values, which are not bfloat16"
    return None


def _is_narrow(load: LoadOp) -> bool:
    return load.source_type.dtype is DType.bf16


def _errors(
    function: FuncOp, attentions: Sequence[AttentionOp], compilation: Compilation
) -> dict[AttentionOp, float]:
    """The relative error of each attention that the example runs, beside a twin in bfloat16."""
    from .watching import watch_example  # it imports PyTorch, which stepwell-opt does without

    originals: dict[Operation, AttentionOp] = {}
    for attention in attentions:
        originals[twin := attention.clone()], twin.bf16 = attention, UnitAttr()
        Rewriter.insert_op(twin, InsertPoint.after(attention))
    squares: dict[AttentionOp, np.ndarray] = {}

    def compare(op: Operation, values: Mapping[SSAValue, np.ndarray]) -> None:
        if (attention := originals.get(op)) is not None:
            right, rounded = (widened(values[x.results[0]]) for x in (attention, op))
            counted = np.isfinite(right)
            both = np.array([np.square(x[counted]).sum() for x in (rounded - right, right)])
            squares[attention] = squares.get(attention, 0) + both

    watch_example(function, compilation, compare)
    for twin in originals:
        Rewriter.erase_op(twin)
    return {op: float(np.sqrt(change / size)) for op, (change, size) in squares.items() if size}
