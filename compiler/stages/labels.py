"""The label that names a dumped stage, at the end of its first line.

builtin.module {  // stage: fuse-rows
builtin.module {  // stage: my-pass after fuse-rows
"""

import re

_LABEL = re.compile(r"\{[ \t]*// stage: (?:\S+ after )?([\w-]+)[ \t\r]*$", re.MULTILINE)


def labelled(text: str, stage: str, reached: str) -> str:
    """Adds a stage's label to its text. `reached` is the last built-in stage that has run."""
    label = stage if stage == reached else f"{stage} after {reached}"
    return text.replace("\n", f"  // stage: {label}\n", 1)


def stage_reached(text: str) -> str | None:
    """The last of the pipeline's own stages that has run, if the text says so."""
    return match[1] if (match := _LABEL.search(text)) else None


def without_label(line: str) -> str:
    return _LABEL.sub("{", line)
