"""Where an op came from in the model. It is kept in the op's xDSL location.

    loc("encoder.fc"("addmm_2"("model.py":12:0)))

An op that has taken others in has a `fused` location, with its own first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath

from xdsl.dialects.builtin import (
    ArrayAttr,
    FileLineColLoc,
    FusedLoc,
    IntAttr,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Attribute, Operation


@dataclass(frozen=True)
class Source:
    file: str = ""
    line: int = 0
    module: str = ""
    """The path of the submodule, such as `encoder.layer.0`."""
    node: str = ""
    """The name in the exported graph, which tells the operators of one line apart."""

    @staticmethod
    def of(op: Operation) -> Source:
        return next(sources_in(op.location), Source())

    @property
    def location(self) -> LocationAttr:
        position = FileLineColLoc(StringAttr(self.file), IntAttr(self.line), IntAttr(0))
        return NameLoc(StringAttr(self.module), NameLoc(StringAttr(self.node), position))

    @property
    def file_and_line(self) -> str:
        return f"{PurePath(self.file).name or '<unknown>'}:{self.line}"

    def __str__(self) -> str:
        return self.file_and_line + (f" (in {self.module})" if self.module else "")


def sources_in(location: Attribute) -> Iterator[Source]:
    match location:
        case FileLineColLoc(filename=file, line=line):
            yield Source(file.data, line.data)
        case NameLoc(desc=name, location=inner):
            for source in sources_in(inner):
                node = inner.desc.data if isinstance(inner, NameLoc) else ""
                yield replace(source, module=name.data, node=node)
        case FusedLoc(locations=ArrayAttr(data=parts)):
            for part in parts:
                yield from sources_in(part)


def sources_within(op: Operation) -> list[Source]:
    """The distinct sources of `op` and of the ops in its body, its own first."""
    locations = dict.fromkeys(inner.location for inner in op.walk())
    return list(dict.fromkeys(source for x in locations for source in sources_in(x)))


def location_of(sources: Iterable[Source]) -> LocationAttr:
    parts = tuple(source.location for source in dict.fromkeys(sources))
    return FusedLoc(parts, NoneAttr()) if len(parts) > 1 else next(iter(parts), UnknownLoc())


def fused(*ops: Operation) -> LocationAttr:
    """The fused location for an op that replaces all of `ops`."""
    return location_of(source for op in ops for source in sources_within(op))


def inherit(op: Operation, location: LocationAttr) -> None:
    """Give `op` this location if it has none, and likewise give its own to the ops inside it."""
    if isinstance(op.location, UnknownLoc):
        op.location = location
    for inner in (inner for region in op.regions for block in region.blocks for inner in block.ops):
        inherit(inner, op.location)
