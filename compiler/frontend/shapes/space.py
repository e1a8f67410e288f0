"""The dynamic sizes of a graph, and what holds at which of their values.

A condition is a SymPy formula in export's symbols. A point gives each named size a value.
"""

import copy
import math
import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

import sympy
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from ..torch_compat import ValueRanges, bound_sympy, int_oo
from .expressions import as_python, evaluate
from .inputs import TensorInput
from .sizes import Sizes, as_affine

Condition: TypeAlias = Any
# In the order of `Space.names`.
Point: TypeAlias = tuple[int, ...]

# How far above their least values sizes are searched. What fails only in the first half is a
# condition on small sizes.
_STEPS = [*range(40), *sorted({round(40 * 1.06**n) for n in range(68)})]
_FAR_STEPS = [(1 << n) + more for n in range(11, 20) for more in (0, 1)]
_SMALL = 1024
_MOST_SIZES_COMBINED, _MOST_CASES = 4, 400


@dataclass(frozen=True)
class Values(Mapping[str, Any]):
    """The values of export's symbols, computed lazily, since there may be hundreds."""

    find: Callable[[str], Any]
    from_data: int = 3
    """The value to assume for every data-dependent size."""

    def __getitem__(self, name: str) -> Any:
        try:
            return self.find(name)
        except KeyError:
            if re.fullmatch(r"[a-z]+\d+", name) and name not in SYMPY_INTERP:
                return self.from_data
            raise

    def __iter__(self) -> Iterator[str]:
        return iter(())

    def __len__(self) -> int:
        return 0


