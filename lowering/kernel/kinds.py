"""Names a kernel after what its formula does.

The operator that it came from would mislead: a convolution may also give a copy, and a check.
"""

from xdsl.dialects import arith
from xdsl.ir import Operation, SSAValue

from ...dialects import kernel
from .axes import is_depthwise


def kind_of(op: kernel.KernelOp) -> str:
    """One word for a kernel, which begins the name of its function."""
    match op:
        case kernel.CheckOp():
            return "check" if op.bounds is None else "index_check"
        case kernel.ScatterOp() if op.mode.data != "distinct":
            return "scatter" if op.mode.data == "set" else f"scatter_{op.mode.data}"
        case kernel.MapOp() | kernel.ScatterOp():
            return _kind_of_product(op) or _kind_of_formula(op)
    return op.name.removeprefix("kernel.")


def _kind_of_product(op: kernel.TensorOp) -> str | None:
    match op.product:
        case kernel.AttentionOp():
            return "attention"
        case kernel.DotOp(axes=axes):  # whose last two axes are one run of channels
            return "convolution" if len(axes) > 2 else "matmul"
        case kernel.ContractOp() if op.convolution:
            return "depthwise" if is_depthwise(op) else "convolution"
        case kernel.ContractOp():
            return "matmul"


def _kind_of_formula(op: kernel.TensorOp) -> str:
    if op.reductions:
        return "reduce"
    if op.result.type.dtype.is_quantised:
        return "quantise"
    if not op.loads():
        return "fill"
    if not _only_moves(op.yielded[-1]):
        return "elementwise"
    return "gather" if any(isinstance(x, kernel.PositionOp) for x in op.block.ops) else "copy"


def _only_moves(value: SSAValue) -> bool:
    """Whether a value is a load or a constant, or a choice among those that reads no tensor."""
    if isinstance(op := value.owner, arith.SelectOp):
        return not _reads(op.cond) and _only_moves(op.lhs) and _only_moves(op.rhs)
    return isinstance(op, kernel.LoadOp | arith.ConstantOp)


def _reads(value: SSAValue) -> bool:
    found = [value]
    for op in (x.owner for x in found if isinstance(x.owner, Operation)):
        found += (x for x in op.operands if x not in found)
    return any(isinstance(x.owner, kernel.LoadOp) for x in found)
