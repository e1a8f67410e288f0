"""The built-in schedules, and the way to add one."""

from inspect import isabstract, isclass
from typing import TypeVar

from ....errors import CompileError
from .attention.blockwise import Attention
from .attention.decode import DecodeAttention
from .bands import Bands
from .elimination import Elimination
from .fourier.fourier import Fourier
from .products.contraction import Contraction
from .products.depthwise import Depthwise
from .products.inner_products import InnerProducts
from .products.winograd import Winograd
from .quantise import Quantise
from .rows import AcrossRows, AlongRows
from .scan import Scan
from .scatter import Scatter
from .schedule import SCHEDULES, Schedule
from .sorting.sort import Sort
from .transpose import Transpose

ScheduleType = TypeVar("ScheduleType", bound=type[Schedule])

# select-schedules asks them from the last to the first, so the general ones come first.
BUILT_IN: tuple[type[Schedule], ...] = (
    *(AcrossRows, AlongRows, Transpose, Scan, Scatter, Sort, Bands),
    *(Contraction, InnerProducts, Depthwise, Winograd, Attention, DecodeAttention),
    *(Fourier, Elimination, Quantise),
)
SCHEDULES.update({schedule.name: schedule for schedule in BUILT_IN})


def register_schedule(schedule: ScheduleType) -> ScheduleType:
    """Adds a schedule for all later compilations. It is asked before those that came earlier."""
    if not (isclass(schedule) and issubclass(schedule, Schedule)):
        raise CompileError(f"Only a subclass of Schedule can be registered, but got {schedule!r}.")
    who, name = schedule.__name__, getattr(schedule, "name", None)
    if isabstract(schedule):
        raise CompileError(f"{who} must define {', '.join(sorted(schedule.__abstractmethods__))}.")
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise CompileError(f"{who} needs a `name` of letters, digits and underscores, for the IR.")
    if SCHEDULES.get(name) in BUILT_IN:
        raise CompileError(f"{who} is named {name!r}, as is a built-in schedule. Choose another.")
    SCHEDULES.pop(name, None)
    SCHEDULES[name] = schedule
    return schedule


def has_users_schedules() -> bool:
    return len(SCHEDULES) > len(BUILT_IN)
