"""Pieces of syntax that the dialects share: index expressions and names."""

import re
from collections.abc import Callable, Container, Sequence
from itertools import count

from xdsl.ir import Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer

from .index import VERBATIM, Expr, Shape, Var, size

RESERVED_WORDS = frozenset({"none", "true", "false", "inf", "nan", *VERBATIM})


def identifier(text: str) -> str:
    """The nearest name to `text` that can follow a `%` and that the parser reads back as it is."""
    # The printer tells equal names apart by a numeric suffix, `_1`, which the parser strips.
    name = re.sub(r"_+(?=\d+$)", ".", re.sub(r"[^A-Za-z0-9_.]+", "_", text.removesuffix("]")))
    return name if re.match(r"[A-Za-z_]", name) else f"v{name}"


def short_name(operator: str) -> str:
    """An operator's short name, such as `batch_norm` for `_native_batch_norm_legit_no_training`."""
    return operator.lstrip("_").removeprefix("native_").partition("_legit")[0]


def size_name(text: str) -> str:
    """The nearest name to `text` that can stand in a shape."""
    name = re.sub(r"[^A-Za-z0-9_]", "_", text)
    return name if name.isidentifier() and name not in RESERVED_WORDS else f"_{name}"


def data_size_name(text: str, taken: Container[str]) -> str:
    """A name like `?text` for a data-dependent size, which is not in `taken`."""
    names = (f"?{size_name(text)}{number if number > 1 else ''}" for number in count(1))
    return next(name for name in names if name not in taken)


def parse_text(parser: AttrParser) -> str:
    """Parse a string literal. xDSL's lexer reads one with escaped UTF-8 as a bytes literal."""
    text = parser.parse_optional_str_literal()
    return parser.parse_bytes_literal().decode() if text is None else text


def parse_optional_value(parser: Parser) -> SSAValue | None:
    """Parse an optional `%value`. It must be defined already, so its type need not be repeated."""
    if (operand := parser.parse_optional_unresolved_operand()) is None:
        return None
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error("this value is used before it is defined", operand.span)
    return values[operand.index]


def parse_value(parser: Parser) -> SSAValue:
    return parser.expect(lambda: parse_optional_value(parser), "expected a %value")


def parse_values(parser: Parser) -> list[SSAValue]:
    values = parser.parse_optional_undelimited_comma_separated_list(
        lambda: parse_optional_value(parser), lambda: parse_value(parser)
    )
    return list(values or ())


def parse_size_name(parser: AttrParser) -> str:
    mark = parser.parse_optional_punctuation("?") or ""
    return mark + parser.parse_identifier(context_msg=" in an index expression")


def parse_expr(
    parser: AttrParser,
    parse_axis: Callable[[], Expr | None] = lambda: None,
    negated: bool = False,
) -> Expr:
    """Parse an index expression, such as `batch * 2 + div(seq, 4) - 1`.

    `negated` says that a leading minus was read already.
    """

    def factor() -> Expr:
        if (
            number := parser.parse_optional_integer(allow_boolean=False, allow_negative=False)
        ) is not None:
            return Expr.of(number)
        if (axis := parse_axis()) is not None:
            return axis
        name = parse_size_name(parser)
        if name not in VERBATIM:
            return size(name)
        with parser.in_parens():
            lhs = parse_expr(parser, parse_axis)
            parser.parse_punctuation(",")
            return VERBATIM[name](lhs, parse_expr(parser, parse_axis))

    def term() -> Expr:
        result = factor()
        while parser.parse_optional_punctuation("*"):
            result *= factor()
        return result

    total = -term() if negated or parser.parse_optional_punctuation("-") else term()
    while sign := parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-"):
        total += term() if sign == "+" else -term()
    return total


def parse_shape(parser: AttrParser) -> Shape:
    return tuple(
        parser.parse_comma_separated_list(parser.Delimiter.SQUARE, lambda: parse_expr(parser))
    )


def format_shape(shape: Sequence[Expr]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def slot(position: int) -> Var:
    """The placeholder variable, in a stored expression, for the index operand at `position`."""
    return Var(f"operand{position}.")


def with_value_names(printer: Printer, expr: Expr, operands: Sequence[SSAValue]) -> Expr:
    # Terms are ordered by the printed names, so that the text does not depend on operand order.
    names = printer._ssa_values
    return expr.rename({slot(n): Var(f"%{names.get(v, n)}") for n, v in enumerate(operands)})


class AxisReader:
    """Reads the `%values` in index expressions, and collects them as operands."""

    def __init__(self, parser: Parser) -> None:
        self.parser = parser
        self.values: dict[Var, SSAValue] = {}

    def expr(self) -> Expr:
        return parse_expr(self.parser, self._axis)

    def _axis(self) -> Expr | None:
        if (value := parse_optional_value(self.parser)) is None:
            return None
        known = (variable for variable, seen in self.values.items() if seen is value)
        variable = next(known, slot(len(self.values)))
        self.values[variable] = value
        return Expr.of(variable)


@irdl_attr_definition
class ExprsAttr(Data[Shape]):
    """A list of index expressions."""

    name = "graph.exprs"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Shape:
        with parser.in_angle_brackets():
            return parse_shape(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_shape(self.data)}>")