class Space:
    def __init__(self, sizes: Sizes, inputs: Sequence[TensorInput]) -> None:
        self._sizes, self.names = sizes, list(sizes.least_wanted)
        self._positions = {name: n for n, name in enumerate(self.names)}
        self.least: Point = tuple(max(least, 1) for least in sizes.least_wanted.values())
        self._most = [sizes.most_wanted[name] for name in self.names]
        self.empty = frozenset[int]()
        """The positions of the sizes that are 0 throughout this space. No other size is ever 0."""
        self.may_be_empty = {self._positions[name] for name in sizes.may_be_empty}
        shapes = [x for input in inputs for x in input.node.meta["val"].shape]
        dynamic = [extent for extent in shapes if not isinstance(extent, int)]
        self.symbols = {symbol for extent in dynamic for symbol in extent.node.expr.free_symbols}
        self._fixed: Sequence[Condition] = ()
        self._holds: dict[tuple[Condition, Point], bool] = {}
        traced: dict[str, int] = {}
        for extent in dynamic:
            if (found := as_affine(sizes.of(extent))) is not None and extent.node.hint:
                size, scale, offset = found
                traced[size.name] = (extent.node.hint - offset) // scale
        self.example: Point = tuple(traced.get(x, sizes.ranges[x].least) for x in self.names)

    def around(self, example: Point, fixed: Sequence[Condition]) -> "Space":
        """The subspace in which `fixed` holds, for a trace at another example point."""
        part = copy.copy(self)
        part.example, part._fixed = example, fixed
        part.empty = frozenset(n for n, value in enumerate(example) if value == 0)
        part.least = tuple(least * (n not in part.empty) for n, least in enumerate(self.least))
        part._most = [0 if n in part.empty else most for n, most in enumerate(self._most)]
        return part

    def admits(self, point: Point) -> bool:
        return all(a <= x <= b for a, x, b in zip(self.least, point, self._most, strict=True))

    @property
    def ranges(self) -> dict[str, tuple[int, int | None]]:
        ends = zip(self.names, self.least, self._most, strict=True)
        return {name: (a, None if b == math.inf else int(b)) for name, a, b in ends}

    def narrowed(self, conditions: Sequence[Condition]) -> "Space":
        """A copy with each range cut to where the conditions on that size alone can hold."""
        part, own = copy.copy(self), dict[int, list[Condition]]()
        for condition in conditions:
            if len(sizes := self.sizes_in(condition)) == 1:
                own.setdefault(sizes[0], []).append(condition)
        for n, listed in own.items():
            least = part.least[n]
            while least < self.example[n] and not self.all_hold(
                listed, self.example_with(n, least)
            ):
                least += 1
            most = min(self._most[n], *(self._last_that_holds(x, n) for x in listed))
            part.least = (*part.least[:n], least, *part.least[n + 1 :])
            part._most = [*part._most[:n], most, *part._most[n + 1 :]]
        return part

    def _last_that_holds(self, condition: Condition, n: int) -> float:
        """The last value of size `n` at which the condition holds.

        It is infinite unless the condition is proved to fail for all larger values.
        """
        values = range(self.example[n], 1 << 40)
        end = values[0] + bisect(
            values, False, key=lambda x: not self.holds(condition, self.example_with(n, x))
        )
        beyond = copy.copy(self)
        beyond.least = (*self.least[:n], end, *self.least[n + 1 :])
        is_bound = values[0] < end <= min(values[-1], self._most[n])
        return (
            end - 1 if is_bound and beyond.proves(sympy.Not(condition), by_cases=True) else math.inf
        )

    def example_with(self, n: int, value: int) -> Point:
        return (*self.example[:n], value, *self.example[n + 1 :])

    def mixed_corners(self) -> Iterator[Point]:
        """Yields a few points, so that each size is at its minimum while each other is not."""
        yield self.least
        ends = list(enumerate(zip(self.least, self.example, strict=True)))
        for bit, side in product(range(len(ends).bit_length()), (0, 1)):
            yield tuple(pair[n >> bit & 1 == side] for n, pair in ends)

    def values(self, point: Point) -> Values:
        def find(symbol: str) -> int:
            size = self._sizes.meanings[symbol]
            return int(size.evaluate({x: point[self._positions[x.name]] for x in size.variables}))

        return Values(find)

    def holds(self, condition: Condition, point: Point) -> bool:
        if (condition, point) not in self._holds:
            try:
                self._holds[condition, point] = bool(evaluate(condition, self.values(point)))
            except (ArithmeticError, ValueError):  # some size has no meaning there
                self._holds[condition, point] = False
        return self._holds[condition, point]

    def all_hold(self, conditions: Iterable[Condition], point: Point) -> bool:
        return all(self.holds(condition, point) for condition in conditions)

    def sizes_in(self, condition: Condition) -> list[int]:
        """The positions in a point of the sizes that the condition uses."""
        meanings = (self._sizes.meanings[str(symbol)] for symbol in condition.free_symbols)
        used = {variable.name for meaning in meanings for variable in meaning.variables}
        return sorted(self._positions[name] for name in used)

    def is_about_small_sizes(self, condition: Condition) -> bool:
        """Whether the condition fails only while all sizes are small.

        `n % 3 != 0` and `n <= 512` are not of that kind.
        """
        steps = (tuple(least and least + step for least in self.least) for step in _STEPS)
        failing = [n for n, point in enumerate(steps) if not self.holds(condition, point)]
        is_one_run = bool(failing) and failing[-1] - failing[0] == len(failing) - 1
        return is_one_run and _STEPS[failing[-1]] < _SMALL

    def counterexamples(
        self, condition: Condition, given: Sequence[Condition], is_far: bool = False
    ) -> list[Point]:
        """Some points where `condition` fails and `given` holds, nearest to the example first."""
        steps = _STEPS + _FAR_STEPS + _steps_near(condition, self.least) if is_far else _STEPS
        failing = (
            x for x in self._lines(self.sizes_in(condition), steps) if not self.holds(condition, x)
        )
        points = [x for x in dict.fromkeys(failing) if self.all_hold([*self._fixed, *given], x)]
        return sorted(points, key=self._distance)

    def _lines(self, moving: Sequence[int], steps: Sequence[int]) -> Iterator[Point]:
        """Yields points that sweep the `moving` sizes up from their minimums, singly and together.

        The other sizes stay at their minimums or at the example's values.
        """
        is_few = len(self.names) <= _MOST_SIZES_COMBINED
        corners = product(*zip(self.example, self.least, strict=True))
        starts = list(corners) if is_few else [self.example, self.least]
        lines = [[n] for n in moving] if 1 < len(moving) <= _MOST_SIZES_COMBINED else []
        for line in (*lines, moving):
            for start in dict.fromkeys(self._moved(x, line, 0) for x in starts):
                yield from (self._moved(start, line, step) for step in steps)

    def _moved(self, start: Point, line: Sequence[int], step: int) -> Point:
        point = list(start)
        for n in line:
            point[n] = int(min(self.least[n] + step, self._most[n]))
        return tuple(point)

    def _distance(self, point: Point) -> float:
        return sum(abs(math.log(a / b)) for a, b in zip(point, self.example, strict=True) if a != b)

    def proves(self, condition: Condition, by_cases: bool = False) -> bool:
        """Whether the condition provably holds at every point from `least` up."""
        waiting = [{symbol: self._range(symbol) for symbol in condition.free_symbols}]
        for _ in range(_MOST_CASES if by_cases else 1):
            ranges = waiting.pop()
            if (verdict := _verdict(condition, ranges)) is False:
                return False
            if verdict is None:
                if not (halves := _halves(condition, ranges)):
                    return False
                waiting += halves
            if not waiting:
                return True
        return False

    def _range(self, symbol: sympy.Symbol) -> ValueRanges[Any]:
        found = as_affine(self._sizes.meanings[str(symbol)])
        assert found is not None
        size, scale, offset = found
        n = self._positions[size.name]
        most = int_oo if self._most[n] == math.inf else scale * self._most[n] + offset
        return ValueRanges(scale * self.least[n] + offset, most)

    def text(self, condition: Condition) -> str:
        """The condition as text, with the sizes' names in place of export's symbols."""

        def named(symbol: re.Match[str]) -> str:
            size = self._sizes.meanings[symbol[0]]
            return str(size) if str(size).isidentifier() else f"({size})"

        return re.sub(r"\bs\d+\b", named, as_python(condition))


def _steps_near(condition: Condition, least: Point) -> list[int]:
    """The steps from `least` to near each constant in the condition, as 4096 in `n != 4096`."""
    numbers = (abs(int(x)) + more for x in condition.atoms(sympy.Integer) for more in (0, 1, -1))
    return sorted({x - start for x in numbers for start in set(least) if start < x < 1 << 40})


def _verdict(condition: Condition, ranges: dict[Any, ValueRanges[Any]]) -> bool | None:
    try:
        bounds = bound_sympy(condition, ranges)
    except (ArithmeticError, AssertionError, LookupError, NotImplementedError, AttributeError):
        return None
    return bool(bounds.lower) if bounds.is_singleton() else None


def _halves(condition: Condition, ranges: dict[Any, ValueRanges[Any]]) -> list[dict[Any, Any]]:
    """Splits a range that some undecided comparison depends on."""
    comparisons = sorted(condition.atoms(sympy.Rel), key=lambda x: (len(x.free_symbols), str(x)))
    undecided = (x for x in comparisons if _verdict(x, ranges) is None)
    for symbol in (s for x in undecided for s in sorted(x.free_symbols, key=str)):
        lower, upper = ranges[symbol].lower, ranges[symbol].upper
        if lower != upper:
            middle = max(2 * lower - 1, lower) if upper > 2 * lower else (lower + upper) // 2
            parts = ValueRanges(middle + 1, upper), ValueRanges(lower, middle)
            return [ranges | {symbol: part} for part in parts]
    return []
