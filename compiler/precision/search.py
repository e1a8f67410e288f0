"""Finds the weights that spoil a model's results, in few runs of the model.

Most models are done after one run. Otherwise the group of weights with the largest error is halved
again and again. A single weight that is the worst is left out, until the others are good enough.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .distance import Distance

# After so many runs, weights are left out in the groups that they have come to.
MOST_RUNS = 32
# Limits on the largest difference in a result. It is a rare event in a deep model, where one token
# in many attends elsewhere, so the limit grows with each small weight.
LEAST_LIMIT, LIMIT_PER_WEIGHT, GREATEST_LIMIT = 0.04, 0.005, 0.3
# The limit on the typical difference. BERT-base comes to 0.1.
TYPICAL_LIMIT = 0.16


@dataclass(frozen=True)
class Group:
    weights: Sequence[str]
    error: Distance
    """The error in the model's results with only these weights quantised."""

    def is_acceptable(self, slack: float) -> bool:
        limit = min(max(LIMIT_PER_WEIGHT * len(self.weights), LEAST_LIMIT), GREATEST_LIMIT)
        return self.error.largest <= slack * limit and self.error.typical <= slack * TYPICAL_LIMIT

    @property
    def harm(self) -> float:
        return max(self.error.largest / LEAST_LIMIT, self.error.typical / TYPICAL_LIMIT)


def spoiling(
    weights: Sequence[str], error_of: Callable[[Sequence[str]], Distance], slack: float = 1
) -> list[Group]:
    """The groups of weights to leave unquantised, so that all others together are acceptable."""
    measured: dict[tuple[str, ...], Group] = {(): Group((), Distance())}

    def group(*names: str) -> Group:
        if names not in measured:
            measured[names] = Group(names, error_of(names))
        return measured[names]

    kept, left_out = [group(*weights)], list[Group]()
    while not group(*(weight for part in kept for weight in part.weights)).is_acceptable(slack):
        worst = max(kept, key=lambda part: part.harm)
        place, middle = kept.index(worst), len(worst.weights) // 2
        if middle and len(measured) < MOST_RUNS:
            kept[place : place + 1] = group(*worst.weights[:middle]), group(*worst.weights[middle:])
        else:
            left_out.append(kept.pop(place))
    return left_out
