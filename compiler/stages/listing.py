"""Prints a module, and remembers which op each line belongs to."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import StringIO
from typing import cast

from xdsl.dialects.builtin import UNKNOWN_LOC, LocationAttr, ModuleOp
from xdsl.ir import Operation
from xdsl.printer import Printer


@dataclass(frozen=True)
class Listing:
    text: str
    locations: Sequence[LocationAttr] = ()
    """The location of each line. They stay out of the text, which they would make hard to read."""
    op_counts: Mapping[str, int] = field(default_factory=dict)

    @staticmethod
    def of(module: ModuleOp) -> "Listing":
        lines, spans = spans_around(module)
        locations = [UNKNOWN_LOC] * len(lines)
        for op, (first, last) in reversed(spans.items()):  # the outermost ops first
            locations[first : last + 1] = [op.location] * (last + 1 - first)
        counts = Counter(op.name for op in spans if op is not module)
        return Listing("\n".join(lines) + "\n", locations, counts)


def print_module(module: ModuleOp) -> str:
    return Listing.of(module).text


def spans_around(op: Operation) -> tuple[list[str], dict[Operation, tuple[int, int]]]:
    """Prints the module around `op`. Returns its lines, and each op's first and last line."""
    text = StringIO()
    printer = _LinePrinter(text)
    printer.print_op(cast(Operation, op.get_toplevel_object()))
    return text.getvalue().split("\n"), printer.spans


def first_line_of(op: Operation) -> str:
    lines, spans = spans_around(op)
    return lines[spans[op][0]].strip().removesuffix(" {")


class _LinePrinter(Printer):
    def __init__(self, stream: StringIO) -> None:
        super().__init__(stream)
        self.spans: dict[Operation, tuple[int, int]] = {}

    def print_op(self, op: Operation) -> None:
        first = self._current_line
        super().print_op(op)
        self.spans[op] = first, self._current_line
