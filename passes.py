"""What Stepwell is extended with: passes, formulas and schedules. See docs/extending.md."""

from types import SimpleNamespace

from .dialects import kernel
from .dialects.index import Expr, ceil_div, maximum, minimum
from .lowering.kernel.axes import Axes
from .lowering.rewriting import KernelPass, Rewrite, RewritePass
from .lowering.target.cpu import Target
from .lowering.to_kernel.builder import KernelBuilder, Tensor
from .lowering.to_kernel.operators import LOWERINGS as _LOWERINGS
from .lowering.to_kernel.operators.custom import formula, pointwise_formula
from .lowering.to_kernel.scalar import Scalar
from .lowering.to_loops.schedules.errors import require
from .lowering.to_loops.schedules.function import KernelFunction
from .lowering.to_loops.schedules.registry import register_schedule
from .lowering.to_loops.schedules.schedule import Schedule, schedule_of
from .lowering.to_loops.tasks import Tasks

__all__ = [
    "Axes",
    "Expr",
    "KernelBuilder",
    "KernelFunction",
    "KernelPass",
    "Rewrite",
    "RewritePass",
    "Scalar",
    "Schedule",
    "Target",
    "Tasks",
    "Tensor",
    "aten",
    "ceil_div",
    "formula",
    "kernel",
    "maximum",
    "minimum",
    "pointwise_formula",
    "register_schedule",
    "require",
    "schedule_of",
]

aten = SimpleNamespace(
    **{name.removeprefix("aten.").replace(".", "_"): x.op_type for name, x in _LOWERINGS.items()}
)
"""The class of each op, under the name that it prints with: `aten.mul`, `aten.max_dim`."""
