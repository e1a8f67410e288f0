"""expand-math: ops that LLVM would leave to a library become arithmetic, which runs on vectors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects import arith, func
from xdsl.dialects.builtin import ModuleOp, bf16, f16, f32, f64
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from ....dialects.native import LibmOp
from ...compilation import Compilation
from ...target.cpu import Target
from ..emitter import Emitter, element_type, lanes_of
from . import (
    activations,
    error_functions,
    exponentials,
    gamma,
    logarithms,
    remainders,
    trigonometry,
)
from .half_conversions import narrow_bf16, narrow_f16, widen_bf16, widen_f16
from .values import Evaluation, Value

# Networks spend their time in these, so float32 has forms of its own, with twice the lanes.
IN_FLOAT32: dict[str, Callable[[Emitter, SSAValue], SSAValue]] = {
    x.__name__: x
    for x in (activations.exp, activations.erf, activations.tanh, activations.normal_cdf)
}
IN_FLOAT64: dict[str, Callable[..., Value]] = {
    name: getattr(module, name)
    for module, names in {
        exponentials: "exp exp2 expm1 sinh cosh tanh",
        logarithms: "log log2 log10 log1p asinh acosh atanh powf",
        trigonometry: "sin cos tan asin acos atan atan2 hypot",
        error_functions: "erf erfc erfinv",
        gamma: "lgamma",
        remainders: "fmod",
    }.items()
    for name in names.split()
}
# Each step waits for the one before, so it takes some vectors at once. More would be spilled.
REGISTERS_PER_VALUE = 4


@dataclass(frozen=True)
class ExpandMath(ModulePass):
    """Replaces math ops by calls to one function per op and vector type, which LLVM inlines."""

    name = "expand-math"

    keep_libm: bool = False
    """Whether to leave `math` ops to the C library: slow, but it shows the effect of the rest."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        functions = {x.sym_name.data: x for x in op.ops if isinstance(x, func.FuncOp)}
        for caller, use in [(name, use) for name, x in functions.items() for use in x.walk()]:
            if (expansion := _expansion(use, Compilation.of(ctx).target)) is None:
                continue
            stem, expand = expansion
            if self.keep_libm and use.dialect_name() == "math":
                continue
            if caller.startswith(f"{stem}_"):  # an expansion's own call, for its rare operands
                continue
            first = use.operands[0]
            name = f"{stem}_{lanes_of(first) or 1}x{f64 if element_type(first) == f64 else f32}"
            if name not in functions:
                b = Emitter(list(zip("xy", use.operand_types, strict=False)))
                b.location = use.location
                functions[name] = b.function(name, [expand(b, *b.entry.args)], private=True)
                op.body.block.add_op(functions[name])
            call = func.CallOp(name, use.operands, use.result_types)
            call.location = use.location
            Rewriter.replace_op(use, call)


def is_polynomial(op: Operation) -> bool:
    """Whether an op becomes a long chain of arithmetic."""
    return _function_of(op) in IN_FLOAT32 or _function_of(op) in IN_FLOAT64


def _function_of(op: Operation) -> str:
    return op.function.data if isinstance(op, LibmOp) else op.name.partition(".")[2]


def _expansion(op: Operation, target: Target) -> tuple[str, Callable[..., SSAValue]] | None:
    """The name of what an op computes, and the function that emits it."""
    if isinstance(op, arith.ExtFOp | arith.TruncFOp):
        convert = _conversion(op, target)
        return convert and (convert.__name__, convert)
    name = _function_of(op)
    if name in IN_FLOAT32 and element_type(op.operands[0]) == f32:
        return name, IN_FLOAT32[name]
    return (name, partial(_in_float64, IN_FLOAT64[name], target)) if name in IN_FLOAT64 else None


def _conversion(
    op: arith.ExtFOp | arith.TruncFOp, target: Target
) -> Callable[[Emitter, SSAValue], SSAValue] | None:
    widens = isinstance(op, arith.ExtFOp)
    narrower = element_type(op.input if widens else op.result)
    if narrower == bf16:
        return widen_bf16 if widens else narrow_bf16
    if narrower == f16 and not target.converts_float16:
        return widen_f16 if widens else narrow_f16
    return None


def _in_float64(
    function: Callable[..., Value], target: Target, b: Emitter, *operands: SSAValue
) -> SSAValue:
    """Emits `function` on float64 lanes, for operands of either type."""
    lanes = lanes_of(operands[0]) or 1
    if lanes % 2 == 0 and lanes * f64.size > REGISTERS_PER_VALUE * target.vector_bytes:
        halves = range(lanes // 2), range(lanes // 2, lanes)
        first, second = (_in_float64(function, target, b, *_part(b, operands, x)) for x in halves)
        return b.shuffle(first, second, range(lanes))
    within = Evaluation(b, element_type(operands[0]) == f64, target.has_fma)
    if within.is_double:
        return function(*(Value(within, x) for x in operands)).ssa
    result = function(*(Value(within, b.apply(arith.ExtFOp, x, result=f64)) for x in operands))
    return b.apply(arith.TruncFOp, result.ssa, result=f32)


def _part(b: Emitter, vectors: Sequence[SSAValue], lanes: range) -> list[SSAValue]:
    return [b.shuffle(x, x, lanes) for x in vectors]
