"""Level 3 arithmetic. Every method takes scalars, vectors and Python numbers alike."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeAlias, TypeVar

from xdsl.dialects import arith, func, math, vector
from xdsl.dialects.builtin import (
    UNKNOWN_LOC,
    AnyFloat,
    DenseArrayBase,
    IntegerAttr,
    LocationAttr,
    VectorType,
    i1,
    i64,
)
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from ...dialects import native
from ..to_kernel.scalar import constant_op

Operand: TypeAlias = SSAValue | float
Op = TypeVar("Op", bound=Operation)


def lanes_of(value: SSAValue) -> int | None:
    return kind.shape.data[0].data if type(kind := value.type) is VectorType else None


def element_type(value: SSAValue) -> Attribute:
    return kind.element_type if type(kind := value.type) is VectorType else kind


@cache
def with_lanes(type: Attribute, lanes: int | None) -> Any:
    """The vector type with `lanes` elements of `type`, or `type` itself for None.

    It is cached, since xDSL verifies each new type, which takes longer than making an op.
    """
    return type if lanes is None else VectorType(type, [lanes])


class Emitter:
    """Appends ops to `block`. Constants are made once, at the top of the function."""

    def __init__(self, parameters: Sequence[tuple[str | None, Attribute]]) -> None:
        self.entry = self.block = Block(arg_types=[type for _, type in parameters])
        for argument, (name, _) in zip(self.entry.args, parameters, strict=True):
            argument.name_hint = name
        self.location: LocationAttr = UNKNOWN_LOC
        self._invariants: dict[Hashable, SSAValue] = {}
        self._last_invariant: Operation | None = None

    def function(
        self, name: str, results: Sequence[SSAValue], private: bool = False
    ) -> func.FuncOp:
        """Emits a return of `results`, and wraps all that was emitted in a function."""
        self.emit(func.ReturnOp(*results))
        type = self.entry.arg_types, [result.type for result in results]
        function = func.FuncOp(name, type, Region(self.entry), "private" if private else None)
        function.location = self.location
        return function

    @contextmanager
    def on_behalf_of(self, op: Operation) -> Iterator[None]:
        """Gives the location of `op` to all that is emitted inside the `with` statement."""
        outer, self.location = self.location, op.location
        yield
        self.location = outer

    def emit(self, op: Op) -> Op:
        op.location = self.location
        self.block.add_op(op)
        return op

    def create(
        self, op: type[Operation], operands: Sequence[SSAValue], result: Attribute
    ) -> SSAValue:
        """Emits a frequent op without its own constructor, which takes three times as long."""
        return self.emit(op.create(operands=operands, result_types=[result])).results[0]

    def invariant(self, key: Hashable, make: Callable[[], Operation]) -> SSAValue:
        """A value hoisted to the top of the function. `make` is called once for each key."""
        if key not in self._invariants:
            op = make()
            op.location = self.location
            if self._last_invariant is not None:
                self.entry.insert_op_after(op, self._last_invariant)
            elif self.entry.first_op is not None:
                self.entry.insert_op_before(op, self.entry.first_op)
            else:
                self.entry.add_op(op)
            self._last_invariant, self._invariants[key] = op, op.results[0]
        return self._invariants[key]

    def constant(self, number: float, type: Attribute) -> SSAValue:
        def make() -> Operation:
            if isinstance(type, VectorType):
                return vector.BroadcastOp(self.constant(number, type.element_type), type)
            op = constant_op(number, type)
            op.result.name_hint = f"c{number}" if isinstance(number, int) else None
            return op

        return self.invariant((repr(number), type), make)

    def splat(self, value: SSAValue, lanes: int | None) -> SSAValue:
        if lanes is None or lanes_of(value):
            return value
        type = with_lanes(value.type, lanes)
        if isinstance(value.owner, arith.ConstantOp) and value.owner.parent is self.entry:
            return self.invariant((value, lanes), lambda: vector.BroadcastOp(value, type))
        return self.create(vector.BroadcastOp, [value], type)

    def apply(
        self,
        op: type[Operation],
        *operands: Operand,
        result: Attribute | None = None,
        **properties: Attribute,
    ) -> SSAValue:
        """Emits any element-wise op. The result's element type defaults to the last operand's."""
        values = [operand for operand in operands if isinstance(operand, SSAValue)]
        like = element_type(values[-1])
        lanes = next(filter(None, map(lanes_of, values)), None)
        inputs = [
            self.splat(x if isinstance(x, SSAValue) else self.constant(x, like), lanes)
            for x in operands
        ]
        type = with_lanes(result or like, lanes)
        if lanes and op.name in native.SCALAR_ONLY:
            predicate = properties.get("predicate")
            return self.emit(native.LanewiseOp(op.name, inputs, type, predicate)).result
        return self.emit(
            op.create(operands=inputs, result_types=[type], properties=properties)
        ).results[0]

    def add(self, a: Operand, b: Operand) -> SSAValue:
        return self.apply(arith.AddfOp if _are_floats([a, b]) else arith.AddiOp, a, b)

    def sub(self, a: Operand, b: Operand) -> SSAValue:
        return self.apply(arith.SubfOp if _are_floats([a, b]) else arith.SubiOp, a, b)

    def mul(self, a: Operand, b: Operand) -> SSAValue:
        return self.apply(arith.MulfOp if _are_floats([a, b]) else arith.MuliOp, a, b)

    def div(self, a: Operand, b: Operand) -> SSAValue:
        return self.apply(arith.DivfOp, a, b)

    def fma(self, a: Operand, b: Operand, c: Operand) -> SSAValue:
        return self.apply(math.FmaOp, a, b, c)

    def compare(self, predicate: str, a: Operand, b: Operand) -> SSAValue:
        op = arith.CmpfOp if _are_floats([a, b]) else arith.CmpiOp
        code = IntegerAttr(native.PREDICATES[op.name].index(predicate), i64)
        return self.apply(op, a, b, result=i1, predicate=code)

    def select(self, condition: SSAValue, if_true: Operand, if_false: Operand) -> SSAValue:
        return self.apply(arith.SelectOp, condition, if_true, if_false)

    def at_least(self, x: SSAValue, bound: Operand) -> SSAValue:
        """max(x, bound) in one instruction: a NaN comes through from `x`, but not from `bound`."""
        return self.select(self.compare("olt", x, bound), bound, x)

    def at_most(self, x: SSAValue, bound: Operand) -> SSAValue:
        return self.select(self.compare("ogt", x, bound), bound, x)

    def transpose(self, rows: Sequence[SSAValue]) -> list[SSAValue]:
        """Transposes a square of vectors, by swapping ever smaller blocks across the diagonal."""
        rows, n = list(rows), len(rows)
        for block in (n >> step for step in range(1, n.bit_length())):
            first = [lane + n - block if lane & block else lane for lane in range(n)]
            for row in (row for row in range(n) if not row & block):
                pair = rows[row], rows[row + block]
                rows[row] = self.shuffle(*pair, first)
                rows[row + block] = self.shuffle(*pair, [lane + block for lane in first])
        return rows

    def first_lane(self, value: SSAValue) -> SSAValue:
        if not lanes_of(value):
            return value
        return self.emit(vector.ExtractOp(value, [0], element_type(value))).result

    def totals(self, rows: Sequence[SSAValue]) -> SSAValue:
        """Sums each of n vectors of n lanes, and returns the sums as one vector."""
        evens, odds = (range(first, 2 * len(rows), 2) for first in (0, 1))
        while len(rows) > 1:
            pairs = zip(rows[::2], rows[1::2], strict=True)
            rows = [self.add(self.shuffle(*x, evens), self.shuffle(*x, odds)) for x in pairs]
        return rows[0]

    def shuffle(self, a: SSAValue, b: SSAValue, lanes: Sequence[int]) -> SSAValue:
        """A vector of the chosen lanes, which are numbered through `a` and then `b`."""
        type, mask = with_lanes(element_type(a), len(lanes)), DenseArrayBase.from_list(i64, lanes)
        return self.emit(vector.ShuffleOp(a, b, mask, result_type=type)).result


def _are_floats(operands: Sequence[Operand]) -> bool:
    return any(isinstance(x, SSAValue) and isinstance(element_type(x), AnyFloat) for x in operands)
