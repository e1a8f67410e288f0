"""The record of one variant's compilation: its stages, remarks and weight offsets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from xdsl.dialects.builtin import ModuleOp

from ...dialects import kernel
from ...dialects.graph import FuncOp, ops_in
from ...dialects.index import Var
from ...lowering.compilation import Remark
from ...lowering.kernel.memory.planning import TYPICAL_SIZE, typical_sizes
from ...lowering.target.cpu import Target
from ...lowering.to_loops.lower import is_run
from ..stages.reading import parse_listing
from ..stages.recording import Stage
from .attribution import Attribution
from .kernels import Kernel
from .origin import Origin


@dataclass(frozen=True, eq=False)
class Record:
    """What the compilation of one variant leaves besides the code.

    It keeps the stages as text, which is far smaller than ops, and parses them on demand.
    """

    name: str
    targets: Sequence[Target]
    """The stages and the remarks are those for the first."""
    origin: Origin | None
    """The model and its examples, or None for a function that was compiled from a stage."""
    variant: int = 0
    stages: Mapping[str, Stage] = field(default_factory=dict)
    remarks: Sequence[Remark] = ()
    kernel_names: Sequence[str] = ()
    """The function for each kernel call in `@main`."""
    offsets: Mapping[str, int] = field(default_factory=dict)
    """Where each weight and each state lies in its block, which variants and targets share."""
    state_names: Sequence[str] = ()
    earlier_widths: Mapping[str, int] = field(default_factory=dict)
    """The panel widths that earlier variants chose, as in `Compilation.earlier_widths`."""
    input_sizes: Mapping[str, list[int]] = field(default_factory=dict)
    narrowed: Mapping[str, str] = field(default_factory=dict)
    """The precision of each weight that has been replaced by a narrower one."""
    other_llvm: Mapping[str, str] = field(default_factory=dict)
    """The LLVM IR for each further target, by its name. The C export links them all."""
    is_reused: bool = False
    """Whether the compilation came from the cache."""

    @property
    def title(self) -> str:
        return f"{self.name}, variant {self.variant}" if self.variant else self.name

    @property
    def target(self) -> Target:
        return self.targets[0]

    def llvm_for(self, target: str) -> str:
        return self.other_llvm.get(target) or self.stages["llvm"].listing.text

    @property
    def plan_stage(self) -> Stage | None:
        names = list(self.stages)
        if "lower-to-loops" not in names:
            return None
        return self.stages[names[names.index("lower-to-loops") - 1]]

    @cached_property
    def plan(self) -> FuncOp | None:
        return self.plan_stage and FuncOp.of(parse_listing(self.plan_stage.listing))

    @cached_property
    def typical_sizes(self) -> Mapping[Var, int]:
        """A value for every dynamic size, for estimates that hold for no call in particular."""
        return defaultdict(lambda: TYPICAL_SIZE, typical_sizes(self.plan) if self.plan else {})

    @cached_property
    def loops(self) -> ModuleOp:
        return parse_listing(self.stages["expand-math"].listing)

    @cached_property
    def kernels(self) -> list[Kernel]:
        """The kernel behind each kernel call in `@main`."""
        if self.plan is None:
            return []
        ops = [
            op for op in ops_in(self.plan.block) if isinstance(op, kernel.KernelOp) and is_run(op)
        ]
        attribution = Attribution(parse_listing(self.stages["import"].listing), self.typical_sizes)
        return [Kernel(op, x, attribution) for op, x in zip(ops, self.kernel_names, strict=True)]
