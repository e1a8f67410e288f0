"""Tables and names for a terminal."""

from collections.abc import Sequence


def printable(text: str) -> str:
    """A name from the model must not move the cursor, or start a line of its own."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """`alignments` has a `<` or a `>` for each column."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in cells)
