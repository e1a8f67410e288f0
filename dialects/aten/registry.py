"""The list of `aten` ops, and the shorthands that declare one."""

from collections.abc import Mapping
from typing import Any, TypeVar

from xdsl.ir import Dialect, SSAValue
from xdsl.irdl import irdl_op_definition

from .call import ArgumentsAttr, AtenOp, Kind, Parameter

OpType = TypeVar("OpType", bound=type[AtenOp])
OPERATORS: dict[str, type[AtenOp]] = {}


def operator(op_type: OpType) -> OpType:
    irdl_op_definition(op_type)
    OPERATORS[op_type.name] = op_type
    return op_type


def declare(
    name: str, parameters: Mapping[str, Parameter[Any]], base: type[AtenOp]
) -> type[AtenOp]:
    namespace = {"name": f"aten.{name}", **parameters}
    return operator(type(name, (base,), namespace))  # pyright: ignore[reportArgumentType, reportReturnType]


def dialect() -> Dialect:
    return Dialect("aten", list(OPERATORS.values()), [ArgumentsAttr])


def tensor() -> Parameter[SSAValue]:
    return Parameter(Kind.TENSOR)


def optional_tensor() -> Parameter[SSAValue | None]:
    return Parameter(Kind.OPTIONAL_TENSOR, None)
