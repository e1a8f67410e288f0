"""A Hadamard rotation, for finer scales: an outlier becomes 16 numbers a quarter as large.

Both factors are turned by one orthogonal matrix, which leaves their product as it is. Without it,
MiniLM's least cosine is 0.992. It costs under a tenth of the time.
"""

import numpy as np

from ....dialects.index import Expr, Shape
from ...compilation import Weights
from ...to_kernel.builder import Formula, KernelBuilder
from ...to_kernel.scalar import Scalar
from .runs import STEP

# A Hadamard matrix whose rows sum to 1. The usual one would turn a mean into an outlier.
_QUARTER = 0.5 - np.eye(4, dtype=np.float32)
MATRIX = np.kron(_QUARTER, _QUARTER)


def rotated_rows(rows: np.ndarray) -> np.ndarray:
    return (rows.reshape(-1, STEP) @ MATRIX).reshape(rows.shape)


def rotated(b: KernelBuilder, weights: Weights, shape: Shape, x: Formula) -> Formula:
    """The formula for `x`, a plain load, rotated along the last axis of `shape`."""
    matrix = b.weight(weights.add("rotation", MATRIX))

    def element(*i: Expr) -> Scalar:
        *group, block, j = i
        return b.contract((Expr.of(STEP),), lambda k: (x(*group, block * STEP + k), matrix[k, j]))

    turned = b.map([*shape[:-1], shape[-1] // STEP, STEP], element)
    turned.value.name_hint = f"{turned.value.name_hint or 'input'}.rotated"
    return lambda *i: turned[*i[:-1], *divmod(i[-1], STEP)]
