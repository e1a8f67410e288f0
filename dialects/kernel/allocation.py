"""The memory plan's entry for one tensor: `arena[batch * 256]` or `output[0]`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias, cast, get_args

from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from ..index import Expr
from ..syntax import parse_expr

Space: TypeAlias = Literal["arena", "output", "input", "state"]


@dataclass(frozen=True)
class Allocation:
    """Where a tensor is stored: at a byte offset in the arena, or in output, input or state n."""

    space: Space
    position: Expr

    def __str__(self) -> str:
        return f"{self.space}[{self.position}]"

    @staticmethod
    def parse(parser: AttrParser) -> Allocation:
        space = cast(Space, parser.parse_keyword_in(get_args(Space)))
        with parser.in_square_brackets():
            return Allocation(space, parse_expr(parser))


@irdl_attr_definition
class AllocationAttr(Data[Allocation]):
    name = "kernel.allocation"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Allocation:
        with parser.in_angle_brackets():
            return Allocation.parse(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")
