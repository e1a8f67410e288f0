"""The text of the program after each pass."""

import re
from collections.abc import Callable, Iterator, Mapping
from io import StringIO
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.printer import Printer

from ..errors import CompileError

_SUFFIXES = {"llvm": "ll", "asm": "s"}
_STAGE_FILE = re.compile(r"\d\d-([a-z-]+)\.(mlir|ll|s)")


def print_module(module: ModuleOp) -> str:
    text = StringIO()
    Printer(text).print_op(module)
    return text.getvalue() + "\n"


def _contents_of(module: ModuleOp) -> list[object]:
    """All that the text shows. Ops and values compare by identity."""
    contents: list[object] = []
    for op in module.walk():
        contents += op, op.parent, op.location, *op.operands
        contents += *op.properties.items(), *op.attributes.items()
        for value in (*op.results, *(x for r in op.regions for b in r.blocks for x in b.args)):
            contents += value.type, value.name_hint
    return contents


class Stages(Mapping[str, str]):
    """Stage name -> text, in order."""

    def __init__(self, texts: dict[str, str | Callable[[], str]]) -> None:
        self._texts = texts

    def __getitem__(self, name: str) -> str:
        text = self._texts[name]
        if not isinstance(text, str):
            text = self._texts[name] = text()
        return text

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def __repr__(self) -> str:
        return f"<stages: {', '.join(self)}>"


class Recorder:
    """Fills a `Stages`, and with a folder, writes each stage there as soon as it exists."""

    def __init__(self, folder: Path | None, possible: list[str]) -> None:
        self._folder = folder
        self._possible = possible
        self._texts: dict[str, str | Callable[[], str]] = {}
        self.stages = Stages(self._texts)
        self._contents: list[object] = []
        self._printed = ""

    def record_module(self, name: str, module: ModuleOp) -> None:
        """Most passes leave most models alone, and comparing is far cheaper than printing."""
        if (contents := _contents_of(module)) != self._contents:
            self._contents, self._printed = contents, print_module(module)
        self.record(name, self._printed)

    def record(self, name: str, text: str | Callable[[], str]) -> None:
        """A callable is put off until somebody reads its stage."""
        self._texts[name] = text
        if self._folder is None:
            return
        try:
            if len(self._texts) == 1:
                self._clear(self._folder)
            file = f"{len(self._texts) - 1:02}-{name}.{_SUFFIXES.get(name, 'mlir')}"
            (self._folder / file).write_text(self.stages[name])
        except OSError as error:
            raise CompileError(
                f"Cannot write the stages to {self._folder}: {error.strerror}.\n"
                "Give `dump` a folder that can be written."
            ) from error

    def _clear(self, folder: Path) -> None:
        """An earlier dump may have numbered its stages differently. Other files are left alone."""
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            if (match := _STAGE_FILE.fullmatch(path.name)) and match[1] in self._possible:
                path.unlink()
