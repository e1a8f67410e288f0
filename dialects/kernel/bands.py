"""The kernel that runs other kernels, on one band of an image after another."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Self

from xdsl.irdl import irdl_op_definition
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from ..tensor import parse_tensor_type
from .indexing import IndexOp
from .kernels import MapOp, TensorOp
from .loops import parse_axes, parse_body


@irdl_op_definition
class BandsOp(TensorOp):
    """A tensor that is made of bands. The body holds maps, which may use this kernel's axes.

    It yields the row-major position of a band's first element, and its last map, which is the band:
    a box within the tensor. The bands cover the tensor, and agree where they overlap.
    """

    name = "kernel.bands"
    YIELDS: ClassVar[Sequence[int]] = (2,)

    @property
    def steps(self) -> list[MapOp]:
        return [op for op in self.block.ops if isinstance(op, MapOp)]

    def verify_body(self) -> None:
        start, band = (value.owner for value in self.yielded)
        if not isinstance(start, IndexOp) or self.steps[-1:] != [band]:
            raise VerifyException("kernel.bands yields a kernel.index and its last map")
        part, whole = self.steps[-1].result.type, self.result.type
        if (part.dtype, part.rank) != (whole.dtype, whole.rank):
            raise VerifyException(f"the band is no part of a {whole.text}")
        if any(step.result.type.elements.constant is None for step in self.steps):
            raise VerifyException("the maps in kernel.bands have constant extents")

    def print_clauses(self, printer: Printer) -> None:
        printer.print_string(f" -> {self.result.type.text}")
        self.print_decisions(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        axes, extents = parse_axes(parser)
        parser.parse_punctuation("->")
        type, decisions = parse_tensor_type(parser), cls.parse_decisions(parser)
        return cls.over(extents, parse_body(parser, axes), [type], **decisions)
