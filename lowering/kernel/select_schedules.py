"""select-schedules: decides how each kernel becomes loops, and writes that on the kernel.

    %y = kernel.map (%i < 128, %j < 384) -> f32 { ... }  ->

    %y = kernel.map (%i < 128, %j < 384) -> f32
        schedule contraction(microkernel = "fma.f32", tile = [4, 24], block = [64, 24, 384], ...) {

A schedule that is there already stays. pack-operands and plan-memory make kernels of their own,
and have those scheduled in the same way.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from ...dialects.graph import FuncOp, ops_in
from ...dialects.kernel import BandsOp, ContractOp, DotOp, ScheduleAttr, TensorOp
from ..compilation import Compilation
from ..target.cpu import Target
from ..to_loops.schedules import registry as registry  # which fills SCHEDULES
from ..to_loops.schedules.errors import ImpossibleSchedule, blaming, require
from ..to_loops.schedules.schedule import SCHEDULES, Schedule, schedule_of
from ..to_loops.tasks import with_threads
from .axes import ProductAxes
from .equivalence import fingerprint
from .weight_matrices import WeightMatrices, layout_key

# A remark counts the tasks for these numbers of threads.
FEW_THREADS, MANY_THREADS = 2, 32


@dataclass(frozen=True)
class _Choice:
    attribute: ScheduleAttr
    reason: str


class SelectSchedules(ModulePass):
    name = "select-schedules"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        compilation, chosen = Compilation.of(ctx), dict[Hashable, _Choice]()
        for kernel in (x for x in scheduled_kernels(op) if x.schedule is None):
            width = _settled_width(kernel, compilation)
            key = (
                kernel if isinstance(kernel.parent_op(), BandsOp) else (fingerprint(kernel), width)
            )
            if key not in chosen:
                with blaming(kernel):
                    chosen[key] = _choose(kernel, compilation.target, width)
            kernel.schedule = chosen[key].attribute
            compilation.remark(self.name, kernel, True, chosen[key].reason)


def scheduled_kernels(module: ModuleOp) -> Iterator[TensorOp]:
    """The kernels that have or need a schedule. The maps in a band come before their kernel."""
    if isinstance(function := module.ops.first, FuncOp):
        for kernel in (op for op in ops_in(function.block) if isinstance(op, TensorOp)):
            yield from kernel.steps if isinstance(kernel, BandsOp) else ()
            yield kernel


def forget_schedules(module: ModuleOp, compilation: Compilation) -> None:
    """Drops schedules that were chosen for another target, so that they are chosen again."""
    kernels = [x for x in scheduled_kernels(module) if x.schedule is not None]
    for kernel in kernels:
        kernel.schedule = None
    if kernels:
        why = f"the stage's schedules are for another target than {compilation.target.name}"
        compilation.remark(SelectSchedules.name, module, False, why)


def check_schedule(kernel: TensorOp, target: Target) -> None:
    """Raises ImpossibleSchedule unless lower-to-loops can obey the schedule on a kernel."""
    schedule = schedule_of(kernel)
    if type(schedule) not in (usable := _usable(kernel)):
        fitting = " or ".join(x.name for x in usable)
        raise ImpossibleSchedule(f"{schedule.name} cannot compute this kernel; use {fitting}")
    schedule.check(kernel, target)
    if (packed := _packed_width(kernel)) and (packing := schedule.packing(kernel, target)):
        require(
            packing.width == packed,
            f"the right factor is packed in panels of {packed} columns; "
            "to change a tile's width, edit select-schedules",
        )


def _usable(kernel: TensorOp) -> list[type[Schedule]]:
    is_plain = not kernel.result.type.dtype.is_quantised
    return [x for x in SCHEDULES.values() if (is_plain or x.quantises) and x.applies_to(kernel)]


def _choose(kernel: TensorOp, target: Target, width: int | None) -> _Choice:
    fitting = reversed(_usable(kernel))
    schedule, reason = next(filter(None, (x.select(kernel, target, width) for x in fitting)))
    kernel.schedule = schedule.attribute
    check_schedule(kernel, target)
    return _Choice(kernel.schedule, f"{schedule.name}: {reason}{_split(schedule, kernel, target)}")


def _split(schedule: Schedule, kernel: TensorOp, target: Target) -> str:
    """The part of a remark that counts the tasks, if the kernel's sizes are constant."""
    parallelism = schedule.parallelism(kernel, target)
    few, many = (with_threads(parallelism, n).constant for n in (FEW_THREADS, MANY_THREADS))
    if few is None or many is None:
        return ""
    if few == many:
        return f"; {few} task{'s' * (few != 1)}"
    return f"; tasks: {few} for {FEW_THREADS} threads, {many} for {MANY_THREADS}"


def _packed_width(kernel: TensorOp) -> int | None:
    product = kernel.product
    if isinstance(product, ContractOp | DotOp) and product.packed:
        return product.rhs.source_type.shape[3].constant
    return None


def _settled_width(kernel: TensorOp, compilation: Compilation) -> int | None:
    """The width of the right factor's panels, if it is packed here or by an earlier variant."""
    product = kernel.product
    if (
        compilation.earlier_widths
        and isinstance(product, ContractOp | DotOp)
        and not product.packed
    ):
        if matrices := WeightMatrices.of(product, ProductAxes.of(kernel), compilation.weights):
            return compilation.earlier_widths.get(layout_key(product, matrices))
    return _packed_width(kernel)
