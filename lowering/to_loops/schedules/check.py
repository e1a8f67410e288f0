"""The loop of a `kernel.check`.

It has no schedule: it runs on one thread, so that the first bad index is the one named.
"""

from collections.abc import Sequence

from xdsl.dialects import arith
from xdsl.dialects.builtin import i1, i64
from xdsl.ir import SSAValue

from ....dialects.index import Expr
from ....dialects.kernel import CheckOp
from ...kernel.axes import count_points, unflatten
from .function import KernelFunction


def emit_check(f: KernelFunction, check: CheckOp) -> SSAValue:
    """Emits a check, and returns whether it fails.

    If it has bounds, the output then holds the bad index and the two bounds.
    """
    b = f.b

    def is_bad(value: SSAValue, failed: SSAValue) -> SSAValue:
        if check.bounds is None:
            return b.compare("eq", value, 0)
        lowest, limit = (
            b.apply(arith.IndexCastOp, b.index(bound), result=i64) for bound in check.bounds.data
        )
        bad = b.compare("uge", b.sub(value, lowest), b.sub(limit, lowest))
        with b.when(b.compare("ugt", bad, failed)):
            for slot, word in enumerate((value, lowest, limit)):
                b.store(word, f.output, slot)
        return bad

    def step(position: Expr, failed: Sequence[SSAValue]) -> list[SSAValue]:
        value = f.at(unflatten(position, check.axes))[check.yielded[0]]
        return [b.apply(arith.OrIOp, is_bad(value, failed[0]), failed[0])]

    return b.fold(count_points(check.axes), [b.constant(0, i1)], step, "i")[0]
