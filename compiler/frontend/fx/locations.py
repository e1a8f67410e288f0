"""Finds the line of the user's code, and the submodule, behind each node."""

import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv, uninteresting_files
from torch.fx.proxy import TracerBase

from ....dialects.source import Source

_TORCH = f"{Path(torch.__file__).parent}/"
_FRONTEND = f"{Path(__file__).parents[1]}/"
_CALLED_BACK = tuple(
    _FRONTEND + x for x in ("decompositions/", "shapes/", "state/isolation.py", "state/memoised.py")
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TRACER = ("<string>", 1, "<lambda>")
_FRAME = re.compile(r'File "(.*)", line (\d+)')


@cache
def is_users(file: str) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not standard and not file.startswith((_TORCH, _FRONTEND, "<frozen", "<eval_with_key>"))


def _inside_the_model(frames: Iterable[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    """The user's frames and the layers' `forward`s, without those that led to the compiler."""
    inside: list[traceback.FrameSummary] = []
    for frame in frames:
        # The tracer enters the model through a lambda that it makes with `eval`.
        is_ours = frame.filename.startswith(_FRONTEND) and not frame.filename.startswith(
            _CALLED_BACK
        )
        if is_ours or (frame.filename, frame.lineno, frame.name) == _TRACER:
            inside = []
        elif is_users(frame.filename) or frame.name == "forward":
            inside.append(frame)
    return inside


@cache
def _called_back_files() -> list[str]:
    return [str(x) for x in Path(_FRONTEND).rglob("*.py") if str(x).startswith(_CALLED_BACK)]


@contextmanager
def full_stack_traces() -> Iterator[None]:
    """Export records only frames called `forward`, which loses functions and helpers."""
    # PyTorch blames a fixed size on the innermost frame outside of these.
    uninteresting_files().update(_called_back_files())
    original = TracerBase._filter_traceback_frames

    def keep(
        self: TracerBase, user_stack_summary: traceback.StackSummary
    ) -> traceback.StackSummary:
        return traceback.StackSummary.from_list(_inside_the_model(user_stack_summary))

    TracerBase._filter_traceback_frames = keep
    try:
        yield
    finally:
        TracerBase._filter_traceback_frames = original


def source_of(node: Node) -> Source:
    """The innermost line outside PyTorch. A plain nn.Sequential has none, and gets its layer's."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    file, line = ([("", 0)] + frames + [frame for frame in frames if is_users(frame[0])])[-1]
    return Source(file, int(line), module_of(node)[0], node.name)


def source_of_model(nodes: Iterable[Node]) -> Source:
    """The last line that the model's own `forward` runs, or else its last layer's."""
    traces = (_FRAME.findall(node.meta.get("stack_trace") or "") for node in nodes)
    frames = [[("", 0)], *filter(None, traces)][-1]
    file, line = next((frame for frame in frames if is_users(frame[0])), frames[-1])
    return Source(file, int(line))


def lend_sources(nodes: Iterable[Node], outer: Node | None = None) -> None:
    """Give a line to the nodes that come from generated code.

    In a branch that is the line of `outer`, its `torch.cond`. Elsewhere it is the last line run.
    """
    last = outer
    for node in nodes:
        source = source_of(node)
        if source.line and (outer is None or is_users(source.file)):
            last = node
        elif last is not None:
            node.meta |= {key: last.meta.get(key) for key in ("stack_trace", "nn_module_stack")}


def module_of(node: Node) -> tuple[str, str]:
    """The path and the class of the innermost submodule."""
    path, kind = [("", ""), *(node.meta.get("nn_module_stack") or {}).values()][-1]
    return path, str(kind)


def list_places(places: Sequence[str], most: int) -> str:
    more = f" and {len(places) - most} more" if len(places) > most else ""
    return ", ".join(places[:most]) + more


def user_line_of(error: BaseException) -> str | None:
    inside = _inside_the_model(traceback.extract_tb(error.__traceback__))
    frames = [
        frame for frame in inside or _where_sizes_were_fixed(error) if is_users(frame.filename)
    ]
    return Source(frames[-1].filename, frames[-1].lineno or 0).file_and_line if frames else None


def _where_sizes_were_fixed(error: BaseException | None) -> list[traceback.FrameSummary]:
    """Export complains of that only after tracing. Its table of sizes remembers the line."""
    while error is not None:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if isinstance(sizes := frame.f_locals.get("self"), ShapeEnv):
                fixed = (symbol for symbol, value in sizes.replacements.items() if value.is_number)
                places = [sizes.replacements_slocs[symbol].framework_loc for symbol in fixed]
                return [
                    place for place in places[::-1] if isinstance(place, traceback.FrameSummary)
                ]
        error = error.__context__
    return []
