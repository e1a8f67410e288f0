"""Reads the text of a stage. Whatever is wrong with it is an error with a line and a column."""

import re
from bisect import bisect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, ModuleOp, StringAttr, UnknownLoc
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.utils.mlir_lexer import MLIRTokenKind

from ...dialects.source import inherit
from ...errors import CompileError
from ...lowering.compilation import Compilation
from .dump import Dump
from .labels import stage_reached
from .listing import Listing
from .migrations import upgraded
from .wellformed import Malformed, check_module

# Parsing, verifying and printing all recurse, and Python's stack must hold that.
MOST_NESTING = 64
_WIDEST_QUOTE = 400
_BRACKETS = re.compile(r'"(?:[^"\\\n]|\\.)*"?|//.*|(?P<opens>[(\[{])|(?P<closes>[)\]}])')


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise CompileError(f"Cannot read {path}: {error.strerror}.") from error


def parse_listing(listing: Listing) -> ModuleOp:
    """Parses a listing back into a module, and restores the locations of its ops."""
    text = Text(listing.text, "stage")
    module = text.parse(Compilation())
    for op, (line, _) in text.places():
        op.location = listing.locations[line - 1]
    inherit(module, module.location)
    return module


class Text:
    """The text of IR that a person may have written: a file, or the part after `lines_before`."""

    def __init__(self, content: str | bytes, name: str, lines_before: int = 0) -> None:
        self._name, self._lines_before = name, lines_before
        self._starts: dict[Operation, int] = {}
        try:
            self._content = content if isinstance(content, str) else content.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = lines_before + 1 + error.object.count(b"\n", 0, error.start)
            column = error.start - error.object.rfind(b"\n", 0, error.start)
            raise CompileError(
                f"{name}:{line}:{column}: this is not UTF-8 text. Save the file as UTF-8."
            ) from None
        self.stage = stage_reached(self._content)

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self._content))]

    def read(self, compilation: Compilation, dump: Dump | None) -> ModuleOp:
        """Parses and checks the text. An op with no source in the dump is located in the text."""
        known = dump.sources_of(self._content.split("\n")) if dump else {}
        if self.stage is None:
            self._content = upgraded(self._content, compilation.target)
        self._check_nesting()
        module = self.parse(compilation)
        for op, (line, column) in self.places():
            if isinstance(op.location, UnknownLoc):
                op.location = known.get(line - self._lines_before - 1) or FileLineColLoc(
                    StringAttr(self._name), IntAttr(line), IntAttr(column)
                )
        inherit(module, module.location)
        with self.pointing_at_faults():
            check_module(module)
        return module

    def parse(self, context: Context) -> ModuleOp:
        try:
            return _Parser(context, self._content, self._starts).parse_module()
        except ParseError as error:
            if not self._content.strip():
                raise CompileError(
                    f"{self._name}:{self._lines_before + 1}:1: this is empty."
                ) from None
            is_fragment = error.msg.startswith(" ")  # such as " in block definition"
            raise self._error(
                error.span.start, "unexpected text" * is_fragment + error.msg
            ) from None

    def places(self) -> Iterator[tuple[Operation, tuple[int, int]]]:
        return ((op, self._place(start)) for op, start in self._starts.items())

    @contextmanager
    def pointing_at_faults(self) -> Iterator[None]:
        try:
            yield
        except Malformed as fault:
            op = fault.op
            while op is not None and op not in self._starts:  # an implicit one has no text
                op = op.parent_op()
            raise self._error(0 if op is None else self._starts[op], fault.why) from None

    def _check_nesting(self) -> None:
        depth = 0
        for token in _BRACKETS.finditer(self._content):
            depth += bool(token["opens"]) - bool(token["closes"])
            if depth > MOST_NESTING:
                why = f"this is nested too deeply; the limit is {MOST_NESTING} brackets"
                raise self._error(token.start(), why)

    def _place(self, position: int) -> tuple[int, int]:
        line = bisect(self._line_starts, position)
        return self._lines_before + line, position - self._line_starts[line - 1] + 1

    def _error(self, position: int, why: str) -> CompileError:
        line, column = self._place(position)
        hidden = max(column - _WIDEST_QUOTE // 2, 0) if column > _WIDEST_QUOTE else 0
        quoted = self._content[position - column + 1 + hidden :].partition("\n")[0][:_WIDEST_QUOTE]
        shown = "".join(c if c.isprintable() else " " for c in quoted).rstrip()
        return CompileError(
            f"{self._name}:{line}:{column}: {why}\n{shown}\n{'^':>{column - hidden}}"
        )


class _Parser(Parser):
    def __init__(self, context: Context, text: str, starts: dict[Operation, int]) -> None:
        super().__init__(context, text)
        self._starts = starts

    def parse_operation(self) -> Operation:
        span = self._current_token.span
        try:
            op = super().parse_operation()
        except ParseError:
            raise
        except RecursionError:
            raise ParseError(span, "this is nested too deeply") from None
        except Exception as error:  # from an op's constructor, which knows no position
            why = str(error) if isinstance(error, VerifyException) else "this op is malformed"
            raise ParseError(span, why) from error
        self._starts[op] = span.start
        return op

    def parse_optional_str_literal(self) -> str | None:
        """Also accepts non-ASCII strings: xDSL prints them as escapes, and lexes those as bytes."""
        if self._current_token.kind is MLIRTokenKind.BYTES_LIT:
            return self.parse_bytes_literal().decode()
        return super().parse_optional_str_literal()
