"""How a command ends: with a message and a status, and never with a traceback for bad input."""

import os
import sys
from collections.abc import Callable

from ...errors import Error

# What a shell reports for a process that the signal has ended.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def status_of(program: str, work: Callable[[], int | None]) -> int:
    try:
        status = work() or 0
        sys.stdout.flush()
        return status
    except Error as error:
        return complain(program, error)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:  # as after `| head`. Python would flush once more when it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE


def complain(program: str, error: Error) -> int:
    print(f"{program}: {error}", file=sys.stderr)
    return 1
