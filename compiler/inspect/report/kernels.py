"""The kernels and the graph between them, as data for the page."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from xdsl.ir import BlockArgument, Operation, SSAValue

from ....dialects.graph import FuncOp, RepeatOp
from ....dialects.index import Var
from ....dialects.kernel import KernelOp, TensorOp
from ....dialects.tensor import type_of
from ....lowering.kernel.kinds import kind_of
from ....lowering.kernel.memory.buffer_assignment import writers
from ....lowering.kernel.rows.tokens import token_counts
from ....lowering.to_llvm.translation import kernel_calls
from ...stages.listing import spans_around
from ..profile import Profile
from ..record import Record
from .folding import Node, common_path, module_tree, paths_of
from .sources import SourceTable

# More inputs or outputs than this, as with a cache for each layer, are drawn inside their modules.
MOST_LOOSE_ENDS = 6
_TIMED = "seconds", "flops", "bytes", "calls", "tasks"


def kernel_data(record: Record, profile: Profile | None, sources: SourceTable) -> dict[str, Any]:
    """Nodes have numbers: the kernels' own, -1 - n for input n, and then those of the outputs."""
    if (plan := record.plan) is None:
        return {"kernels": [], "ends": {}, "tree": None}
    numbers: dict[Operation, int] = {kernel.op: n for n, kernel in enumerate(record.kernels)}
    in_plan, in_loops = spans_around(plan)[1], spans_around(record.loops)[1]
    counts = token_counts(plan)
    kernels = [
        {
            "function": kernel.function,
            "kind": kernel.kind,
            "type": kernel.op.result.type.text if isinstance(kernel.op, TensorOp) else "",
            "precision": kernel.precision,
            "schedule": kernel.schedule,
            "steps": list(map(_step, kernel.steps)),
            "speedUp": kernel.speed_up(record.target, record.typical_sizes),
            "skipsPadding": _uses_any(kernel.op, counts),
            "sources": list(map(sources.number, kernel.sources)),
            "shares": [(sources.number(x), round(n, 6)) for x, n in kernel.shares.items()],
            "reads": _makers([*kernel.op.operands, *kernel.op.inputs()], numbers),
            "span": in_plan[kernel.op],
            "call": in_loops[call][0],
        }
        for kernel, call in zip(record.kernels, kernel_calls(record.loops), strict=True)
    ]
    for timed in profile.kernels if profile else ():
        kernels[timed.number] |= {name: getattr(timed, name) for name in _TIMED}
    paths = paths_of([kernel.sources[0] for kernel in record.kernels])
    nodes = [Node(n, path, kernels[n]["reads"]) for n, path in enumerate(paths)]
    ends = _ends(plan, numbers)
    return {"kernels": kernels, "ends": ends, "tree": module_tree(_with_ends(nodes, ends))}


def _step(op: KernelOp) -> dict[str, Any]:
    schedule = op.schedule.data if isinstance(op, TensorOp) and op.schedule else None
    return {
        "kind": kind_of(op),
        "schedule": schedule and schedule.name,
        "parameters": schedule.parameters if schedule else (),
    }


def _uses_any(op: KernelOp, sizes: Mapping[Var, object]) -> bool:
    tensors = *op.inputs(), *op.results
    return any(size in sizes for x in tensors for size in type_of(x).elements.variables)


def _ends(plan: FuncOp, numbers: Mapping[Operation, int]) -> dict[int, dict[str, Any]]:
    inputs = {
        -1 - n: {"title": f"%{x.name_hint or n}", "type": type_of(x).text, "reads": []}
        for n, x in enumerate(plan.block.args)
    }
    return inputs | {
        len(numbers) + n: {
            "title": f"output {n}",
            "type": type_of(x).text,
            "reads": _makers([x], numbers),
        }
        for n, x in enumerate(plan.terminator.values)
    }


def _with_ends(kernels: Sequence[Node], ends: Mapping[int, Any]) -> list[Node]:
    """The inputs, the kernels and the outputs, in an order in which each follows what it reads."""

    def placed(numbers: Sequence[int]) -> Iterator[Node]:
        for n in numbers:
            reads = ends[n]["reads"]
            neighbours = [x.path for x in kernels if n in x.reads or x.number in reads]
            yield Node(n, common_path(neighbours) if len(numbers) > MOST_LOOSE_ENDS else (), reads)

    return [*placed([n for n in ends if n < 0]), *kernels, *placed([n for n in ends if n >= 0])]


def _makers(tensors: Iterable[SSAValue], numbers: Mapping[Operation, int]) -> list[int]:
    """The numbers of the nodes that `tensors` come from. Weights have none."""

    def of(tensor: SSAValue) -> Iterator[int]:
        if not isinstance(tensor, BlockArgument):
            kernels = [tensor.owner] if isinstance(tensor.owner, TensorOp) else writers(tensor)
            yield from (numbers[kernel] for kernel in kernels if kernel in numbers)
        elif isinstance(loop := tensor.block.parent_op(), RepeatOp):
            yield from of(loop.initial[tensor.index])
        else:
            yield -1 - tensor.index

    return sorted({number for tensor in tensors for number in of(tensor)})
