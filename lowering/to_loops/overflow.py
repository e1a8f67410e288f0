"""Finds out whether a call's sizes overflow, before any kernel trusts them."""

from collections.abc import Iterable, Iterator
from functools import reduce

from xdsl.dialects import arith, math
from xdsl.dialects.builtin import f64, i64
from xdsl.ir import SSAValue

from ...abi import OVERFLOW
from ...dialects import graph
from ...dialects.index import Atom, Call, Expr, Monomial, product
from ...dialects.kernel import KernelOp, LoopOp
from ...dialects.tensor import type_of
from ...errors import CompileError
from .builder import LoopBuilder


def counts_in(model: graph.FuncOp) -> Iterator[Expr]:
    """The bytes of each tensor and the points of each loop, if known when the call begins."""
    bounds = model.bounds
    for op in graph.ops_in(model.block):
        if isinstance(op, KernelOp):
            counts = [
                *(type.bytes for type in map(type_of, op.results)),
                *(product(loop.extents) for loop in op.walk() if isinstance(loop, LoopOp)),
            ]
            largest = (count.substitute(bounds) for count in counts)
            yield from (count for count in largest if not count.is_data_dependent)


def unless_overflowing(b: LoopBuilder, needed: Expr, others: Iterable[Expr] = ()) -> SSAValue:
    """`needed`, or `OVERFLOW` if computing it or one of the others may wrap round."""
    terms: dict[Monomial, int] = {}
    for expr in dict.fromkeys(part for whole in (needed, *others) for part in _parts(whole)):
        for monomial, coefficient in expr.terms:
            terms[monomial] = max(terms.get(monomial, 0), abs(coefficient))
    if max(terms.values(), default=0) >= OVERFLOW:
        raise CompileError(
            "The sizes of the model's tensors overflow 64 bits.\nCompile for smaller inputs."
        )
    if not any(terms):
        return b.index(needed)

    def magnitude(atom: Atom) -> SSAValue:  # in floats, which do not wrap round
        whole = b.apply(arith.IndexCastOp, b.index(Expr.of(atom)), result=i64)
        return b.apply(math.AbsFOp, b.apply(arith.SIToFPOp, whole, result=f64))

    products = (
        reduce(b.mul, map(magnitude, atoms), b.constant(c, f64)) for atoms, c in terms.items()
    )
    return b.select(b.compare("oge", reduce(b.add, products), OVERFLOW), OVERFLOW, b.index(needed))


def _parts(expr: Expr) -> Iterator[Expr]:
    """`expr`, and all that is computed on the way to it."""
    yield expr
    for call in (atom for atom in expr.atoms() if isinstance(atom, Call)):
        for side in (call.lhs, call.rhs):
            if side.constant is None:
                yield from _parts(side)
