"""Measures how large each input channel of each product is, on the example."""

from collections.abc import Mapping

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from ...dialects.graph import FuncOp, WeightOp
from ...dialects.kernel import ContractOp
from ...lowering.compilation import Compilation, weight_name
from ..analysis.rounding import widened
from .watching import watch_example

# So many rows or pixels tell a channel's size well enough.
MOST_ROWS = 256


def measure_input_sizes(module: ModuleOp, compilation: Compilation) -> None:
    """Adds to `compilation.input_sizes` the weights that it does not know yet."""
    inputs: dict[Operation, tuple[str, int]] = {}
    for op in (x for x in module.walk() if isinstance(x, ContractOp)):
        for input, factor in ((op.lhs, op.rhs), (op.rhs, op.lhs)):
            if isinstance(factor.source.owner, WeightOp):
                inputs[input] = weight_name(factor.source), len(op.axes) - 1
    known, squares = compilation.input_sizes, dict[str, np.ndarray]()
    if not (new := {name for name, _ in inputs.values()} - known.keys()):
        return

    def watch(op: Operation, values: Mapping[SSAValue, np.ndarray]) -> None:
        if op not in inputs:
            return
        (name, axis), x = inputs[op], values[op.results[0]]
        if x.size and x.ndim > axis:
            so_far = squares.setdefault(name, np.zeros(channels := x.shape[axis]))
            if len(so_far) == channels:  # a weight may also be used along its other axis
                so_far += _squares(np.moveaxis(x, axis, -1))

    watch_example(FuncOp.of(module), compilation, watch)
    for name in new:
        known.add(name, np.sqrt(squares.get(name, [])))


def _squares(rows: np.ndarray) -> np.ndarray:
    """Each channel's sum of squares. Each row counts alike, since it is scaled by itself."""
    if (count := rows[..., 0].size) > MOST_ROWS:
        chosen = np.random.default_rng(0).integers(count, size=MOST_ROWS)
        rows = rows[np.unravel_index(chosen, rows.shape[:-1])]
    squares = np.square(widened(rows)).reshape(-1, rows.shape[-1])
    return np.nan_to_num(squares / squares.sum(1, keepdims=True)).sum(0)
