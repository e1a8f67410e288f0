"""fold-constants: what depends only on weights and fixed sizes becomes a weight.

    t = map (i, j) { contract ... table[i, k], w[j, k] }  ->  t = graph.weight "table.folded"

It works on kernels, so it needs no rule for any operator. The reference evaluator computes them.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from xdsl.context import Context
from xdsl.dialects import arith
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, OpResult, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from ...dialects.graph import ControlOp, FuncOp, RepeatOp, SizeOp, WeightOp, ops_in
from ...dialects.kernel import CheckOp, IndexOp, KernelOp, LoadOp, MapOp, YieldOp
from ...dialects.tensor import DType, type_of
from ...lowering.compilation import Compilation
from ...lowering.kernel.fusion.inlining import product_fed_by
from ...lowering.kernel.slicing import ancestors, exprs_in, free_values
from ...lowering.rewriting import erase_dead_ops, forget_unused_weights

# How much larger the results may be, in all, than the weights that they are computed from.
MOST_GROWTH = 16 << 20
# The most elements of a tensor on the way to a result, unless it is no larger than its operands.
MOST_ELEMENTS = 1 << 25
# Arithmetic on operands this many times smaller is faster than reading its result from memory.
BROADCAST = 4
_CHEAP = LoadOp, IndexOp, YieldOp
_BYTES = DType.i8, DType.u8


class FoldConstants(ModulePass):
    name = "fold-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        compilation, function = Compilation.of(ctx), FuncOp.of(op)
        constant = _constant_ops(function)
        checks = [x for x in constant if isinstance(x, CheckOp)]
        chosen = list(self._choose(constant, compilation))
        if not chosen and not checks:
            return
        from ..inspect.reference.graph import Evaluator, Stopped  # it imports PyTorch

        def evaluate(values: Sequence[SSAValue], *last: Operation) -> list[np.ndarray]:
            needed = ancestors(values)
            ops = [*(x for x in constant if x in needed), *last]
            return Evaluator(compilation.weights, {}).compute(ops, values)

        with suppress(Stopped):  # then the call fails too, with the message for its user
            for check in checks:
                evaluate(free_values(check), check)
                Rewriter.erase_op(check)
            names = list(map(_name_for, chosen))
            for value, name, array in zip(chosen, names, evaluate(chosen), strict=True):
                weight = compilation.weights.add(name, array)
                weight.location = value.op.location
                Rewriter.insert_op(weight, InsertPoint.before(value.op))
                value.replace_all_uses_with(weight.result)
                compilation.remark(self.name, weight, True, f"{type_of(value).text} is a constant")
        erase_dead_ops(op)
        forget_unused_weights(op, compilation.weights)

    def _choose(
        self, constant: dict[Operation, None], compilation: Compilation
    ) -> Iterator[OpResult]:
        """The constants that are read at run time, or else those that they are made from."""
        left_alone = _cheap_tensors(constant) | _dequantised(constant)
        growth = MOST_GROWTH
        room = MOST_GROWTH + sum(x.nbytes for x in compilation.weights.values())
        results = (x for op in constant for x in op.results)
        wanted = set[SSAValue](x for x in results if _is_read_outside(x, constant))
        for op in reversed(constant):
            for value in filter(wanted.__contains__, op.results):
                is_view = isinstance(op, MapOp) and (load := op.only_load) and not load.padded
                if not (is_view or value in left_alone or isinstance(op, WeightOp)):
                    size = _bytes(value) // (2 if _is_unpacked(value) else 1)
                    more = max(size - sum(_bytes(x.result) for x in _weights_behind(value)), 0)
                    if more <= growth and size <= room:
                        growth, room = growth - more, room - size
                        yield value
                        continue
                    why = f"{type_of(value).text} would make the weights too large"
                    compilation.remark(self.name, op, False, why)
                wanted.update(free_values(op))


def _constant_ops(function: FuncOp) -> dict[Operation, None]:
    """The ops of the graph whose results are the same in each call, in order."""
    found: dict[Operation, None] = {}
    for op in ops_in(function.block):
        if not isinstance(op, WeightOp | KernelOp | ControlOp) or op.parent_op() in found:
            continue
        operands = free_values(op)
        if all(x.owner in found for x in operands) and _is_static(op):
            most = max([MOST_ELEMENTS, sum(map(_elements, operands))])
            if isinstance(op, WeightOp) or all(_elements(x) <= most for x in op.results):
                found[op] = None
    return found


def _is_static(op: Operation) -> bool:
    """Whether it uses no dynamic size, other than those that it defines, and surely ends."""
    inner = list(op.walk())
    if any(isinstance(x, RepeatOp) and x.bound is None for x in inner):
        return False
    own = {x.size_name.data for x in inner if isinstance(x, RepeatOp | SizeOp)}
    exprs = exprs_in(op) + [type_of(result).elements for result in op.results]
    return all(x.name in own for expr in exprs for x in expr.variables if x.is_size)


def _cheap_tensors(constant: dict[Operation, None]) -> set[SSAValue]:
    """Ranges, masks and broadcasts, which fusion computes where they are read."""
    cheap: set[SSAValue] = set()
    for op in constant:
        if isinstance(op, MapOp) and all(map(_is_plain_arithmetic, op.block.ops)):
            read = sum(_elements(x) for x in op.inputs() if x not in cheap)
            loads = (x.operation for x in op.result.uses if isinstance(x.operation, LoadOp))
            if BROADCAST * read <= _elements(op.result) and not any(map(product_fed_by, loads)):
                cheap.add(op.result)
    return cheap


def _dequantised(constant: dict[Operation, None]) -> set[SSAValue]:
    """The tensors that are wider forms of bytes, which must not be stored in their place.

    What is only broadcast into one of them, as a zero point is, does not count.
    """
    found: set[SSAValue] = set()
    broadcast: list[SSAValue] = []
    for op in (x for x in constant if isinstance(x, MapOp) and x.inputs()):
        most = max(map(_elements, op.inputs()))
        largest = [x for x in op.inputs() if _elements(x) == most]
        is_wider = type_of(op.result).dtype.bits > 8 and _bytes(op.result) > most
        if is_wider and all(x in found or type_of(x).dtype in _BYTES for x in largest):
            found.add(op.result)
            broadcast += (x for x in op.inputs() if BROADCAST * _elements(x) <= most)
    return found - {x for op in ancestors(broadcast) for x in op.results}


def _is_unpacked(value: SSAValue) -> bool:
    """Whether it is bytes that come from bytes. If two came from each, they are packed again."""
    is_bytes = type_of(value).dtype in _BYTES
    return is_bytes and all(x.result.type.dtype in _BYTES for x in _weights_behind(value))


def _is_plain_arithmetic(op: Operation) -> bool:
    return isinstance(op, _CHEAP) or (op.dialect_name() == "arith" and type(op) is not arith.DivfOp)


def _is_read_outside(value: SSAValue, constant: dict[Operation, None]) -> bool:
    def is_constant(op: Operation | None) -> bool:
        return op is not None and (op in constant or is_constant(op.parent_op()))

    return not all(is_constant(use.operation) for use in value.uses)


def _weights_behind(value: SSAValue) -> list[WeightOp]:
    return [op for op in ancestors([value]) if isinstance(op, WeightOp)]


def _name_for(value: SSAValue) -> str:
    """A name after the largest weight that goes into `value`."""
    sources = [(_bytes(op.result), op.key.data) for op in _weights_behind(value)]
    return f"{max(sources)[1] if sources else value.name_hint or 'constant'}.folded"


def _elements(tensor: SSAValue) -> int:
    return int(type_of(tensor).elements.evaluate({}))


def _bytes(tensor: SSAValue) -> int:
    return _elements(tensor) * type_of(tensor).dtype.numpy.itemsize
