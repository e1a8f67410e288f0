"""The errors for a schedule that does not fit, as when it was edited or comes from a user."""

from collections.abc import Iterator
from contextlib import contextmanager

from ....dialects.kernel import TensorOp
from ....dialects.source import Source
from ....errors import CompileError


class ImpossibleSchedule(Exception):
    """A schedule does not fit its kernel or the target. The message says why, and what would."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ImpossibleSchedule(otherwise)


@contextmanager
def blaming(kernel: TensorOp) -> Iterator[None]:
    """Turns an impossible schedule into an error that names its kernel."""
    try:
        yield
    except ImpossibleSchedule as why:
        name = f" %{kernel.result.name_hint}" if kernel.result.name_hint else ""
        raise CompileError(
            f"The kernel{name} at {Source.of(kernel)} cannot be scheduled: {why}."
        ) from None
