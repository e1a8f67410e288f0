"""What every `aten` op shares: it is a call, with PyTorch's own parameter names.

    %y = aten.add %x, 1.5, alpha = 2 : f32[batch, 8]

Parameters that can hold tensors are written first, by position. The others follow by name, and
are left out where they have their default.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache
from typing import Any, Generic, Self, TypeAlias, TypeVar

from xdsl.ir import Data, OpResult, SSAValue
from xdsl.irdl import (
    IRDLOperation,
    irdl_attr_definition,
    prop_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from ..index import Expr
from ..syntax import parse_expr, parse_optional_value, parse_text
from ..tensor import TensorType, parse_tensor_types

T = TypeVar("T")
Number: TypeAlias = bool | int | float | Expr
REQUIRED: Any = object()


class Kind(Enum):
    """The kind of argument that a parameter accepts. The enum's value is its error text."""

    TENSOR = "a tensor"
    OPTIONAL_TENSOR = "a tensor or none"
    OPERAND = "a tensor, a number or none"
    TENSORS = "a list of tensors"
    LITERAL = "a value known at compile time"

    def accepts(self, value: object) -> bool:
        match self:
            case Kind.TENSOR:
                return isinstance(value, SSAValue)
            case Kind.OPTIONAL_TENSOR:
                return isinstance(value, SSAValue | None)
            case Kind.OPERAND:
                return isinstance(value, SSAValue | Number | None)
            case Kind.TENSORS:
                return isinstance(value, tuple) and all(map(Kind.OPTIONAL_TENSOR.accepts, value))
            case Kind.LITERAL if isinstance(value, tuple):
                return all(map(self.accepts, value))
            case Kind.LITERAL:
                return isinstance(value, Number | str | None)


class Parameter(property, Generic[T]):
    """Declares a parameter in the body of an op class, and reads its argument from an op."""

    def __init__(self, kind: Kind, default: Any = REQUIRED) -> None:
        self.kind = kind
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, op: Any, owner: type | None = None) -> T:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self if op is None else op.arguments[self.name]  # pyright: ignore[reportReturnType]


@dataclass(frozen=True)
class _Operand:
    """A placeholder, among an op's stored arguments, for the operand at `position`."""

    position: int


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map_leaves(item, function) for item in value)
    return function(value)


@dataclass(frozen=True, eq=False)
class _Arguments:
    """An op's stored arguments. They compare by `repr`, to tell 1, 1.0 and True apart, and ±0.0."""

    values: tuple[Any, ...]

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


@irdl_attr_definition
class ArgumentsAttr(Data[_Arguments]):
    name = "aten.arguments"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> _Arguments:
        def operand() -> _Operand | None:
            marked = parser.parse_optional_punctuation("*")
            return _Operand(parser.parse_integer()) if marked else None

        with parser.in_angle_brackets():
            return _Arguments(_parse_value(parser, operand))

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            _print_value(printer, self.data.values)


