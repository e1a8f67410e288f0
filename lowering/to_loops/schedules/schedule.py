"""What every schedule is: a record of decisions about one kernel, and the loops that obey them.

select-schedules calls `select`, and writes the record on the kernel. lower-to-loops reads it back
and calls `emit`. In between, a person or a pass may change it, so `check` states all that `emit`
relies on.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from functools import cache
from typing import ClassVar, Self, get_args, get_type_hints

from ....dialects.index import Expr
from ....dialects.kernel import ScheduleAttr, TensorOp
from ....dialects.kernel.schedule import ScheduleCall, Value
from ...kernel.axes import ProductAxes
from ...target.cpu import Target
from ..tasks import GRAIN_CYCLES, Tasks
from .errors import ImpossibleSchedule, require
from .function import KernelFunction

LARGEST_PARAMETER = 1 << 24


@dataclass(frozen=True)
class Packing:
    """The panels in which a schedule reads a product's right factor."""

    roles: ProductAxes
    width: int


@dataclass(frozen=True, kw_only=True)
class Schedule(ABC):
    """The base class of schedules.

    The fields are its parameters in the IR: positive integers, tuples of them, or strings. Tasks
    must not write different values to one element, and a value must not depend on how the work is
    split. Then results are the same for any number of threads.
    """

    name: ClassVar[str]
    quantises: ClassVar[bool] = False
    """Whether it can store a result of a quantised dtype."""

    grain: int = GRAIN_CYCLES
    """A thread takes at least this many cycles' worth of tasks at once."""

    @classmethod
    @abstractmethod
    def applies_to(cls, kernel: TensorOp) -> bool:
        """Whether this schedule can compute the kernel."""

    @classmethod
    def select(cls, kernel: TensorOp, target: Target, width: int | None) -> tuple[Self, str] | None:
        """The parameters for a kernel and the reason for them, or None to leave it to the next.

        `width` is the width of the right factor's panels, if that is settled already.
        """
        return cls(), "it applies to this kernel"

    def check(self, kernel: TensorOp, target: Target) -> None:  # noqa: B027
        """Raises ImpossibleSchedule if `emit` cannot obey these parameters."""

    def packing(self, kernel: TensorOp, target: Target) -> Packing | None:
        """How pack-operands is to lay out the right factor. None leaves it as it is."""
        return None

    @abstractmethod
    def tasks(self, kernel: TensorOp, target: Target) -> Tasks:
        """The grid of tasks that `emit` loops over, and the cost of one."""

    @abstractmethod
    def emit(self, f: KernelFunction) -> None:
        """Fills in the kernel's function."""

    def parallelism(self, kernel: TensorOp, target: Target) -> Expr:
        """Into how many parts threads can divide the kernel, in terms of the sizes and THREADS."""
        return self.tasks(kernel, target).chunks(self.grain)

    @property
    def attribute(self) -> ScheduleAttr:
        own, *others = ((field.name, getattr(self, field.name)) for field in fields(self))
        return ScheduleAttr(ScheduleCall(self.name, (*others, own)))

    @classmethod
    def of(cls, call: ScheduleCall) -> Self:
        """Reads the parameters of an attribute, and checks their names and their types."""
        types, given = _parameter_types(cls), dict(call.parameters)
        listed = f"{cls.name} has the parameters {', '.join(types)}"
        require(given.keys() == types.keys(), listed)
        for name, type in types.items():
            require(_has_type(given[name], type), f"{name} must be {_described(type)}")
        return cls(**given)  # pyright: ignore[reportArgumentType]


@cache
def _parameter_types(schedule: type[Schedule]) -> dict[str, object]:
    hints = get_type_hints(schedule)
    return {field.name: hints[field.name] for field in fields(schedule)}


def _has_type(value: Value, type: object) -> bool:
    if items := get_args(type):
        is_as_long = isinstance(value, tuple) and len(value) == len(items)
        return is_as_long and all(map(_has_type, value, items))  # pyright: ignore[reportArgumentType]
    if isinstance(value, int):
        return type is int and 1 <= value <= LARGEST_PARAMETER
    return type is str and isinstance(value, str)


def _described(type: object) -> str:
    if items := get_args(type):
        return f"a list of {len(items)} whole numbers from 1 to {LARGEST_PARAMETER}"
    return "a string" if type is str else f"a whole number from 1 to {LARGEST_PARAMETER}"


SCHEDULES: dict[str, type[Schedule]] = {}
"""All schedules, by name. registry.py fills it."""


def schedule_of(kernel: TensorOp) -> Schedule:
    """Reads the schedule that is written on a kernel."""
    if kernel.schedule is None:
        raise ImpossibleSchedule("this kernel has no schedule; run select-schedules first")
    call = kernel.schedule.data
    if call.name not in SCHEDULES:
        raise ImpossibleSchedule(
            f"there is no schedule {call.name}; register it, or use one of {', '.join(SCHEDULES)}"
        )
    return SCHEDULES[call.name].of(call)
