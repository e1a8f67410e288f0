"""Brings the text of a stage in a dump of version 1 up to the present version.

Such a text does not say which stage it is, and its kernels have no schedules, which
select-schedules adds when it is compiled.
"""

import re
from pathlib import Path

from ...dialects.tensor import DType
from ...lowering.target.cpu import Target
from ..pipeline import PIPELINE

_RENAMED = {"kernel.attend": "kernel.attention", "found_sizes =": "data_sizes ="}
# Strings are matched too, so that a model's names in them stay as they are.
_OLD = re.compile(
    r'native\.dot "(?P<numbers>bf16|u8|i8)"|"(?:[^"\\\n]|\\.)*"'
    r"|(?<![%\w.])(?:kernel\.attend\b|found_sizes =)"
)


def upgraded(text: str, target: Target) -> str:
    """Rewrites old op and attribute names. Line numbers stay, and newer text is unchanged."""

    def new(match: re.Match[str]) -> str:
        if numbers := match["numbers"]:  # the instruction was chosen only for LLVM
            lhs = DType.bf16 if numbers == "bf16" else DType.i8
            return f'native.dot "{target.microkernels(lhs, DType[numbers])[0].name}"'
        return _RENAMED.get(match[0], match[0])

    return _OLD.sub(new, text)


def stage_in_name(path: Path) -> str | None:
    """The stage that a file is named after."""
    name = next((step.name for step in reversed(PIPELINE) if step.name in path.stem), None)
    return "use-winograd" if name == "pack-operands" else name  # which it came straight after
