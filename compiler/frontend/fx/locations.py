"""Finds the line of the user's code, and the submodule, behind each node."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, lru_cache
from pathlib import Path
from types import FrameType

import torch
from torch.fx import Node

from ....dialects.source import Source
from ..torch_compat import stack_traces_from

_TORCH = f"{Path(torch.__file__).parent}/"
_FRONTEND = f"{Path(__file__).parents[1]}/"
# These run inside a trace. Any other frame of the frontend has led to the trace.
_CALLED_BACK = tuple(
    _FRONTEND + x
    for x in (
        *("decompositions/", "shapes/", "state/memoised.py", "torch_compat.py", "fx/"),
        *("capture/equal_calls.py", "capture/faithful.py", "capture/subclasses.py"),
    )
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_TRACER = "<string>", "<lambda>"
_BLAMED = "stepwell_source"
_FRAME = re.compile(r'File "(.*)", line (\d+)')


@cache
def is_users(file: str) -> bool:
    standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not standard and not file.startswith((_TORCH, _FRONTEND, "<frozen", "<eval_with_key>"))


def _inside_the_model(frames: Iterable[tuple[FrameType, int]]) -> Iterator[tuple[str, int]]:
    """The user's frames and the layers' `forward`s, from the innermost up to the compiler's."""
    for frame, line in frames:
        if (is_shown := _is_shown(frame.f_code.co_filename, frame.f_code.co_name)) is None:
            return
        if is_shown:
            yield frame.f_code.co_filename, line


@cache
def _is_shown(file: str, function: str) -> bool | None:
    # The tracer enters the model through a lambda that it makes with `eval`.
    is_ours = file.startswith(_FRONTEND) and not file.startswith(_CALLED_BACK)
    return (
        None if is_ours or (file, function) == _TRACER else is_users(file) or function == "forward"
    )


def full_stack_traces() -> AbstractContextManager[None]:
    def describe() -> str:
        frames = list(_inside_the_model(traceback.walk_stack(sys._getframe())))
        return "\n".join(f'File "{file}", line {line}' for file, line in reversed(frames))

    return stack_traces_from(describe)


def source_of(node: Node) -> Source:
    """The node's innermost source line outside PyTorch.

    A plain nn.Sequential has none, and gets the line of its layer.
    """
    return Source(*_innermost(node.meta.get("stack_trace") or ""), module_of(node)[0], node.name)


@lru_cache(1024)
def _innermost(trace: str) -> tuple[str, int]:
    frames = _FRAME.findall(trace)
    file, line = ([("", 0)] + frames + [frame for frame in frames if is_users(frame[0])])[-1]
    return file, int(line)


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
    frames = _inside_the_model(reversed(list(traceback.walk_tb(error.__traceback__))))
    sources = (Source(file, line) for file, line in frames if is_users(file))
    source = next(sources, None) or vars(error).get(_BLAMED)
    return source and source.file_and_line


def blame(error: BaseException, source: Source | None) -> None:
    """Attaches a source line to an error that is raised after the line that caused it has run."""
    vars(error)[_BLAMED] = source