class AtenOp(IRDLOperation):
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    call = prop_def(ArgumentsAttr)
    traits = traits_def(Pure())

    @classmethod
    @cache
    def parameters(cls) -> Mapping[str, Parameter[Any]]:
        members = (member for base in reversed(cls.__mro__) for member in vars(base).items())
        return {name: member for name, member in members if isinstance(member, Parameter)}

    def __init__(self, types: TensorType | Sequence[TensorType], /, **arguments: Any) -> None:
        operands: list[SSAValue] = []

        def store(value: Any) -> Any:
            if isinstance(value, SSAValue):
                operands.append(value)
                return _Operand(len(operands) - 1)
            return (
                value.constant if isinstance(value, Expr) and value.constant is not None else value
            )

        if unknown := arguments.keys() - self.parameters().keys():
            raise VerifyException(f"{self.name} has no parameter {', '.join(sorted(unknown))}")
        values = [arguments.get(name, p.default) for name, p in self.parameters().items()]
        call = ArgumentsAttr(_Arguments(map_leaves(values, store)))
        results = [types] if isinstance(types, TensorType) else types
        super().__init__(operands=[operands], result_types=[results], properties={"call": call})

    @property
    def arguments(self) -> dict[str, Any]:
        def load(value: Any) -> Any:
            return self.operands[value.position] if isinstance(value, _Operand) else value

        return dict(zip(self.parameters(), map_leaves(self.call.data.values, load), strict=True))

    @property
    def result(self) -> OpResult[TensorType]:
        return self.outputs[0]

    def verify_(self) -> None:
        if not self.outputs:
            raise VerifyException(f"{self.name} needs a result")
        for name, value in self.arguments.items():
            if not (kind := self.parameters()[name].kind).accepts(value):
                raise VerifyException(f"{name} of {self.name} must be {kind.value}")
        self.verify_types()

    def verify_types(self) -> None:
        """Check the shapes and dtypes, once the arguments are known to be of the right kinds."""

    @classmethod
    def _positional(cls) -> list[str]:
        return [name for name, p in cls.parameters().items() if p.kind is not Kind.LITERAL]

    def print(self, printer: Printer) -> None:
        arguments, positional = self.arguments, self._positional()
        given = [n for n, p in self.parameters().items() if not _same(arguments[n], p.default)]
        named = [name for name in given if name not in positional]
        while positional and positional[-1] not in given:
            positional.pop()
        for position, name in enumerate(positional + named):
            printer.print_string((", " if position else " ") + (f"{name} = " * (name in named)))
            _print_value(printer, arguments[name])
        printer.print_string(" : " + ", ".join(output.type.text for output in self.outputs))

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        arguments: dict[str, Any] = {}
        positional = cls._positional()
        named = [name for name in cls.parameters() if name not in positional]
        while not parser.parse_optional_punctuation(":"):
            if arguments:
                parser.parse_punctuation(",")
            start = parser.pos
            name = parser.parse_optional_keyword_in(named)
            if name is None or not parser.parse_optional_punctuation("="):
                parser._resume_from(start)  # a size may share its name with a parameter
                if not positional:
                    parser.raise_error(f"{cls.name} takes no further operand")
                name = positional.pop(0)
            arguments[name] = _parse_value(parser, lambda: parse_optional_value(parser))
        types = parse_tensor_types(parser)
        return cls(types, **arguments)


def _same(a: object, b: object) -> bool:
    return type(a) is type(b) and a == b


_WORDS: dict[str, Any] = {"none": None, "true": True, "false": False, "nan": math.nan}


def _print_value(printer: Printer, value: Any) -> None:
    match value:
        case SSAValue():
            printer.print_ssa_value(value)
        case _Operand(position):
            printer.print_string(f"*{position}")
        case tuple():
            with printer.in_square_brackets():
                printer.print_list(value, lambda item: _print_value(printer, item))
        case str():
            printer.print_string_literal(value)
        case None | bool():
            printer.print_string(str(value).lower())
        case float() if "." not in repr(value):
            printer.print_string(repr(value).replace("e", ".0e"))  # the lexer needs the point
        case _:
            printer.print_string(str(value))


def _parse_value(parser: AttrParser, parse_operand: Callable[[], object | None]) -> Any:
    if (operand := parse_operand()) is not None:
        return operand
    items = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: _parse_value(parser, parse_operand)
    )
    if items is not None:
        return tuple(items)
    token = parser._current_token
    if token.text.startswith('"'):
        return parse_text(parser)
    if word := parser.parse_optional_keyword_in(list(_WORDS)):
        return _WORDS[word]
    negated = parser.parse_optional_punctuation("-") is not None
    number = math.inf if parser.parse_optional_keyword("inf") else parser.parse_optional_float()
    if number is not None:
        return -number if negated else number
    expr = parse_expr(parser, negated=negated)
    return expr if expr.constant is None else expr.constant
