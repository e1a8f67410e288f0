"""The stages of an FFT, on a vector of signals that lie on the stack.

Stockham's order needs no permutation: a stage reads one side of the buffer and writes the other.
"""

import math

from xdsl.dialects import arith
from xdsl.dialects import math as ops
from xdsl.dialects.builtin import f64, i64
from xdsl.ir import SSAValue

from .....dialects.index import Expr, Index
from .....dialects.kernel.transforms import FOURIER_PRIMES, LONGEST_FOURIER, FourierOp
from ...builder import Cell, LoopBuilder
from .butterflies import Complex, butterfly

# Each stage is a trip through the buffer. A larger butterfly would not fit in the registers.
RADICES = 8, 4, *FOURIER_PRIMES


class Signals:
    """One signal in each lane. Slot 2k holds the real part of number k, and the next the other."""

    def __init__(self, b: LoopBuilder, op: FourierOp, width: int) -> None:
        self.b, self.length, self.mode = b, op.length, op.mode.data
        self.lanes, self.type = b.lanes(0, width, width), op.result.type.dtype.scalar
        self.sign = -1 if self.mode in ("forward", "from_real") else 1
        self.side: Index = 0
        most = self.length.constant or LONGEST_FOURIER
        # With room for the middle of a spectrum, and for the last square that is transposed.
        self._slots = 2 * (most + 1 + width)
        self._buffer = b.scratch(self.type, 2 * self._slots * width, "signals")
        # Reals are paired up, so their roots of unity are twice as close.
        self._fineness = 2 if self.mode in ("from_real", "to_real") else 1
        self._roots = [b.scratch(self.type, most * self._fineness, x) for x in ("cos", "sin")]
        self._tabulate_roots(self.length * self._fineness)

    def load(self, slot: Index) -> SSAValue:
        return self.b.load(self._buffer, self._offset(self.side, slot), self.lanes)

    def store(self, value: SSAValue, slot: Index) -> None:
        self.b.store(value, self._buffer, self._offset(self.side, slot), self.lanes)

    def transform(self) -> None:
        if self.mode == "to_real":  # a real signal has no imaginary part at 0 or in the middle
            for k in (0, self.length):
                self.store(self.b.constant(0, self.type), 2 * k + 1)
            self._untangle(self.length, 1)
        if self.length.constant is None:
            self._stages_of_a_power_of_two()
        else:
            self._stages(self.length.constant)
        if self.mode == "from_real":
            for part in (0, 1):  # the spectrum is periodic
                self.store(self.load(part), 2 * self.length + part)
            self._untangle(self.length + 1, 0.5)

    def _stages(self, rest: int) -> None:
        done = 1
        while rest > 1:
            radix = 4 if rest == 16 else next(n for n in RADICES if rest % n == 0)
            self._stage(radix, Expr.of(done), Expr.of(rest := rest // radix))
            done *= radix

    def _stages_of_a_power_of_two(self) -> None:
        b, most = self.b, LONGEST_FOURIER
        side, done = Cell(b, "side", self.side, 1), Cell(b, "done", 1, most)
        for radix in (4, 2):
            with b.as_long_as(
                lambda: b.compare("sle", b.index(done.get() * radix), b.index(self.length))
            ):
                self.side, so_far = side.get(), done.get()
                self._stage(radix, so_far, b.let(self.length // (so_far * radix), most))
                side.set(self.side)
                done.set(so_far * radix)
        self.side = side.get()

    def _stage(self, radix: int, done: Expr, rest: Expr) -> None:
        """Joins radix * rest transforms of length `done` into `rest` longer ones."""
        b = self.b
        with b.loop(done, "low") as low:
            roots = [self._root(low * k * rest * self._fineness) for k in range(1, radix)]
            with b.loop(rest, "j") as j:
                first, *others = (self._get((low * radix + k) * rest + j) for k in range(radix))
                if done != 1:
                    others = [x.rotated(*root) for x, root in zip(others, roots, strict=True)]
                for high, value in enumerate(butterfly([first, *others], self.sign)):
                    self._put(value, (high * done + low) * rest + j)
        self.side = 1 - self.side

    def _untangle(self, count: Expr, scale: float) -> None:
        """Converts between a real signal's spectrum, and that of its pairs as complex numbers."""
        with self.b.loop(count, "k") as k:
            own, mirrored = self._get(k), self._get(self.length - k).conjugate
            value = own + mirrored + (own - mirrored).rotated(*self._root(k)).turned(self.sign)
            self._put(value.scaled(scale), k)
        self.side = 1 - self.side

    def _tabulate_roots(self, count: Expr) -> None:
        b = self.b

        def as_float(x: Expr) -> SSAValue:
            integer = b.apply(arith.IndexCastOp, b.index(x), result=i64)
            return b.apply(arith.SIToFPOp, integer, result=f64)

        step = b.div(self.sign * math.tau, as_float(count))
        for lanes in b.vectors(count, self.lanes.width):
            # The angles of the second half count back from 0, and so round less.
            k, whole = as_float(lanes.position), as_float(count)
            angle = b.mul(b.select(b.compare("ogt", b.add(k, k), whole), b.sub(k, whole), k), step)
            for op, table in zip((ops.CosOp, ops.SinOp), self._roots, strict=True):
                value = b.apply(op, angle)
                if self.type != f64:
                    value = b.apply(arith.TruncFOp, value, result=self.type)
                b.store(value, table, lanes.position, lanes)

    def _root(self, n: Expr) -> list[SSAValue]:
        return [self.b.load(table, n) for table in self._roots]

    def _get(self, k: Expr) -> Complex:
        return Complex(self.b, self.load(2 * k), self.load(2 * k + 1))

    def _put(self, value: Complex, k: Expr) -> None:
        for slot, part in enumerate((value.real, value.imag)):
            self.b.store(part, self._buffer, self._offset(1 - self.side, 2 * k + slot), self.lanes)

    def _offset(self, side: Index, slot: Index) -> Expr:
        return self.lanes.lane + (side * self._slots + slot) * self.lanes.width
