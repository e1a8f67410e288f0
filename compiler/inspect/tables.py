"""Tables and names for a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """Escapes control characters, so a model's names cannot move the cursor or start a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Formats rows as aligned columns. `alignments` has a `<` or a `>` for each column."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)
