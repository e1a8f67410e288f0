"""Reads a product's packed right factor, and expands it in registers if it is compressed.

A word of codes holds several steps. Four bytes of the left factor meet the low halves of a word's
bytes in one step, and their high halves in the next. So a mask brings out a step, and one integer
multiply-add for the whole word makes bytes of it, since none of them overflows.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from xdsl.dialects import arith
from xdsl.dialects.builtin import f32, i32
from xdsl.ir import SSAValue

from .....dialects.index import Expr, Shape, flatten, product
from .....dialects.kernel import ContractOp, DotOp
from .....dialects.tensor import DType, TensorType
from ...builder import Lanes
from ..body import KernelScope

# So many steps are unrolled to share the loads of their codes, their step and their low.
LONGEST_UNIT = 8
_EACH_BYTE = 0x01010101

Vectors: TypeAlias = Callable[[Expr], Sequence[SSAValue]]
"""Gives the vectors of a panel at a step."""


def unit_of(contract: ContractOp | DotOp) -> int:
    """How many steps are read together: whole words of codes, from one group and one tap."""
    if not isinstance(contract, DotOp) or contract.dequantised is None:
        return 1
    run = contract.extents[-1].evaluate({}) // contract.per_word
    return math.gcd(LONGEST_UNIT, run, _steps_of_a_group(contract))


def _steps_of_a_group(dot: DotOp) -> int:
    assert dot.dequantised is not None
    groups = dot.dequantised.loads[1].source_type.shape[2 if dot.packed else 1]
    return (product(dot.extents) // groups // dot.per_word).evaluate({})


class RightFactor:
    """A factor that is loaded as it is multiplied. A place in it is a batch, a panel and a step."""

    is_compressed = False

    def __init__(self, f: KernelScope, contract: ContractOp | DotOp, lanes: int) -> None:
        self.f, self.b, self.lanes, self.unit = f, f.b, lanes, unit_of(contract)
        self.buffer, self.layout = f.buffers[contract.rhs.source], contract.rhs.source_type
        self.steps_per_word, self.holds_halves = 1, self.layout.dtype.is_half
        self.holds_floats = not isinstance(contract, DotOp) or contract.per_word == 1
        if isinstance(contract, DotOp):
            self.holds_halves = False
            self.buffer = f.b.words(self.buffer)
            self.layout = TensorType.of(DType.i32, self.layout.shape[:-1])
            self.steps_per_word = contract.steps_per_word
        self.width = self.layout.shape[3].evaluate({})

    def offset(self, place: Shape) -> Expr:
        *panel, step = place
        return flatten([*panel, step // self.steps_per_word, 0], self.layout.shape)

    def across(self) -> list[Lanes]:
        return [self.b.lanes(v, self.lanes, self.lanes) for v in range(0, self.width, self.lanes)]

    def vectors(self, buffer: SSAValue, start: Expr) -> list[SSAValue]:
        """One row of a panel."""
        return [self.b.load(buffer, start + v.position, v) for v in self.across()]

    def reader(self, place: Shape) -> Vectors:
        """Reads the steps of the unit that starts at `place`."""
        return self.reader_in(self.buffer, self.offset(place))

    def reader_in(self, buffer: SSAValue, start: Expr) -> Vectors:
        return lambda step: self.vectors(buffer, start + step * self.width)

    def expand_into(self, buffer: SSAValue, place: Shape, steps: Expr) -> None:
        """Stores `steps` rows of a panel as they are multiplied, for many tiles to share."""
        b, (*panel, first) = self.b, place
        with b.loop(steps // self.unit, "unit") as n:
            read = self.reader((*panel, first + n * self.unit))
            with b.loop(self.unit, "step", unroll=True) as step:
                start = (n * self.unit + step) * self.width
                for vector, v in zip(read(step), self.across(), strict=True):
                    b.store(vector, buffer, start + v.position, v)


class CompressedFactor(RightFactor):
    """A factor that is a `kernel.dequantise`."""

    is_compressed = True

    def __init__(self, f: KernelScope, dot: DotOp, lanes: int) -> None:
        super().__init__(f, dot, lanes)
        assert dot.dequantised is not None
        self.codes, self.dtype = dot.rhs.source_type.dtype, dot.factors[1]
        self._of_groups, self._group = dot.dequantised.loads[1:], _steps_of_a_group(dot)

    def reader(self, place: Shape) -> Vectors:
        (*panel, first), words = place, super().reader(place)
        start = flatten([*panel, first // self._group, 0], self._of_groups[0].source_type.shape)
        steps, lows = (self.vectors(self.f.buffers[x.source], start) for x in self._of_groups)
        expand = self._floats if self.dtype.is_float else self._bytes

        def vectors(step: Expr) -> list[SSAValue]:
            word, part = divmod(step, self.steps_per_word)
            shift = self.b.apply(
                arith.IndexCastOp, self.b.index(part * self.codes.bits), result=i32
            )
            return [expand(*x, shift) for x in zip(words(word), steps, lows, strict=True)]

        return vectors

    def _floats(self, word: SSAValue, step: SSAValue, low: SSAValue, shift: SSAValue) -> SSAValue:
        b, rest = self.b, 32 - self.codes.bits
        if self.codes.is_unsigned:
            code = b.apply(
                arith.AndIOp, b.apply(arith.ShRUIOp, word, shift), 2**self.codes.bits - 1
            )
        else:
            code = b.apply(arith.ShRSIOp, b.apply(arith.ShLIOp, word, b.sub(rest, shift)), rest)
        return b.fma(b.apply(arith.SIToFPOp, code, result=f32), step, low)

    def _bytes(self, word: SSAValue, step: SSAValue, low: SSAValue, shift: SSAValue) -> SSAValue:
        # Signed bytes are biased meanwhile, so that nothing carries from one into the next.
        b, bias = self.b, 0 if self.dtype.is_unsigned else 0x80
        step, low = (b.apply(arith.ExtUIOp, x, result=i32) for x in (step, low))
        codes = b.apply(arith.AndIOp, b.apply(arith.ShRUIOp, word, shift), 0xF * _EACH_BYTE)
        lows = b.mul(b.apply(arith.XOrIOp, low, bias), _EACH_BYTE)
        return b.apply(arith.XOrIOp, b.add(b.mul(codes, step), lows), bias * _EACH_BYTE)
