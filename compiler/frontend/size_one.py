"""Decides whether a dynamic size, or one that is derived from it, may be 1.

Export traces as if none were. It starts the ranges so high, or records guards such as
`h // 32 != 1`. Most graphs hold at 1 too, but not those from `x.squeeze()`, `x[:, :2]` or
`if len(x) == 1`. So a range is extended, and a guard dropped, only after a trial at those sizes.
"""

from bisect import bisect_left
from dataclasses import replace

import numpy as np
from xdsl.rewriter import Rewriter

from ...dialects.graph import RequireOp
from ...dialects.index import Expr, Var
from ...lowering.compilation import Remark
from .trial import Differs, Trial

# A guard that fails only within half as many steps of the least sizes is about small sizes.
_STEPS_SEARCHED = 2048


def extend_ranges(trial: Trial) -> list[Remark]:
    """Lowers each range as far as is right and was asked for, and says where it cannot."""
    remarks: list[Remark] = []
    ranges, lowered = trial.sizes.ranges, {}
    for name, wanted in trial.sizes.least_wanted.items():
        least = ranges[name].least
        if wanted >= least or (least > 2 and trial.captured.module is None):
            continue

        def difference(value: int) -> Differs | None:
            return trial.difference({name: value}) or trial.difference(lowered | {name: value})

        if (found := difference(least - 1)) is not None:
            message = f'"{name}" cannot be {least - 1}: {found.why}'
            remarks.append(Remark("import", False, message, found.source.file_and_line))
            continue
        below = range(wanted, least - 1)
        lowered[name] = wanted + bisect_left(below, True, key=lambda n: difference(n) is None)
        ranges[name] = replace(ranges[name], least=lowered[name])
    return remarks


def drop_needless_guards(trial: Trial, guards: dict[RequireOp, str]) -> None:
    """Only with the model at hand: a guard may stand for a branch that the graph lacks."""
    slacks = {op: op.slack.data[0] for op in guards if op.is_known_ahead}
    names = {variable.name for slack in slacks.values() for variable in slack.variables}
    ranges = {Var(name, is_size=True): trial.sizes.ranges[name] for name in sorted(names)}
    line = {
        v: np.clip(np.arange(_STEPS_SEARCHED, dtype=object) + r.least, None, r.most)
        for v, r in ranges.items()
    }
    failing = {op: np.flatnonzero(slack.evaluate(line) < 0) for op, slack in slacks.items()}
    doubted = [op for op, at in failing.items() if len(at) and _is_one_early_run(at)]

    def smallest(slack: Expr, step: int) -> dict[Var, int]:
        point = {variable: int(values[step]) for variable, values in line.items()}
        for variable, size in ranges.items():
            if slack.evaluate(point | {variable: size.least}) < 0:
                point[variable] = size.least
        return point

    def passes(point: dict[Var, int]) -> bool:
        return trial.difference({variable.name: value for variable, value in point.items()}) is None

    while doubted and trial.captured.module is not None:
        first = doubted.pop(0)
        ends = [smallest(slacks[first], step) for step in dict.fromkeys(failing[first][[0, -1]])]
        if "!=" not in guards[first]:  # it may also keep out sizes that have no meaning
            if all(map(passes, ends)):
                Rewriter.erase_op(first)
        # The smallest sizes break the most guards at once. The model may need larger ones, though.
        elif (point := next(filter(passes, ends), None)) is not None:
            broken = [op for op in doubted if "!=" in guards[op] and slacks[op].evaluate(point) < 0]
            for op in (first, *broken):
                Rewriter.erase_op(op)
            doubted = [op for op in doubted if op not in broken]


def _is_one_early_run(steps: np.ndarray) -> bool:
    """Unlike `n % 3 != 0`, for which no few trials could speak."""
    return steps[-1] < _STEPS_SEARCHED // 2 and steps[-1] - steps[0] == len(steps) - 1
