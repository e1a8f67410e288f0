"""expand-math: ops that LLVM would leave to a library become arithmetic, which runs on vectors."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import ModuleOp, bf16, f16, f32
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ...compilation import Compilation
from ...target.cpu import Target
from ..emitter import Emitter, element_type, lanes_of
from .half_conversions import narrow_bf16, narrow_f16, widen_bf16, widen_f16
from .polynomials import EXPANSIONS


@dataclass(frozen=True)
class ExpandMath(ModulePass):
    """Replaces math ops by calls to one function per op and vector width, which LLVM inlines."""

    name = "expand-math"

    keep_libm: bool = False
    """Whether to leave `math` ops to the C library: slow, but it shows the effect of the rest."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        defined = {x.sym_name.data for x in op.ops if isinstance(x, func.FuncOp)}
        for use in list(op.walk()):
            if (expand := _expansion(use, Compilation.of(ctx).target)) is None:
                continue
            if self.keep_libm and use.dialect_name() == "math":
                continue
            (x,) = use.operands
            name = f"{expand.__name__}_{lanes_of(x) or 1}xf32"
            if name not in defined:
                defined.add(name)
                b = Emitter([("x", x.type)])
                b.location = use.location
                op.body.block.add_op(b.function(name, [expand(b, b.entry.args[0])], private=True))
            call = func.CallOp(name, [x], use.result_types)
            call.location = use.location
            Rewriter.replace_op(use, call)


def _expansion(op: Operation, target: Target) -> Callable[[Emitter, SSAValue], SSAValue] | None:
    if type(op) in EXPANSIONS:
        return EXPANSIONS[type(op)] if element_type(op.operands[0]) == f32 else None
    if not isinstance(op, arith.ExtFOp | arith.TruncFOp):
        return None
    widens = isinstance(op, arith.ExtFOp)
    narrower = element_type(op.input if widens else op.result)
    if narrower == bf16:
        return widen_bf16 if widens else narrow_bf16
    if narrower == f16 and not target.converts_float16:
        return widen_f16 if widens else narrow_f16
    return None
