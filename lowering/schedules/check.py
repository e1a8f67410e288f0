"""The schedule for index checks. It runs on one thread, so the first bad index is the one named."""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import i1, i64
from xdsl.ir import SSAValue

from ...dialects.index import Expr
from ...dialects.kernel import CheckOp
from ..axes import count_points, unflatten
from .body import KernelFunction


def schedule_check(f: KernelFunction, check: CheckOp) -> SSAValue:
    """Returns whether an index is bad. The output then holds that index and its two bounds."""
    b = f.b
    lowest, limit = (b.apply(arith.IndexCastOp, b.index(x), result=i64) for x in check.bounds.data)

    def step(position: Expr, failed: Sequence[SSAValue]) -> list[SSAValue]:
        value = f.at(unflatten(position, check.axes))[check.yielded[0]]
        bad = b.compare("uge", b.sub(value, lowest), b.sub(limit, lowest))
        with b.when(b.compare("ugt", bad, failed[0])):
            for slot, word in enumerate((value, lowest, limit)):
                b.store(word, f.output, slot)
        return [b.apply(arith.OrIOp, bad, failed[0])]

    return b.fold(count_points(check.axes), [b.constant(0, i1)], step, "i")[0]
