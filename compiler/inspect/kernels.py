"""What a kernel stands for in the model, and what was decided about it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ...dialects import kernel
from ...dialects.index import Expr, Var
from ...dialects.source import Source, sources_within
from ...dialects.syntax import short_name
from ...dialects.tensor import DType
from ...lowering.kernel.kinds import kind_of
from ...lowering.target.cpu import Target
from ...lowering.target.microkernels import MICROKERNELS
from ...lowering.to_loops.schedules.check import screening_tasks
from ...lowering.to_loops.schedules.schedule import schedule_of
from ...lowering.to_loops.tasks import GRAIN_CYCLES, MOST_THREADS, with_threads
from .attribution import Attribution
from .work import flops_within, traffic

_PRECISIONS = {DType.u4: "int4", DType.u8: "int8", DType.i8: "int8"}


@dataclass(frozen=True)
class Kernel:
    op: kernel.KernelOp
    function: str
    """The name of the kernel's native function. Equal kernels share one."""
    attribution: Attribution

    @cached_property
    def shares(self) -> dict[Source, float]:
        """The part of the kernel's work that each source has, the largest first."""
        return self.attribution.shares(self.op)

    @cached_property
    def sources(self) -> list[Source]:
        """The model's lines behind the kernel. The one with the most work is first."""
        return list(dict.fromkeys([next(iter(self.shares)), *sources_within(self.op)]))

    @property
    def steps(self) -> Sequence[kernel.KernelOp]:
        """The maps that run in each band, or else the kernel itself."""
        return self.op.steps if isinstance(self.op, kernel.BandsOp) else [self.op]

    @property
    def kind(self) -> str:
        return kind_of(self.op)

    @property
    def schedule(self) -> str:
        """The name of its schedule. A check has none."""
        return schedule_of(self.op).name if isinstance(self.op, kernel.TensorOp) else ""

    @property
    def precision(self) -> str:
        """The types in which its products read their weights, or else that of its result."""
        products = [step.product for step in self.steps if step.product]
        if products:
            return ", ".join(dict.fromkeys(map(_precision_of, products)))
        return self.op.result.type.dtype.name if isinstance(self.op, kernel.TensorOp) else ""

    @cached_property
    def flops(self) -> Expr:
        return flops_within(self.op)

    @cached_property
    def bytes(self) -> Expr:
        return traffic(self.op)

    def tasks(self, target: Target, threads: int) -> Expr:
        """The number of parallel tasks on `threads`. Tasks too small to share count as one."""
        if isinstance(self.op, kernel.CheckOp):
            return screening_tasks(self.op, target).chunks(GRAIN_CYCLES)
        assert isinstance(self.op, kernel.TensorOp)
        parallelism = schedule_of(self.op).parallelism(self.op, target)
        return with_threads(parallelism, min(threads, MOST_THREADS))

    def speed_up(self, target: Target, sizes: Mapping[Var, int]) -> float:
        """The peak rate of its microkernels over that of float32, by the model of the machine."""
        work = [(flops_within(x).evaluate(sizes), _speed_up(x, target)) for x in self.steps]
        time = sum(flops / rate for flops, rate in work)
        return sum(flops for flops, _ in work) / time if time else 1


def operator_of(source: Source) -> str:
    """The name of a source's operator, such as `addmm` for the node `addmm_3`."""
    return short_name(re.sub(r"_\d+$", "", source.node))


def _precision_of(product: kernel.ContractOp | kernel.DotOp | kernel.AttentionOp) -> str:
    if isinstance(product, kernel.AttentionOp) and product.bf16:
        return "bf16"
    dtype = product.rhs.source_type.dtype
    return _PRECISIONS.get(dtype, dtype.name)


def _speed_up(op: kernel.KernelOp, target: Target) -> float:
    name = isinstance(op, kernel.TensorOp) and getattr(schedule_of(op), "microkernel", None)
    return target.speed_up(MICROKERNELS[name]) if name in MICROKERNELS else 1
