"""What passes share besides the IR: the weights, the target, the example and the remarks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from types import MappingProxyType

import numpy as np
from numpy.lib.stride_tricks import as_strided
from xdsl.context import Context
from xdsl.dialects import arith, builtin, func, math, memref, scf, vector
from xdsl.ir import Operation, SSAValue

from ..bfloat16 import BFLOAT16
from ..dialects import aten, graph, kernel, native
from ..dialects.index import Expr, Var
from ..dialects.source import Source
from ..dialects.syntax import identifier
from ..dialects.tensor import DType, TensorType
from .layers import Layers
from .target.cpu import Target, host


@dataclass(frozen=True)
class Remark:
    """A rewrite that fired, or that found its pattern and declined."""

    stage: str
    applied: bool
    message: str
    source: str
    origin: Source | None = field(default=None, compare=False, repr=False)
    """The source of the op that it is about, which tells modules and files of one name apart."""

    def __str__(self) -> str:
        verdict = "applied" if self.applied else "declined"
        return f"{self.source}: {self.stage} {verdict}: {self.message}"


class Weights(dict[str, np.ndarray]):
    """Constant tensors by name. They may be views of the model's own, so none is ever written."""

    saved: Mapping[str, np.ndarray] = MappingProxyType({})
    """The weights of a dump, whose stages share one table. Their names may not get other values."""

    def store(self, name: str, array: np.ndarray) -> str:
        """Stores `array` under a key like `name`, and returns the key. Equal ones are kept once."""

        def is_free(key: str) -> bool:
            known = self[key] if key in self else self.saved.get(key)
            return known is None or same_bits(known, array)

        key = next(filter(is_free, chain([name], (f"{name}.{attempt}" for attempt in count(2)))))
        self.setdefault(key, array)
        return key

    def add(self, name: str, array: np.ndarray) -> graph.WeightOp:
        """Store `array`, and return an op that refers to it."""
        return self.op(self.store(name, array))

    def op(self, key: str) -> graph.WeightOp:
        op = graph.WeightOp(key, TensorType.of(DType.of(self[key]), self[key].shape))
        op.result.name_hint = identifier(key)
        return op

    def of(self, value: SSAValue) -> np.ndarray | None:
        """The numbers in `value`, if it is a weight."""
        return self[value.owner.key.data] if isinstance(value.owner, graph.WeightOp) else None


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def is_finite(array: np.ndarray) -> bool:
    if array.dtype == BFLOAT16:  # shifted left, only a full exponent is this large
        return bool((array.view(np.uint16) << 1 < 0xFF00).all())
    return bool(np.isfinite(array).all())


def weight_name(value: SSAValue) -> str:
    assert isinstance(value.owner, graph.WeightOp)
    return value.owner.key.data


def read_weight(
    weight: np.ndarray, offset: Expr, axes: Sequence[Expr], extents: list[int]
) -> np.ndarray:
    """The weight's element at `offset`, for every point of `axes`."""
    flat = np.ascontiguousarray(weight).reshape(-1)
    variables = [variable for axis in axes for variable in axis.variables]
    strides = [offset.stride(axis) for axis in axes]
    steps = [
        s.constant * flat.itemsize for s in strides if s is not None and s.constant is not None
    ]
    if len(steps) == len(axes):
        first = offset.evaluate(dict.fromkeys(variables, 0))
        return as_strided(flat[first:], extents, steps, writeable=False)
    grids = np.indices(extents, sparse=True)
    points = {v: grid for axis, grid in zip(axes, grids, strict=True) for v in axis.variables}
    return np.broadcast_to(flat[offset.evaluate(points)], extents)


@dataclass(frozen=True)
class Sample:
    """The inputs of one call, and the dynamic sizes that they have."""

    inputs: Sequence[np.ndarray]
    sizes: Mapping[Var, int]


class InputSizes(dict[str, list[int]]):
    """By weight, the size of each input channel on an example, in half octaves below the largest.

    All variants and targets share them, so that they come to the same weights.
    """

    def add(self, weight: str, sizes: np.ndarray) -> None:
        relative = np.maximum(sizes / (sizes.max(initial=0) or 1), 2.0**-32)
        self[weight] = np.rint(-2 * np.log2(relative)).astype(int).tolist()

    def of(self, weight: str, channels: int) -> np.ndarray:
        """The relative sizes, which are all 1 if they are not known."""
        known = self.get(weight, [])
        return np.exp2(np.array(known) / -2) if len(known) == channels else np.ones(channels)


@dataclass
class Compilation(Context):
    """The xDSL context that Stepwell's passes run in."""

    target: Target = field(default_factory=host)
    weights: Weights = field(default_factory=Weights)
    remarks: list[Remark] = field(default_factory=list)
    example: Sample | None = None
    """The example inputs on which a lower precision is measured."""
    input_sizes: InputSizes = field(default_factory=InputSizes)
    layers: Layers = field(default_factory=Layers)
    narrowed: dict[str, str] = field(default_factory=dict)
    """The precision of each weight that has been replaced by a narrower one."""
    earlier_widths: Mapping[str, int] = field(default_factory=dict)
    """The panel width in which earlier variants packed each weight. This one must use the same."""
    widths: dict[str, int] = field(default_factory=dict)
    """The panel width that this variant has chosen for each weight."""

    def __post_init__(self) -> None:
        theirs = builtin.Builtin, arith.Arith, math.Math, func.Func, scf.Scf, memref.MemRef
        ours = graph.Graph, aten.dialect(), kernel.Kernel, native.Native
        for dialect in (*theirs, vector.Vector, *ours):
            self.load_dialect(dialect)

    def remark(self, stage: str, op: Operation, applied: bool, message: str) -> None:
        source = Source.of(op)
        message = f"{source.module}: {message}" if source.module else message
        self.remarks.append(Remark(stage, applied, message, source.file_and_line, source))

    @staticmethod
    def of(context: Context) -> Compilation:
        assert isinstance(context, Compilation), "Stepwell's passes need a Compilation as context"
        return context
