"""A user's formula for an operator of their own, such as one from `torch.library.custom_op`.

`mylib::softsign` is the op `aten.mylib.softsign` in the IR.
"""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from xdsl.ir import Operation

from ....dialects import aten
from ....dialects.aten.call import AtenOp
from ....dialects.source import Source
from ....dialects.syntax import format_shape
from ....dialects.tensor import shape_of
from ....errors import CompileError, Error
from ..builder import KernelBuilder, Tensor
from .table import LOWERINGS, Function, lowers, pointwise


def formula(operator: str) -> Callable[[Function], Function]:
    """Registers `build(b, **arguments)`, which returns the tensors of `namespace::name`."""
    return _registering(operator, lowers, skip=1)


def pointwise_formula(operator: str) -> Callable[[Function], Function]:
    """Registers the formula for one element of `namespace::name`. Its `Scalar`s are broadcast."""
    return _registering(operator, pointwise, skip=0)


def has_users_formulas() -> bool:
    return any(lowering.is_users for lowering in LOWERINGS.values())


def _registering(
    operator: str, table_entry: Callable[[str], Any], skip: int
) -> Callable[[Function], Function]:
    is_named = isinstance(operator, str) and re.fullmatch(r"(?a)(?!aten::)\w+::\w+", operator)
    key = "aten." + str(operator).replace("::", ".")
    if not is_named or (key in LOWERINGS and not LOWERINGS[key].is_users):
        raise CompileError(
            f'A formula is for an operator of your own, as in "mylib::softsign", not {operator!r}.'
        )

    def register(function: Function) -> Function:
        for name, parameter in list(inspect.signature(function).parameters.items())[skip:]:
            if parameter.annotation is parameter.empty:
                raise CompileError(
                    f"The parameter {name} of the formula for {operator} needs a type: "
                    f"{'Tensor' if skip else 'Scalar'} for a tensor, or one such as float."
                )
            if name == "name" or name in Operation.__dataclass_fields__ or hasattr(AtenOp, name):
                raise CompileError(
                    f"Every op of the IR has a `{name}`, so rename that parameter of {operator}."
                )
        aten.OPERATORS.pop(key, None)  # an earlier formula may have had other parameters
        table_entry(key.removeprefix("aten."))(function)
        entry = LOWERINGS[key]
        LOWERINGS[key] = replace(entry, build=_checked(operator, entry.build), is_users=True)
        return function

    return register


def _checked(operator: str, build: Callable[..., Any]) -> Callable[..., Any]:
    def checked(b: KernelBuilder, /, **arguments: Any) -> Any:
        who = f"The formula for {operator}, at {Source.of(b.origin)},"
        try:
            built = build(b, **arguments)
        except Error:
            raise
        except Exception as error:
            raise CompileError(f"{who} failed: {error!r}") from error
        tensors = list(built) if isinstance(built, list | tuple) else [built]
        shapes = [x.shape if isinstance(x, Tensor) else None for x in tensors]
        if shapes != (wanted := list(map(shape_of, b.origin.results))):
            raise CompileError(
                f"{who} must return tensors of the shapes {', '.join(map(format_shape, wanted))}.\n"
                "`b.define(lambda *index: ...)` makes the first."
            )
        return tensors

    return checked
