"""The memory plan, as data for the page."""

from bisect import bisect_left, bisect_right
from collections import ChainMap
from typing import Any

from ....dialects.tensor import TensorType, type_of
from ....lowering.kernel.memory.buffer_assignment import Timeline, writers
from ....lowering.kernel.memory.planning import lifetimes, padded_bytes
from ..profile import Profile
from ..record import Record


def memory_data(record: Record, profile: Profile | None) -> dict[str, Any] | None:
    """Each tensor in the arena, at the sizes of the largest timed call or else at typical ones."""
    if (plan := record.plan) is None:
        return None
    timed = max(profile._sizes, key=lambda x: sum(x.values())) if profile else {}
    sizes = ChainMap({}, timed, record.typical_sizes)  # pyright: ignore[reportArgumentType]
    numbers = {kernel.op: n for n, kernel in enumerate(record.kernels)}
    timeline, bounds, buffers = Timeline(plan), plan.bounds, []
    times = [timeline.time[op] for op in numbers]
    for tensor, first_use, last_use in lifetimes(plan, timeline):
        writer = writers(tensor)[0]
        if writer not in numbers or not writer.allocation:
            continue
        if (allocation := writer.allocation.data).space != "arena":
            continue
        # A size with a bound, such as the count of needed tokens, gets the room for that bound.
        shape = [extent.substitute(bounds).evaluate(sizes) for extent in type_of(tensor).shape]
        planned = TensorType.of(type_of(tensor).dtype, map(int, shape))
        buffer = {
            "kernel": numbers[writer],
            "type": planned.text,
            "bytes": padded_bytes(planned).evaluate({}),
            "offset": int(allocation.position.evaluate(sizes)),
            "first": bisect_left(times, first_use),
            "last": bisect_right(times, last_use) - 1,
        }
        buffers.append(buffer)
    named = {size.name for size in plan.sizes.data}
    return {"buffers": buffers, "sizes": [f"{x} = {sizes[x]}" for x in sizes if x.name in named]}
