"""Puts a user's xDSL passes into the pipeline, and checks what they leave behind."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from inspect import getdoc, isclass
from itertools import count

from xdsl.dialects.builtin import LocationAttr, ModuleOp, UnknownLoc
from xdsl.ir import Operation, OpResult
from xdsl.passes import ModulePass

from ..dialects.graph import FuncOp
from ..dialects.source import Source, inherit
from ..errors import CompileError, Error
from ..lowering.compilation import Compilation
from ..lowering.rewriting import erase_dead_ops
from ..lowering.to_kernel.operators.custom import has_users_formulas
from ..lowering.to_loops.schedules.registry import has_users_schedules
from .pipeline import STAGE_NAMES, Step
from .stages.wellformed import Malformed, check_module, check_schedules, check_weights

_LONGEST_NAME = 60
_BUILT_IN_NAMES = frozenset([*STAGE_NAMES, "llvm", "asm"])
# Later stages hold decisions about memory that a pass could not keep true.
_OPEN_STAGES = STAGE_NAMES[: STAGE_NAMES.index("select-schedules") + 1]


@dataclass(frozen=True)
class UserStep(Step):
    label: str = ""
    after: str = "import"

    @property
    def name(self) -> str:
        return self.label

    def apply(self, compilation: Compilation, module: ModuleOp) -> None:
        if getattr(self.run, "name", None) in _BUILT_IN_NAMES:
            why = f"xDSL's {self.run.name} is the stage {self.name}, since Stepwell has that name"
            compilation.remark(self.name, module, True, why)
        interface, feeders = _interface_of(module), _locations_of_operands(module)
        try:
            self.run.apply(compilation, module)
        except Exception as error:
            raise CompileError(f"The pass {self.name} failed: {error!r}") from error
        _locate_new_ops(module, feeders)
        try:
            check_module(module)
            check_weights(module, compilation.weights)
            check_schedules(module, compilation.target)
        except Malformed as fault:
            raise CompileError(
                f"The pass {self.name} left a faulty {fault.op.name} at {Source.of(fault.op)}: "
                f"{fault.why}"
            ) from None
        if _interface_of(module) != interface:
            raise CompileError(
                f"The pass {self.name} changed what the model takes, writes or returns.\n"
                "A pass must keep the types of the inputs and of the results."
            )
        erase_dead_ops(module)


def user_steps(passes: Iterable[object]) -> list[UserStep]:
    taken, steps = set(_BUILT_IN_NAMES), list[UserStep]()
    for run in passes:
        if not isinstance(run, ModulePass):
            hint = (
                f" Write {run.__name__}()." if isclass(run) and issubclass(run, ModulePass) else ""
            )
            raise CompileError(
                f"passes must be instances of xDSL's ModulePass, but got {run!r}.{hint}"
            )
        # A stage's name is also that of its file.
        name = re.sub(r"[^\w.-]+", "-", str(getattr(run, "name", type(run).__name__)))[
            :_LONGEST_NAME
        ]
        # Whoever passes one of xDSL's, such as its `cse`, has not chosen the name.
        if name in _BUILT_IN_NAMES and not type(run).__module__.startswith("xdsl."):
            raise CompileError(
                f"The pass {type(run).__name__} is named {name!r}, as is a built-in stage.\n"
                "Give it another name. To replace an optional pass, also list that in `disable`."
            )
        label = next(
            x for x in (f"{name}-{n}" if n > 1 else name for n in count(1)) if x not in taken
        )
        taken.add(label)
        summary = (getdoc(run) or "").partition("\n")[0] if type(run).__doc__ else "your pass"
        if (after := getattr(run, "after", "import")) not in _OPEN_STAGES:
            raise CompileError(
                f"The pass {label} is to run after {after!r}.\n"
                f"Choose one of the stages {', '.join(_OPEN_STAGES)}."
            )
        steps.append(UserStep(run, summary, label=label, after=after))
    return steps


def in_order(users: Sequence[UserStep], built_in: Sequence[Step]) -> list[Step]:
    """Puts each of a user's steps after its stage, or where that would be if it is disabled."""

    def place(step: Step) -> int:
        return STAGE_NAMES.index(step.after if isinstance(step, UserStep) else step.name)

    return sorted([*built_in, *users], key=place)


def is_extended() -> bool:
    """Whether this process has registered a formula or a schedule of its own."""
    return has_users_formulas() or has_users_schedules()


@contextmanager
def blaming_the_input(stage: str) -> Iterator[None]:
    """Turns a failure in a pass into a CompileError that blames the IR from outside.

    The verifiers do not know all that a pass relies on, so such IR can make one fail.
    """
    try:
        yield
    except Error:
        raise
    except Malformed as fault:
        raise CompileError(
            f"The {fault.op.name} at {Source.of(fault.op)} is faulty: {fault.why}.\n"
            "Check the shapes and the arguments that were changed there."
        ) from None
    except Exception as error:
        raise CompileError(
            f"{stage} cannot take this IR: {str(error) or repr(error)}\n"
            "Check the ops that were changed, and that the passes which it needs have run."
        ) from error


def _interface_of(module: ModuleOp) -> Sequence[object]:
    if not isinstance(function := module.ops.first, FuncOp):
        return ()
    written = [write.target for write in function.writes]
    return function.sizes, function.block.arg_types, written, function.terminator.values.types


def _locations_of_operands(module: ModuleOp) -> dict[tuple[Operation, int], LocationAttr]:
    operands = ((op, n, value) for op in module.walk() for n, value in enumerate(op.operands))
    return {(op, n): x.op.location for op, n, x in operands if isinstance(x, OpResult)}


def _locate_new_ops(module: ModuleOp, feeders: dict[tuple[Operation, int], LocationAttr]) -> None:
    """Gives each new op the location of the op that it replaced. xDSL's rewriter sets none."""
    for op in module.walk(reverse=True):
        if isinstance(op.location, UnknownLoc):
            uses = [(use.operation, use.index) for result in op.results for use in result.uses]
            places = [
                *(feeders[use] for use in uses if use in feeders),
                *(x.location for x, _ in uses),
            ]
            op.location = next(iter(places), op.location)
    inherit(module, module.location)
