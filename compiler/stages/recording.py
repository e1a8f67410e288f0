"""The program after each pass."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from .listing import Listing


@dataclass
class Stage:
    name: str
    summary: str
    seconds: float
    """The time that it took to make this stage from the one before."""
    make: Callable[[], Listing]

    @cached_property
    def listing(self) -> Listing:
        return self.make()


class Stages(Mapping[str, str]):
    """Stage name -> text, in order."""

    def __init__(self, stages: Mapping[str, Stage]) -> None:
        self._stages = stages

    def __getitem__(self, name: str) -> str:
        return self._stages[name].listing.text

    def __contains__(self, name: object) -> bool:
        return name in self._stages  # without making a late stage

    def __iter__(self) -> Iterator[str]:
        return iter(self._stages)

    def __len__(self) -> int:
        return len(self._stages)

    def __repr__(self) -> str:
        return f"<stages: {', '.join(self)}>"


class Changes:
    """Detects whether a module has changed. Most passes change nothing, and printing costs more."""

    def __init__(self) -> None:
        self._contents: list[object] = []

    def since_last_time(self, module: ModuleOp) -> bool:
        before, self._contents = self._contents, _contents_of(module)
        return self._contents != before


def _contents_of(module: ModuleOp) -> list[object]:
    """A snapshot of all that a module's listing shows. Ops and values compare by identity."""
    contents: list[object] = []
    for op in module.walk():
        contents += op, op.parent, op.location, *op.operands
        contents += *op.properties.items(), *op.attributes.items()
        for value in (*op.results, *(x for r in op.regions for b in r.blocks for x in b.args)):
            contents += value.type, value.name_hint
    return contents


class Recorder:
    """Collects the stages, and passes each to `on_stage` as soon as it exists."""

    def __init__(self) -> None:
        self.on_stage: Callable[[Stage], None] = lambda stage: None
        self.stages: dict[str, Stage] = {}
        self._changes, self._listing = Changes(), Listing("")
        self.restart_clock()

    def restart_clock(self) -> None:
        self._last_time = time.perf_counter()

    def record_module(self, name: str, summary: str, module: ModuleOp) -> None:
        if self._changes.since_last_time(module):
            self._listing = Listing.of(module)
        listing = self._listing
        self.record(name, summary, lambda: listing)

    def record(self, name: str, summary: str, make: Callable[[], Listing]) -> None:
        """Records a stage. `make` is called only when somebody reads its listing."""
        self.stages[name] = Stage(name, summary, time.perf_counter() - self._last_time, make)
        self.on_stage(self.stages[name])
        self.restart_clock()
