"""How a convolution's window moves along one axis of its input.

A transposed convolution adds `x[i] * w[t]` to the result at `i * stride + t * dilation`. The taps
that can meet in one result form a phase, and each phase is a plain convolution. With a stride of 2:

    y[2 * q]     = x[q - 1] * w[2] + x[q] * w[0]
    y[2 * q + 1] =                   x[q] * w[1]

So no zeros are multiplied but those of the padding.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

from ....dialects.index import Expr, Index, at_most, ceil_div, maximum


@dataclass(frozen=True)
class Window:
    """A window along one axis. Each of its positions gives one result for each of the `phases`."""

    positions: Expr
    taps: Expr
    padding: Index
    stride: int = 1
    dilation: int = 1
    phases: range = range(1)
    weight_at: Callable[[Expr, Expr], Expr] = lambda tap, phase: tap

    @property
    def reach(self) -> Expr:
        return (self.positions - 1) * self.stride + maximum(self.taps - 1, 0) * self.dilation + 1


@dataclass(frozen=True)
class Phases:
    """One axis of a transposed convolution, with a result that is `extent` long.

    The results of all phases are interleaved in a line, of which the first few are `cropped`.
    """

    extent: Expr
    taps: Expr
    padding: int
    stride: int
    dilation: int

    @property
    def count(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def cropped(self) -> int:
        return self.padding - self._skipped * self.stride

    @property
    def length(self) -> Expr:
        """The length of the line."""
        return self._positions * self.stride + self._overhang

    @property
    def has_gaps(self) -> bool:
        """Whether there may be results that no tap reaches."""
        return self.stride != 1 and not (self.dilation == 1 and at_most(self.stride, self.taps))

    def place(self, position: Expr, phase: Expr) -> Expr:
        """Where a result lies in the line."""
        return position * self.stride + phase * self.dilation

    def windows(self, apart: bool = False) -> list[Window]:
        """A window for each run of phases with equally many taps, or for each phase `apart`."""
        runs = groupby(
            range(self.count), lambda n: (ceil_div(self.taps - n, self.count), apart * n)
        )
        return [self._window(taps, list(phases)) for (taps, _), phases in runs if taps != 0]

    def _window(self, taps: Expr, phases: list[int]) -> Window:
        dilation = self.dilation * self.count // self.stride
        return Window(
            self._positions,
            taps,
            (taps - 1) * dilation - self._skipped,
            dilation=dilation,
            phases=range(phases[0], phases[-1] + 1),
            weight_at=lambda tap, phase: (taps - 1 - tap) * self.count + phase,
        )

    @property
    def _overhang(self) -> int:
        """How far a position's last phase lies beyond that position's own part of the line."""
        return max((self.count - 1) * self.dilation + 1 - self.stride, 0)

    @property
    def _skipped(self) -> int:
        """The number of leading positions of which the padding drops every result."""
        return max(self.padding - self._overhang, 0) // self.stride

    @property
    def _positions(self) -> Expr:
        return (self.extent - 1 + self.cropped) // self.stride + 1
