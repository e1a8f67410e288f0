"""The attribute that says how a kernel becomes loops.

schedule contraction(microkernel = "fma.f32", tile = [4, 24], block = [64, 24, 384], ...)
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ..syntax import parse_text

Value: TypeAlias = int | str | tuple[int, ...]


@dataclass(frozen=True)
class ScheduleCall:
    """The name of a schedule and its parameters. What they mean is up to that schedule."""

    name: str
    parameters: tuple[tuple[str, Value], ...]

    def print(self, printer: Printer) -> None:
        def print_parameter(parameter: tuple[str, Value]) -> None:
            name, value = parameter
            printer.print_string(f"{name} = ")
            if isinstance(value, str):
                printer.print_string_literal(value)
            else:
                printer.print_string(str(list(value) if isinstance(value, tuple) else value))

        printer.print_string(self.name)
        with printer.in_parens():
            printer.print_list(self.parameters, print_parameter)

    @staticmethod
    def parse(parser: AttrParser) -> ScheduleCall:
        def number() -> int:
            return parser.parse_integer(allow_boolean=False)

        def parameter() -> tuple[str, Value]:
            name = parser.parse_identifier()
            parser.parse_punctuation("=")
            if (single := parser.parse_optional_integer(allow_boolean=False)) is not None:
                return name, single
            several = parser.parse_optional_comma_separated_list(parser.Delimiter.SQUARE, number)
            return name, parse_text(parser) if several is None else tuple(several)

        name = parser.parse_identifier()
        parameters = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parameter)
        if len(dict(parameters)) < len(parameters):
            parser.raise_error("a parameter of this schedule is given twice")
        return ScheduleCall(name, tuple(parameters))


@irdl_attr_definition
class ScheduleAttr(Data[ScheduleCall]):
    name = "kernel.schedule"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> ScheduleCall:
        with parser.in_angle_brackets():
            return ScheduleCall.parse(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            self.data.print(printer)
