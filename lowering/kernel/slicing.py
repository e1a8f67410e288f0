"""Backward slices: the ops that a value depends on, and how to copy them or move them up."""

from collections.abc import Iterable, Mapping, Sequence

from xdsl.builder import Builder
from xdsl.ir import Block, Operation, OpResult, SSAValue
from xdsl.rewriter import InsertPoint

from ...dialects.graph import StoredOp
from ...dialects.index import Expr
from ...dialects.kernel import KernelOp, LoadOp, LoopOp, TensorOp, kernel_of
from ...dialects.source import inherit
from ...dialects.syntax import ExprsAttr
from ..to_kernel.builder import KernelBuilder, Tensor
from ..to_kernel.scalar import Scalar
from .axes import Axes, axes_behind, extent_of
from .fusion.inlining import BodyCopy


def free_values(op: Operation) -> list[SSAValue]:
    """The values from outside `op` that it uses, in its regions too."""
    operands = dict.fromkeys(x for inner in op.walk() for x in inner.operands)
    return [x for x in operands if not op.is_ancestor(x.owner)]


def exprs_in(op: Operation) -> list[Expr]:
    """The sizes and indices that `op` names, in its regions too."""
    properties = (x for inner in op.walk() for x in inner.properties.values())
    return [expr for x in properties if isinstance(x, ExprsAttr) for expr in x.data]


def ancestors(values: Iterable[SSAValue], kernel: KernelOp | None = None) -> set[Operation]:
    """The ops that compute `values`: those inside `kernel`, or without one, those of the graph."""
    found, pending = set[Operation](), list(values)
    for value in pending:
        if isinstance(value, OpResult) and value.op not in found and kernel_of(value.op) is kernel:
            found.add(value.op)
            pending += free_values(value.op)
    return found


def kernel_around(value: SSAValue) -> KernelOp:
    """The kernel in whose body `value` is computed."""
    kernel = kernel_of(value.op) if isinstance(value, OpResult) else None
    assert kernel is not None
    return kernel


def backward_slice(value: SSAValue) -> list[Operation]:
    """The ops of its kernel that `value` depends on, in order. A reduction counts as one op."""
    kernel = kernel_around(value)
    needed = ancestors([value], kernel)
    return [op for op in kernel.walk() if op in needed]


def tensors_behind(value: SSAValue) -> list[SSAValue]:
    """The tensors that are loaded to compute `value`, which lies in a kernel's body."""
    ops = (inner for op in backward_slice(value) for inner in op.walk())
    return list(dict.fromkeys(op.source for op in ops if isinstance(op, LoadOp)))


def may_move(op: Operation) -> bool:
    """Whether an op of the graph can run at any time after those that compute its operands."""
    is_movable = isinstance(op, TensorOp | StoredOp)
    return is_movable and not any(x.is_data_dependent for x in exprs_in(op))


def hoist(values: Iterable[SSAValue], before: Operation) -> None:
    """Move what computes `values` above `before`. All of it must `may_move`."""
    needed, block = ancestors(values), before.parent
    assert block is not None and before not in needed
    for op in list(block.ops)[block.get_operation_index(before) :]:
        if op in needed:
            op.detach()
            block.insert_op_before(op, before)


def builder_before(op: Operation) -> KernelBuilder:
    return KernelBuilder(Builder(InsertPoint.before(op)), op)


def named_like(tensor: Tensor, origin: Operation, name: str | None = None) -> Tensor:
    """Give a new tensor the source location of `origin`, and `name` or else that of its result."""
    assert isinstance(tensor.value, OpResult)
    inherit(tensor.value.op, origin.location)
    tensor.value.name_hint = name or origin.results[0].name_hint
    return tensor


class Replay(BodyCopy):
    """Computes values of an existing kernel again, at `point`, in the body that `b` is building."""

    def __init__(self, b: KernelBuilder, point: Mapping[SSAValue, Expr]) -> None:
        super().__init__(b.axes, dict(point))
        self.b = b

    def __getitem__(self, value: SSAValue) -> Scalar:
        for op in backward_slice(value):
            if op.results[0] not in self.values:
                self.emit(op)
        return self.b.wrap(self.values[value])

    def emit(self, op: Operation) -> None:
        self.b.insert(self.op(op))

    def applied(self, op: Operation, operands: Sequence[Scalar]) -> Scalar:
        """What an arithmetic op gives for other operands."""
        copy = op.clone_without_regions()
        copy.operands = [operand.value for operand in operands]
        return self.b.wrap(self.b.insert(copy).results[0])

    def result_of(self, kernel: TensorOp) -> Scalar:
        return self.b.wrap(self[kernel.yielded[0]].value, kernel.result.type.dtype)


def loop_axes_behind(*values: SSAValue) -> list[SSAValue]:
    """The axes that `values` vary along, the outermost first."""

    def depth(axis: SSAValue) -> tuple[int, int]:
        block = axis.owner
        assert isinstance(block, Block)
        loop, levels = block.parent_op(), 0
        while isinstance(loop, LoopOp):
            loop, levels = loop.parent_op(), levels + 1
        return levels, block.args.index(axis)

    return sorted(set[SSAValue]().union(*map(axes_behind, values)), key=depth)


def outline(value: SSAValue) -> Tensor:
    """Undo fusion: compute `value` in a kernel of its own, and load it from there."""
    assert isinstance(value, OpResult)
    op, kernel = value.op, kernel_around(value)
    b, axes = builder_before(kernel), loop_axes_behind(value)

    def element(*index: Expr) -> Scalar:
        return Replay(b, dict(zip(axes, index, strict=True)))[value]

    dtype = op.source_type.dtype if isinstance(op, LoadOp) else None
    tensor = named_like(b.map(list(map(extent_of, axes)), element, dtype), kernel)
    names = Axes()
    load = LoadOp.of(tensor.value, [names[axis] for axis in axes], names.by_variable)
    load.location, unused = op.location, backward_slice(value)
    assert op.parent is not None
    op.parent.insert_op_before(load, op)
    value.replace_all_uses_with(load.result)
    for op in reversed(unused):
        if not op.results[0].uses:
            op.detach()
            op.erase()
    return tensor
