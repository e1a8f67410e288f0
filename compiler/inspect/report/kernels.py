"""The kernels, as data for the graph, the memory plan and the roofline."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from xdsl.ir import BlockArgument, Operation, SSAValue

from ....dialects.graph import FuncOp, RepeatOp
from ....dialects.index import Var
from ....dialects.kernel import TensorOp
from ....dialects.tensor import type_of
from ....lowering.kernel.memory.buffer_assignment import Timeline, writers
from ....lowering.kernel.memory.planning import lifetimes, padded_bytes, typical_sizes
from ....lowering.to_llvm.translation import kernel_calls
from ...stages.listing import spans_around
from ..profile import Profile
from ..record import Record
from ..roofs import FmaPeak, memory_bandwidth
from .sources import SourceTable


def kernel_data(record: Record, profile: Profile | str, sources: SourceTable) -> dict[str, Any]:
    if (plan := record.plan) is None:
        return {"kernels": [], "ends": None, "memory": None, "roofs": None, "untimed": profile}
    numbers: dict[Operation, int] = {kernel.op: n for n, kernel in enumerate(record.kernels)}
    in_plan, in_loops = spans_around(plan)[1], spans_around(record.loops)[1]
    kernels = [
        {
            "function": kernel.function,
            "type": kernel.op.result.type.text if isinstance(kernel.op, TensorOp) else "",
            "sources": sources.numbers(kernel.sources),
            "reads": _makers([*kernel.op.operands, *kernel.op.inputs()], numbers),
            "span": in_plan[kernel.op],
            "call": in_loops[call][0],
        }
        for kernel, call in zip(record.kernels, kernel_calls(record.loops), strict=True)
    ]
    ends = {
        "inputs": [{"name": x.name_hint, "type": type_of(x).text} for x in plan.block.args],
        "outputs": [
            {"type": type_of(x).text, "reads": _makers([x], numbers)}
            for x in plan.terminator.values
        ],
    }
    data, sizes = {"kernels": kernels, "ends": ends}, typical_sizes(plan)
    if isinstance(profile, str):
        return data | {"memory": _memory(plan, numbers, sizes), "roofs": None, "untimed": profile}
    for timed in profile.kernels:
        kernels[timed.number] |= {
            "seconds": timed.seconds,
            "flops": timed.flops,
            "bytes": timed.bytes,
        }
    threads = profile.threads
    roofs = {"flops": FmaPeak(threads).flops(), "bytes": memory_bandwidth(threads)}
    return data | {"memory": _memory(plan, numbers, sizes | dict(profile._sizes)), "roofs": roofs}


def _makers(tensors: Iterable[SSAValue], numbers: Mapping[Operation, int]) -> list[int]:
    """The numbers of the kernels that compute `tensors`. Input n is -1 - n; weights have none."""

    def of(tensor: SSAValue) -> Iterator[int]:
        if not isinstance(tensor, BlockArgument):
            kernels = [tensor.owner] if isinstance(tensor.owner, TensorOp) else writers(tensor)
            yield from (numbers[kernel] for kernel in kernels if kernel in numbers)
        elif isinstance(loop := tensor.block.parent_op(), RepeatOp):
            yield from of(loop.initial[tensor.index])
        else:
            yield -1 - tensor.index

    return sorted({number for tensor in tensors for number in of(tensor)})


def _memory(
    plan: FuncOp, numbers: Mapping[Operation, int], sizes: Mapping[Var, int]
) -> dict[str, Any]:
    """The memory plan: each arena tensor's offset, bytes, and first and last live kernel."""
    timeline, buffers = Timeline(plan), []
    times, values = [timeline.time[op] for op in numbers], defaultdict(int, sizes)
    for tensor, first_use, last_use in lifetimes(plan, timeline):
        writer = writers(tensor)[0]
        if (
            writer in numbers
            and writer.allocation is not None
            and writer.allocation.data.space == "arena"
        ):
            buffer = {
                "kernel": numbers[writer],
                "first": bisect_left(times, first_use),
                "last": bisect_right(times, last_use) - 1,
                "offset": int(writer.allocation.data.position.evaluate(values)),
                "bytes": int(padded_bytes(type_of(tensor)).evaluate(values)),
            }
            buffers.append(buffer)
    return {"buffers": buffers, "sizes": [f"{size} = {value}" for size, value in sizes.items()]}
