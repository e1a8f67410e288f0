"""Where an op came from in the model. It is kept in the op's xDSL location."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import PurePath

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, NameLoc, StringAttr
from xdsl.ir import Operation


@dataclass(frozen=True)
class Source:
    file: str = ""
    line: int = 0
    module: str = ""
    """The path of the submodule, such as `encoder.layer.0`."""

    @staticmethod
    def of(op: Operation) -> Source:
        match op.location:
            case NameLoc(desc=module, location=FileLineColLoc(filename=file, line=line)):
                return Source(file.data, line.data, module.data)
        return Source()

    @property
    def location(self) -> LocationAttr:
        position = FileLineColLoc(StringAttr(self.file), IntAttr(self.line), IntAttr(0))
        return NameLoc(StringAttr(self.module), position)

    @property
    def file_and_line(self) -> str:
        return f"{PurePath(self.file).name or '<unknown>'}:{self.line}"

    def __str__(self) -> str:
        return self.file_and_line + (f" (in {self.module})" if self.module else "")
