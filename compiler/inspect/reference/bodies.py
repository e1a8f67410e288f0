"""Evaluates a kernel's body at all points at once. Each axis is a dimension of the arrays.

A value has extent 1 in the dimensions that it does not vary along. The axes of an inner loop come
in front of those around it, so that NumPy's broadcasting does the rest.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.ir import Operation, SSAValue

from ....bfloat16 import to_bfloat16, without_bfloat16
from ....dialects import kernel
from ....dialects.index import Expr, Var
from ....dialects.syntax import slot
from ....dialects.tensor import DType
from ....lowering.kernel.axes import axes_behind, extent_of
from ....lowering.kernel.winograd.tiling import dilations_of
from ....lowering.kernel.winograd.transforms import TAPS, filter_matrix, tile_of
from .scalars import compute, converted

# A box is halved until no array in its inner loops is larger.
MOST_ELEMENTS = 1 << 24
COMBINERS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "logsumexp": np.logaddexp,
}
Watcher: TypeAlias = Callable[[Operation, Mapping[SSAValue, np.ndarray]], None]


@dataclass(frozen=True)
class Scope:
    tensor: Callable[[SSAValue], np.ndarray]
    sizes: Mapping[Var, int]
    values: dict[SSAValue, np.ndarray]
    rank: int = 0
    is_exact: bool = True
    """Whether products are summed in float64, and not in the dtype of their factors."""
    watcher: Watcher | None = None
    """A callback that runs after each op of a body, with the values computed so far."""

    def number(self, expr: Expr) -> int:
        return int(expr.evaluate(self.sizes))

    def yielded(self, loop: kernel.LoopOp, box: Sequence[range] | None = None) -> list[np.ndarray]:
        """The values that a kernel's body yields over the index ranges `box`, by default all."""
        box = box or [range(self.number(extent)) for extent in loop.extents]
        if (n := self._axis_to_halve(loop, box)) is None:
            shape = list(map(len, box))
            return [np.broadcast_to(value, shape) for value in self._inside(loop, box)]
        halves = box[n][: len(box[n]) // 2], box[n][len(box[n]) // 2 :]
        parts = (self.yielded(loop, [*box[:n], half, *box[n + 1 :]]) for half in halves)
        return [np.concatenate(pair, n) for pair in zip(*parts, strict=True)]

    def _axis_to_halve(self, loop: kernel.LoopOp, box: Sequence[range]) -> int | None:
        lengths = dict(zip(loop.axes, map(len, box), strict=True))
        inner = (op for op in loop.walk() if isinstance(op, kernel.LoopOp) and op is not loop)
        for value in (value for op in inner for value in op.yielded):
            axes = axes_behind(value) - self.values.keys()
            elements = math.prod(lengths.get(x) or self.number(extent_of(x)) for x in axes)
            own = [n for n, axis in enumerate(loop.axes) if axis in axes and lengths[axis] > 1]
            if elements > MOST_ELEMENTS and own:
                return max(own, key=lambda n: len(box[n]))
        return None

    def _inside(self, loop: kernel.LoopOp, box: Sequence[range]) -> list[np.ndarray]:
        """Evaluate the body of `loop`. The yielded arrays have its axes as first dimensions."""
        scope = replace(self, values=dict(self.values), rank=self.rank + len(box))
        for n, (axis, points) in enumerate(zip(loop.axes, box, strict=True)):
            scope.values[axis] = _along(np.arange(points.start, points.stop), n, scope.rank)
        for op in loop.block.ops:
            if op.results:
                scope.values[op.results[0]] = np.asarray(scope.evaluate(op))
            if self.watcher is not None:
                self.watcher(op, scope.values)
        return [np.array(scope.values[x], copy=None, ndmin=scope.rank) for x in loop.yielded]

    def evaluate(self, op: Operation) -> Any:
        match op:
            case kernel.IndexOp():
                return np.asarray(self._index(op)[0], np.int64)
            case kernel.LoadOp():
                return self._load(op)
            case kernel.PositionOp():
                last = max(self.number(op.extent) - 1, 0)
                return np.minimum(self.values[op.value].view(np.uint64), last).astype(np.int64)
            case kernel.DequantiseOp():
                code, step, low = (self.values[x] for x in op.operands)
                return (
                    _as_loaded(code, op.loads[0].source_type.dtype).astype(low.dtype) * step + low
                )
            case kernel.LoopOp():
                return converted(self._reduce(op), DType.of_scalar(op.results[0].type))
            case _:
                return compute(op, *(self.values[operand] for operand in op.operands))

    def _index(self, op: kernel.IndexingOp) -> list[Any]:
        axes = {slot(n): self.values[axis] for n, axis in enumerate(op.axis_operands)}
        return [expr.evaluate({**self.sizes, **axes}) for expr in op.exprs.data]

    def _load(self, op: kernel.LoadOp) -> np.ndarray:
        tensor, index, inside = self.tensor(op.source), self._index(op), np.True_
        dtype = DType.of_scalar(op.result.type)
        if (view := _strided(tensor, index)) is not None:
            return converted(view, dtype)
        for n, extent in enumerate(tensor.shape):
            is_inside = np.asarray((index[n] >= 0) & (index[n] < extent))
            if not is_inside.all():
                inside, index[n] = inside & is_inside, np.clip(index[n], 0, extent - 1)
        is_reached = all(x.size for x in self.values.values())
        if is_reached and not op.padded and not inside.all():
            raise IndexError(f"it reads outside {op.source_type.text}")
        if not tensor.size:
            return np.zeros((), dtype.numpy)
        elements = converted(tensor[tuple(index)], dtype)
        return elements if inside.all() else np.where(inside, elements, dtype.numpy.type(0))

    def _reduce(self, op: kernel.LoopOp) -> np.ndarray:
        """Evaluate a reduction or a product.

        Floats are summed in float64 (for a product, if `is_exact`), so that order does not matter.
        """
        extents = list(map(self.number, op.extents))
        counts = self.values[op.first] if isinstance(op, kernel.ReduceOp) and op.first else None
        if counts is not None:
            extents = [min(extents[0], int(counts.max(initial=0)))]
        widen = widest if self.is_exact or isinstance(op, kernel.ReduceOp) else np.asarray
        values = _as_multiplied(op, self._inside(op, list(map(range, extents))))
        first, *rest = (
            np.broadcast_to(widen(value), (*extents, *value.shape[len(extents) :]))
            for value in values
        )
        if isinstance(op, kernel.ReduceOp):
            name, own = op.combiner.data, tuple(range(len(extents)))
            least, greatest = DType.of_scalar(op.result.type).limits
            initial = {"sum": 0, "prod": 1, "max": least, "min": greatest}[name]
            if counts is not None:
                is_counted = _along(np.arange(extents[0]), 0, first.ndim) < counts
                first = np.where(is_counted, first, first.dtype.type(initial))
            return COMBINERS[name].reduce(first, own, first.dtype, initial=initial)
        if isinstance(op, kernel.DotOp):
            return _dot(op, first, *rest)
        if isinstance(op, kernel.AttentionOp):
            first = _softmax(first, op)
        elif isinstance(op, kernel.ContractOp) and op.tiled:
            first, rest[0] = self._untransformed(first, rest[0], op)
        return _contract(first, rest[0], len(extents))

    def _untransformed(
        self, patches: np.ndarray, filter: np.ndarray, op: kernel.ContractOp
    ) -> tuple[np.ndarray, np.ndarray]:
        """Undo the Winograd tiling: the input window of each result, and the original filter."""
        for n, (axis, dilation) in enumerate(dilations_of(op).items()):
            patch = patches.shape[n]
            inverse = np.linalg.pinv(filter_matrix(patch))
            filter = np.moveaxis(np.tensordot(inverse, filter, (1, n)), 0, n)
            taps = _along(np.arange(TAPS[patch]), n, patches.ndim)
            first = self.values[axis] // dilation % tile_of(patch)
            patches = np.take_along_axis(patches, taps + first, n)
        if len(op.axes) > len(op.tiled) + 1:  # the taps that fill the last part read nothing
            taps, parts = (_along(np.arange(patches.shape[n]), n, patches.ndim) for n in (0, 1))
            patches = np.where(parts * len(patches) + taps < op.window, patches, 0)
        return patches, filter


def widest(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def _strided(tensor: np.ndarray, index: Sequence[Any]) -> np.ndarray | None:
    """`tensor[index]` as a strided view, or None unless the index is affine and in bounds."""
    positions = list(map(np.asarray, index))
    shape = np.broadcast_shapes(*(position.shape for position in positions))
    if not shape or 0 in shape:
        return None
    strides = np.zeros(len(shape), np.int64)
    for position, extent, stride in zip(positions, tensor.shape, tensor.strides, strict=True):
        position = np.array(position, copy=None, ndmin=len(shape))
        if position.min() < 0 or position.max() >= extent:
            return None
        for n in (n for n, length in enumerate(position.shape) if length > 1):
            steps = np.diff(position, axis=n)
            if (steps != steps.flat[0]).any():
                return None
            strides[n] += steps.flat[0] * stride
    first = tensor[tuple(slice(position.flat[0], None) for position in positions)]
    return as_strided(first, shape, strides.tolist(), writeable=False)


def _along(vector: np.ndarray, dimension: int, rank: int) -> np.ndarray:
    return vector.reshape([len(vector) if n == dimension else 1 for n in range(rank)])


def _as_multiplied(op: kernel.LoopOp, yielded: list[np.ndarray]) -> list[np.ndarray]:
    """What `op` yields, with the queries, keys and values of an attention in `bf16` rounded."""
    attention = op if isinstance(op, kernel.AttentionOp) else op.parent_op()
    if not (isinstance(attention, kernel.AttentionOp) and attention.bf16):
        return yielded
    first, second = yielded
    return [first if op is attention else _rounded(first), _rounded(second)]


def _rounded(floats: np.ndarray) -> np.ndarray:
    return without_bfloat16(to_bfloat16(floats))


def _softmax(scores: np.ndarray, op: kernel.AttentionOp) -> np.ndarray:
    highest, is_safe = scores.max(0, initial=-np.inf), op.safe is not None
    powers = np.exp(scores - highest)
    if op.bf16:
        powers = (powers.astype(np.float32).view(np.uint32) >> 16 << 16).view(np.float32)
        powers = powers.astype(scores.dtype)
    return np.where(is_safe & (highest == -np.inf), 0, powers / powers.sum(0))


def _dot(op: kernel.DotOp, lhs: np.ndarray, rhs: np.ndarray, *groups: np.ndarray) -> np.ndarray:
    summed, rhs = len(op.extents), _as_loaded(rhs, op.factors[1])
    if op.lhs.source_type.dtype.is_quantised:
        return _contract(lhs, np.subtract(rhs, op.BIAS * op.has_offsets, dtype=lhs.dtype), summed)
    if (lhs := _as_loaded(lhs, op.factors[0])).dtype.kind == "f":
        return _contract(lhs, rhs, summed)
    if not groups:  # float64 holds these sums exactly, and multiplies far faster than integers
        return _contract(lhs.astype(np.float64), rhs.astype(np.float64), summed).astype(np.int64)
    scale, *offset = groups
    offsets = sum((scale * x).take([0], summed - 1).sum(tuple(range(summed))) for x in offset)
    return _contract(lhs * scale, rhs.astype(scale.dtype), summed) + offsets


def _as_loaded(values: np.ndarray, dtype: DType) -> np.ndarray:
    """The numbers that `values` stand for, if they come from a tensor of `dtype`."""
    return values.view(np.uint8) if dtype.is_unsigned else values


def _contract(lhs: np.ndarray, rhs: np.ndarray, summed: int) -> np.ndarray:
    """The sum of `lhs * rhs` over the first `summed` dimensions.

    Dimensions of extent 1 are squeezed out, so that einsum recognises the matrix product.
    """
    shape = np.broadcast_shapes(lhs.shape, rhs.shape)
    left, right, both = (
        [n for n, x in enumerate(s) if x != 1] for s in (lhs.shape, rhs.shape, shape)
    )
    kept = [n for n in both if n >= summed]
    sums = np.einsum(lhs.squeeze(), left, rhs.squeeze(), right, kept, optimize=True)
    return np.reshape(sums, shape[summed:])
