"""Turns kernels into functions, each by the schedule that is written on it."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from xdsl.dialects import func
from xdsl.dialects.builtin import i64

from ...dialects.index import Expr
from ...dialects.kernel import CheckOp, KernelOp, TensorOp
from ..kernel.equivalence import fingerprint
from ..kernel.kinds import kind_of
from ..target.cpu import Target
from .builder import buffer_type
from .callee import Callee
from .schedules.check import emit_check
from .schedules.errors import blaming, require
from .schedules.function import Functions
from .schedules.schedule import schedule_of


@dataclass(frozen=True)
class Check:
    """`@check_0(inputs..., %report, sizes...) -> i1` says whether a `kernel.check` fails."""

    name: str
    sizes: Sequence[Expr]


class KernelFunctions:
    """The functions of a module's kernels.

    Equal kernels share a function, so twelve equal layers cost what one does.
    """

    def __init__(self, sizes: Sequence[str], target: Target) -> None:
        self._module = Functions(target, set(sizes))
        self._kernels: dict[Hashable, Callee] = {}
        self._checks: dict[Hashable, Check] = {}

    def all(self) -> list[func.FuncOp]:
        return self._module.made

    def of(self, kernel: TensorOp) -> Callee:
        if (key := fingerprint(kernel)) not in self._kernels:
            with blaming(kernel):
                schedule, target = schedule_of(kernel), self._module.target
                is_packed = kernel.product and "packed" in kernel.product.properties
                require(
                    is_packed or not schedule.packing(kernel, target), "pack-operands runs first"
                )
                tasks = schedule.tasks(kernel, target)
                name = self._name(kernel)
                self._kernels[key] = self._module.outline(kernel, name, tasks, schedule.emit)
        return self._kernels[key]

    def of_check(self, check: CheckOp) -> Check:
        if (key := fingerprint(check)) not in self._checks:
            f = self._module.begin(check, name := self._name(check), [], buffer_type(i64))
            self._module.made.append(f.b.function(name, [emit_check(f, check)], private=True))
            self._checks[key] = Check(name, list(f.b.requested))
        return self._checks[key]

    def _name(self, kernel: KernelOp) -> str:
        return f"{kind_of(kernel)}_{len(self._kernels) + len(self._checks)}"
