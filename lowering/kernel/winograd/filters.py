"""Which filters are safe with Winograd's method, and how much each of their inputs counts.

A result's rounding error follows all the inputs of its tile. At run time, guard.py makes sure that
they are no larger than those of its own window. That is enough only if the result draws on the
whole window, and if nobody can expect it to be exact. A filter is [taps, inputs, outputs] here.
"""

import numpy as np

# With these two, nothing overflows in the transforms of a patch whose sum of squares is finite.
LARGEST_WEIGHT = 2.0**16
LEAST_IMPORTANCE = 2.0**-30
# Beside its neighbours, so small a weight is as good as masked. One in 5,000 normal numbers is.
NEGLIGIBLE = 2.0**-12
# Less than one tap of nine.
MOST_NEGLIGIBLE = 1 / 16
# Far more than chance gives, or rounding to float16.
MOST_ZEROS = 2.0**-10
# Weight decay leaves channels with weights so far below the others, and in no pattern.
DEAD_OUTPUT, DEAD_INPUT = 2.0**-12, 2.0**-24
# Sums of weights with so few bits are exact, and models compare them with `==`.
FEW_BITS = 12


def refusal(filter: np.ndarray) -> str | None:
    sizes = np.abs(filter)
    if sizes.max() > LARGEST_WEIGHT:
        return "its weights are so large that the transforms could overflow"
    used = sizes[:, sizes.any((0, 2))][:, :, sizes.any((0, 1))]
    if not used.size or (used == 0).mean() > MOST_ZEROS or _is_masked(used):
        return "its weights are sparse or masked, so a result may need only a part of its window"
    _, exponents = np.frexp(used.max((0, 1)))
    steps = np.ldexp(used, np.maximum(FEW_BITS - exponents, 0))
    if (steps == np.rint(steps)).all((0, 1)).any():
        return "its weights are whole numbers or simple fractions, whose sums must stay exact"
    return None


def importance(filter: np.ndarray) -> np.ndarray:
    """For each input channel, the magnitude of its weights relative to the largest channel's."""
    sizes = np.sqrt(np.square(_live_outputs(filter)).mean((0, 2)))
    return np.maximum(sizes / sizes.max(), LEAST_IMPORTANCE).astype(np.float32)


def _live_outputs(filter: np.ndarray) -> np.ndarray:
    """The weights of the output channels that are not dead, each scaled to a maximum of 1."""
    largest = np.abs(filter).max((0, 1))
    is_live = largest > DEAD_OUTPUT * float(largest.max())
    return filter[:, :, is_live] / largest[is_live]


def _is_masked(sizes: np.ndarray) -> bool:
    """Whether some output, or some input, has many weights that are next to nothing."""
    inputs = importance(sizes)
    is_live = inputs > DEAD_INPUT
    even = _live_outputs(sizes)[:, is_live] / inputs[is_live, None]
    is_negligible = even < NEGLIGIBLE * even.mean((0, 1))
    return any(is_negligible.mean(axes).max() > MOST_NEGLIGIBLE for axes in ((0, 1), (0, 2)))
