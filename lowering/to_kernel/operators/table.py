"""The table of lowerings, and the two decorators that fill it.

A lowering's parameters have the names in PyTorch's schema, with `input` for `self`. If the `aten`
dialect has no class for the operator, those parameters declare it. A name like `round.decimals`
is for that overload alone.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, get_args, get_origin

from ....dialects import aten
from ....dialects.aten.call import REQUIRED, AtenOp, Kind, Number, Parameter
from ....dialects.index import Shape
from ....dialects.tensor import DType
from ..builder import KernelBuilder, Tensor
from ..scalar import Scalar

Function = TypeVar("Function", bound=Callable[..., Any])
Refusal: TypeAlias = Callable[[Any], str | None]


@dataclass(frozen=True)
class Lowering:
    op_type: type[AtenOp]
    build: Callable[..., Tensor | Sequence[Tensor]]
    refusal: Refusal | None
    """Given an op, says what about it is not supported, if anything."""
    element: Callable[..., Scalar] | None = None
    """For an element-wise operator, `element(b, index, **arguments)`."""
    is_users: bool = False
    """Whether a user has registered this lowering, for an operator outside ATen."""

    def apply(self, b: KernelBuilder, input: Scalar, arguments: Sequence[Any]) -> Scalar:
        """Applies an element-wise operator to one element, with numbers as its other arguments."""
        assert self.element is not None, f"{self.op_type.name} is not element-wise"
        named = zip(self.op_type.parameters(), [input, *arguments], strict=True)
        return self.element(b, (), **dict(named))


LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str, refusal: Refusal | None = None) -> Callable[[Function], Function]:
    """Registers `build(b, **arguments)`, which returns the operator's tensors."""

    def register(build: Function) -> Function:
        for name in names:
            _register(name, _parameters(build, skip=1), AtenOp, build, refusal)
        return build

    return register


def pointwise(
    name: str,
    promotes: bool = False,
    refusal: Refusal | None = None,
    unrounded: str = "",
    divisor: str = "",
) -> Callable[[Function], Function]:
    """Registers a formula for one element. Parameters of type `Scalar` are broadcast.

    They arrive in the result's dtype, or with `promotes`, in the dtype that they have in common.
    As in PyTorch, a number given for the parameter `unrounded` is not rounded to a half type first.
    The parameter `divisor` is checked for integer zeros.
    """

    def register(formula: Function) -> Function:
        parameters = _parameters(formula, skip=0)

        def element(b: KernelBuilder, at: Shape, /, **arguments: Any) -> Scalar:
            operands = {
                name: value
                for name, value in arguments.items()
                if parameters[name].kind is Kind.OPERAND and value is not None
            }
            dtype = common_dtype(list(operands.values())) if promotes else b.result.dtype
            for name, value in operands.items():
                if not isinstance(value, Scalar):
                    is_number = not isinstance(value, Tensor) or value.rank == 0
                    exact = name == unrounded and is_number
                    arguments[name] = b.operand(value, at, dtype.computed if exact else dtype)
            return formula(**arguments)

        def build(b: KernelBuilder, /, **arguments: Any) -> Tensor:
            if divisor and not b.result.dtype.is_float and b.result.elements != 0:
                _ensure_nonzero(b, arguments[divisor])
            return b.define(lambda *i: element(b, i, **arguments))

        _register(name, parameters, aten.PointwiseOp, build, refusal, element)
        return formula

    return register


def unary(name: str, formula: Callable[[Scalar], Scalar], **options: Any) -> None:
    @pointwise(name, **options)
    def element(input: Scalar) -> Scalar:
        return formula(input)


def binary(name: str, formula: Callable[[Scalar, Scalar], Scalar], **options: Any) -> None:
    @pointwise(name, **options)
    def element(input: Scalar, other: Scalar) -> Scalar:
        return formula(input, other)


def _ensure_nonzero(b: KernelBuilder, divisor: Tensor | Number) -> None:
    if isinstance(divisor, int) and divisor % (1 << b.result.dtype.bits):
        return
    own = divisor.shape if isinstance(divisor, Tensor) else ()
    extents = (
        b.result.shape if b.result.elements.is_data_dependent else own
    )  # nothing may be divided
    b.ensure(
        extents, lambda *i: b.operand(divisor, i, b.result.dtype), "divides an integer by zero"
    )


def common_dtype(operands: Sequence[Tensor | Number]) -> DType:
    """PyTorch's promotion: 0-d tensors, and after them numbers, count only if of a higher kind."""

    def kind(dtype: DType) -> int:
        return 2 if dtype.is_float else int(dtype is not DType.bool)

    def widest(dtypes: list[DType]) -> DType:
        widest = max(dtypes, key=list(DType).index)
        if widest is DType.bf16 and DType.f16 in dtypes:
            return DType.f32
        return DType.i16 if widest is DType.i8 and DType.u8 in dtypes else widest

    of_number = {bool: DType.bool, float: DType.f32}
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    groups = (
        [tensor.dtype for tensor in tensors if tensor.rank],
        [tensor.dtype for tensor in tensors if not tensor.rank],
        [of_number.get(type(x), DType.i64) for x in operands if not isinstance(x, Tensor)],
    )
    return max((widest(group) for group in groups if group), key=kind)


def _register(
    name: str,
    parameters: dict[str, Parameter[Any]],
    base: type[AtenOp],
    build: Callable[..., Any],
    refusal: Refusal | None,
    element: Callable[..., Scalar] | None = None,
) -> None:
    op_type = aten.OPERATORS.get(f"aten.{name}") or aten.declare(name, parameters, base)
    assert op_type.parameters().keys() == parameters.keys(), f"{name} differs from its op class"
    LOWERINGS[op_type.name] = Lowering(op_type, build, refusal, element)


def _parameters(function: Callable[..., Any], skip: int) -> dict[str, Parameter[Any]]:
    return {
        p.name: Parameter(_kind(p.annotation), REQUIRED if p.default is p.empty else p.default)
        for p in list(inspect.signature(function, eval_str=True).parameters.values())[skip:]
    }


def _kind(annotation: Any) -> Kind:
    options = get_args(annotation) or (annotation,)
    if get_origin(annotation) is Sequence:
        return Kind.LITERAL if _kind(options[0]) is Kind.LITERAL else Kind.TENSORS
    if Scalar in options or (Tensor in options and float in options):
        return Kind.OPERAND
    if Tensor in options:
        return Kind.TENSOR if annotation is Tensor else Kind.OPTIONAL_TENSOR
    return Kind.LITERAL
