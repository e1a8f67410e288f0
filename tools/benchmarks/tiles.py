"""Searches the tiles and blocks of each workload's products, and scores the cost model's picks.

Each alternative is one edit to the schedules in the IR, applied to all products of a model. So each
kernel is timed in its place, with its weights as cold as they really are. The best alternative for
a kernel is chosen in the even rounds and timed in the odd ones, so that noise cannot win.
"""

import argparse
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import workloads
from editing import Edit, EditSchedules
from measure import in_a_fresh_process

import stepwell
from stepwell.compiler.inspect import profiler
from stepwell.lowering.target.cpu import host
from stepwell.lowering.target.microkernels import MICROKERNELS
from stepwell.lowering.to_loops.schedules.products.blocking import LONGEST_K_BLOCK
from stepwell.lowering.to_loops.schedules.products.contraction import Contraction, block_chooser
from stepwell.lowering.to_loops.schedules.products.winograd import Winograd
from stepwell.lowering.to_loops.schedules.tile_sizes import TileModel
from stepwell.passes import Schedule, kernel, schedule_of
from stepwell.runtime.threads.quotas import usable_cores

# Fewer sums than these cannot hide the latency of a multiply-add.
FEWEST_SUMS = 8
# Equal builds differ by some percent, with where their weights lie. The pick is the median of some.
COPIES = 3


def with_tile(tile: tuple[int, int], schedule: Schedule, op: kernel.TensorOp) -> Schedule:
    if isinstance(schedule, Winograd):
        return replace(schedule, tile=tile)
    if not isinstance(schedule, Contraction):
        return schedule
    return replace(schedule, tile=tile, block=block_chooser(op, host())(tile))


def with_block(axis: int, factor: float, schedule: Schedule, op: kernel.TensorOp) -> Schedule:
    if isinstance(schedule, Winograd):
        fewer = max(int(schedule.block * factor), 1)
        return replace(schedule, block=fewer) if axis == 0 and factor < 1 else schedule
    if not isinstance(schedule, Contraction):
        return schedule
    block = list(schedule.block)
    block[axis] = max(int(block[axis] * factor) // 4 * 4, 4)
    block[2] = min(block[2], LONGEST_K_BLOCK)  # a longer one would cost accuracy
    return replace(schedule, block=tuple(block))


def alternatives() -> Iterator[tuple[str, Edit]]:
    """The two tallest tiles of each width, and other blocks around the chosen tile."""
    model = TileModel(host(), MICROKERNELS["fma.f32"])
    for vectors in range(1, host().vector_registers // 4 + 1):
        for height in (tallest := model.tallest(vectors), tallest - 1):
            if height * vectors >= FEWEST_SUMS:
                tile = height, vectors * model.lanes
                yield f"tile {height} x {tile[1]}", partial(with_tile, tile)
    for axis, factor in [(0, 0.5), (0, 2), (1, 4), (2, 0.25), (2, 0.5), (2, 2)]:
        yield f"{'MNK'[axis]} block x {factor}", partial(with_block, axis, factor)


def search(workload: str, threads: int, rounds: int, is_detailed: bool) -> str:
    model, inputs = workloads.build(workload)
    edits = [[]] * COPIES + [[EditSchedules(edit)] for _, edit in alternatives()]
    build = partial(stepwell.compile, model, inputs, threads=threads, cache=False)
    functions = [build(passes=passes) for passes in edits]
    with patch.multiple(profiler, FEWEST_RUNS=1, ENOUGH_SECONDS=0.02):
        orders = (random.sample(functions, len(functions)) for _ in range(rounds))
        profiles = [{f: f.profile(*inputs).kernels for f in order} for order in orders]
    runs = [[run[f] for f in functions] for run in profiles]

    numbers = defaultdict(list)
    for n, each in enumerate(functions[0]._record.kernels):
        ops = (x for x in each.op.walk() if isinstance(x, kernel.TensorOp))
        if any(isinstance(schedule_of(x), Contraction | Winograd) for x in ops):
            numbers[each.function].append(n)
    seconds = np.array([[[k.seconds for k in kernels] for kernels in run] for run in runs])
    lines, picked, best = [], 0.0, 0.0
    for name, calls in numbers.items():
        copies, others = np.split(seconds[:, :, calls].sum(2), [COPIES], axis=1)
        times = np.column_stack([np.median(copies, 1), others])
        ratios = times / np.median(times, 1, keepdims=True)  # the machine's speed drifts
        winner = int(np.median(ratios[::2], 0).argmin())
        timed = np.median(ratios[1::2], 0) * np.median(times)
        picked, best = picked + timed[0], best + timed[winner]
        op = functions[0]._record.kernels[calls[0]].op
        sizes = [*op.extents, *(op.product.extents if op.product else ())]
        row = " ".join(f"{x:.2f}" for x in np.median(ratios, 0)[1:] / np.median(ratios[:, 0]))
        lines.append(f"    {name} {sizes}: {timed[0] * 1e3:.3f} ms; {row}")
    summary = f"  {workload:<18}{picked / best:.3f}"
    return "\n".join([summary, *lines] if is_detailed else [summary])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=workloads.BUILDERS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--kernels", action="store_true", help="show each kernel's alternatives")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(workloads.ALL):
        parser.error(f"no workload {', '.join(sorted(unknown))}")
    if options.threads < 1 or options.rounds < 2:
        parser.error("--threads must be 1 or more, and --rounds 2 or more")

    print(f"{host().cpu}. Alternatives: {', '.join(name for name, _ in alternatives())}.")
    print("The time of the products as they are picked, over that with the best for each.")
    for workload in options.workloads:
        settings = options.threads, options.rounds, options.kernels
        print(in_a_fresh_process(search, workload, *settings), flush=True)


if __name__ == "__main__":
    main()
