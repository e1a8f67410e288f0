"""Times each operator of docs/operators.md against eager PyTorch, and compares their results.

A compiled function returns memory of its own, so where eager returns a view, it copies that too.
"""

import argparse
import logging
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from measure import TOLERANCE, burst
from operator_calls import call_of
from operator_workloads import BUILDERS
from torch.utils import _pytree as pytree

import stepwell
from stepwell.runtime.threads.quotas import usable_cores

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
BURST_SECONDS = 0.01
SLOW = 2
# Below this, the time is mostly that of a call from Python.
SHORTEST_SECONDS = 20e-6


@dataclass(frozen=True)
class Timing:
    eager: float
    ours: float

    @property
    def ratio(self) -> float:
        return self.ours / self.eager

    def __str__(self) -> str:
        return f"{self.eager * 1e3:9.3f} {self.ours * 1e3:9.3f} {self.ratio:6.2f}"


def documented() -> list[str]:
    """The entries that compile in full."""
    listed = PAGE.read_text().partition("## Matching")[2].partition("## Refused")[0]
    return re.findall(r"`(.+?)`", listed)


def case_of(name: str) -> tuple[Any, tuple[Any, ...]] | None:
    torch.manual_seed(0)
    if name.startswith("case:"):
        return BUILDERS[name.removeprefix("case:")]()
    calls = call_of(name)
    return calls and (calls.eval(), calls.inputs())


def in_eager(model: Any, inputs: Sequence[Any]) -> Callable[[], Any]:
    """A call of the model that copies each result that is a view."""

    def memory_of(x: Any) -> int | None:
        return x.untyped_storage().data_ptr() if torch.is_tensor(x) else None

    given = set(map(memory_of, pytree.tree_leaves(inputs))) - {None}
    if given.isdisjoint(map(memory_of, pytree.tree_leaves(model(*inputs)))):
        return lambda: model(*inputs)
    dense = torch.contiguous_format
    return lambda: [x.clone(memory_format=dense) for x in pytree.tree_leaves(model(*inputs))]


def agree(ours: Any, theirs: Any) -> bool:
    for actual, expected in zip(*map(pytree.tree_leaves, (ours, theirs)), strict=True):
        actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        margin = TOLERANCE if expected.is_floating_point() and expected.numel() else 0
        scale = margin and float(expected.nan_to_num(0, 0, 0).abs().double().mean())
        if not torch.allclose(actual, expected, margin, margin * scale, equal_nan=True):
            return False
    return True


def timed(eager: Callable[[], Any], ours: Callable[[], Any], threads: int) -> Timing:
    """Eager goes last, since its workers spin for a while afterwards."""
    torch.set_num_threads(threads)
    seconds = [min(burst(run, BURST_SECONDS) for _ in range(2)) for run in (ours, eager)]
    torch.set_num_threads(1)
    return Timing(*reversed(seconds))


def measure(name: str, model: Any, inputs: tuple[Any, ...], threads: int) -> list[Timing]:
    """The timings on one thread and on `threads`, or none if the results differ."""
    alone = stepwell.compile(model, inputs, threads=1, cache=False)
    with tempfile.TemporaryDirectory() as folder:
        alone.save(file := Path(folder) / "operator.stepwell")
        shared = stepwell.load(file, threads=threads)
        is_defined = "empty" not in name
        if is_defined and not all(agree(f(*inputs), model(*inputs)) for f in (alone, shared)):
            return []
        eager = in_eager(model, inputs)
        return [
            timed(eager, lambda: alone(*inputs), 1),
            timed(eager, lambda: shared(*inputs), threads),
        ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="names or patterns, such as 'linalg.*' or 'case:*'"
    )
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    known = [*(f"case:{name}" for name in BUILDERS), *documented()]
    for pattern in options.names:
        if not any(fnmatchcase(name, pattern) for name in known):
            parser.error(f"no operator is called {pattern}")
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)

    columns = f"{'eager ms':>9} {'ours ms':>9} {'ratio':>6}"
    print(f"{'':48}{'1 thread':^26}{f'{options.threads} threads':^26}\n{'':48}{columns} {columns}")
    slow, wrong, missing = dict[str, float](), list[str](), list[str]()
    for name in (x for x in known if any(fnmatchcase(x, p) for p in options.names or ["*"])):
        if (case := case_of(name)) is None:
            missing.append(name)
        elif not (timings := measure(name, *case, options.threads)):
            wrong.append(name)
        else:
            print(f"{name:48}{timings[0]} {timings[1]}", flush=True)
            if timings[0].ratio > SLOW and timings[0].ours > SHORTEST_SECONDS:
                slow[name] = timings[0].ratio
    worst_first = (f"{x} {slow[x]:.1f}" for x in sorted(slow, key=slow.__getitem__, reverse=True))
    print(f"\nOver {SLOW}x on one thread: {', '.join(worst_first) or 'none'}")
    print(f"Wrong results: {', '.join(wrong) or 'none'}\nNo case: {', '.join(missing) or 'none'}")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
