"""A pass that edits each kernel's schedule, for benchmarks of what the compiler did not pick."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from stepwell.lowering.kernel.select_schedules import scheduled_kernels
from stepwell.passes import Schedule, kernel, schedule_of

Edit = Callable[[Schedule, kernel.TensorOp], Schedule]


@dataclass(frozen=True)
class EditSchedules(ModulePass):
    name = "edit-schedules"
    after: ClassVar[str] = "select-schedules"

    edit: Edit

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for each in scheduled_kernels(op):
            each.schedule = self.edit(schedule_of(each), each).attribute
