"""Which kernels can run band by band, what part of each a band needs, and what that gains."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from xdsl.ir import Block

from ....dialects.index import product
from ....dialects.kernel import AttentionOp, ContractOp, DotOp, LoopOp, MapOp, kernel_of
from ...target.cpu import Target
from ..axes import Axes, extent_of
from ..fusion.inlining import all_loads_of

SAMPLE, ROW, COLUMN = range(3)
# Threads share out the bands first, which is cheaper than sharing the kernels within a band.
FEWEST_BANDS = 8
MOST_KERNELS, MOST_ROWS = 6, 256
# A wide image may be cut across too, into pieces of up to so many columns.
PIECE_COLUMNS = 128, 64, 32


@dataclass(frozen=True)
class Footprint:
    """The positions that a reader at `p` needs: from `stride * p + low` to `stride * p + high`."""

    stride: int = 1
    low: int = 0
    high: int = 0

    def length_for(self, positions: int) -> int:
        return (positions - 1) * self.stride + self.high - self.low + 1


@dataclass(frozen=True)
class Link:
    kernel: MapOp
    footprints: dict[int, Footprint]
    """How the next kernel reads this one, in each dimension in which both can be cut."""

    @cached_property
    def shape(self) -> list[int]:
        """The shape of one sample of the kernel's result."""
        return [1, *(extent.evaluate({}) for extent in self.kernel.extents[ROW:])]

    def bytes_of(self, shape: Sequence[int]) -> int:
        return math.prod(shape) * self.kernel.result.type.dtype.bits // 8

    @property
    def is_convolution(self) -> bool:
        dot = self.kernel.product  # whose last two axes are one run of channels
        return len(dot.axes) > 2 if isinstance(dot, DotOp) else self.kernel.convolution is not None

    @cached_property
    def instructions(self) -> int:
        """How many vector instructions one vector of results takes."""
        steps = sum(product(loop.extents).evaluate({}) for loop in _loops(self.kernel))
        per_step = dot.per_word if isinstance(dot := self.kernel.product, DotOp) else 1
        return steps // per_step + len(self.kernel.block.ops)

    @cached_property
    def weight_bytes(self) -> int:
        if self.kernel.product is None:
            return 0
        return self.kernel.product.rhs.source_type.bytes.constant or 0


@dataclass(frozen=True)
class Plan:
    chain: Sequence[Link]
    """The kernels, from the last to the first."""
    lengths: dict[int, int]
    """The length of the last kernel's band, in each dimension that is cut."""

    @property
    def counts(self) -> list[int]:
        return [-(-self.chain[0].shape[n] // length) for n, length in self.lengths.items()]

    @cached_property
    def shapes(self) -> list[list[int]]:
        """The shape of each kernel's band."""
        shapes, lengths = [], self.lengths
        for link in self.chain:
            lengths = {
                n: min(link.footprints[n].length_for(length), link.shape[n])
                for n, length in lengths.items()
            }
            shapes.append([lengths.get(n, extent) for n, extent in enumerate(link.shape)])
        return shapes

    @property
    def stack_bytes(self) -> int:
        return sum(map(Link.bytes_of, self.chain[1:], self.shapes[1:]))

    def gain(self, target: Target) -> float:
        """The cycles that the plan saves. An odd band counts as two, as it leaves threads idle."""
        bands = -(-math.prod(self.counts) // 2) * 2
        saved = sum(link.bytes_of(link.shape) for link in self.chain[1:])
        weights = sum(link.weight_bytes for link in self.chain)
        if weights > target.machine.scratch_bytes // 2:  # then each band fetches them again
            saved -= weights * bands
        repeated = sum(
            (math.prod(shape) * bands - math.prod(link.shape)) * link.instructions
            for link, shape in zip(self.chain, self.shapes, strict=True)
        )
        return (
            saved / target.machine.l3_bytes_per_cycle - repeated * target.cycles() / target.lanes()
        )


def best_plan(last: MapOp, target: Target) -> Plan | None:
    """The best plan that ends with `last`, counting what the kernels before it can gain too.

    In a run of inverted bottlenecks, that puts the ends of the plans at the narrow tensors.
    """
    chain = [_as_last(last)]
    while len(chain) < 2 * MOST_KERNELS and (link := _link_before(chain[-1].kernel, target)):
        chain.append(link)
    # What the kernels from each place on can gain together, and the plan at that place.
    best: dict[int, tuple[float, Plan | None]] = {len(chain): (0, None)}
    for n in reversed(range(len(chain))):
        options: list[tuple[float, Plan | None]] = [(best[n + 1][0], None)]
        for end in range(n + 2, min(n + MOST_KERNELS, len(chain)) + 1):
            plans = _plans([_as_last(chain[n].kernel), *chain[n + 1 : end]], target)
            options += ((plan.gain(target) + best[end][0], plan) for plan in plans)
        best[n] = max(options, key=lambda option: option[0])
    return best[0][1]


def _as_last(kernel: MapOp) -> Link:
    return Link(kernel, dict.fromkeys(_cuttable(kernel), Footprint()))


def _plans(chain: Sequence[Link], target: Target) -> Iterator[Plan]:
    if not any(link.is_convolution for link in chain):
        return
    _, height, width, *_ = chain[0].shape
    cuts: list[dict[int, int]] = [{}]
    if all(COLUMN in link.footprints for link in chain):
        pieces = (-(-width // most) for most in PIECE_COLUMNS if most < width)
        cuts += [{COLUMN: -(-width // n)} for n in pieces]
    for cut in cuts:
        for rows in range(1, min(height, MOST_ROWS) + 1):
            plan = Plan(chain, {ROW: rows} | cut)
            if (
                plan.stack_bytes > target.machine.scratch_bytes
                or math.prod(plan.counts) < FEWEST_BANDS
            ):
                break
            yield plan


def _loops(kernel: MapOp) -> list[LoopOp]:
    return [op for op in kernel.block.ops if isinstance(op, LoopOp)]


def _cuttable(kernel: MapOp) -> list[int]:
    """The dimensions to cut bands from, if each sample has a constant size and the same weights."""
    sizes = [*kernel.extents[ROW:], *(extent for loop in _loops(kernel) for extent in loop.extents)]
    if not all(size.constant for size in sizes):
        return []
    dimensions = [n for n in (ROW, COLUMN) if n < len(kernel.axes) - 1 and kernel.extents[n] != 1]
    match kernel.product:
        case AttentionOp() | ContractOp(tiled=[_, *_]):
            return []
        case ContractOp(rhs=weights) | DotOp(rhs=weights):
            if kernel.axes[SAMPLE] in weights.axes:
                return []
            return [n for n in dimensions if kernel.axes[n] not in weights.axes]
    return dimensions


def _link_before(reader: MapOp, target: Target) -> Link | None:
    """A producer to add to the chain: only `reader` reads it, and it is too large for the cache."""
    for source in reader.inputs():
        kernel = source.owner
        if not isinstance(kernel, MapOp) or kernel.parent is not reader.parent:
            continue
        if any(kernel_of(use.operation) is not reader for use in source.uses):
            continue
        alone = _as_last(kernel)
        if (
            ROW not in alone.footprints
            or alone.bytes_of(alone.shape) <= target.machine.scratch_bytes
        ):
            continue
        both = (n for n in _cuttable(reader) if n in alone.footprints)
        footprints = {n: x for n in both if (x := _footprint(kernel, reader, n))}
        if ROW in footprints:
            return Link(kernel, footprints)
    return None


def _footprint(kernel: MapOp, reader: MapOp, dimension: int) -> Footprint | None:
    """The footprint of `reader` in `kernel`, from trying each position: the sizes are constant."""
    axes, loads = Axes(), all_loads_of(kernel)
    indices = (load.index(axes) for load in loads)
    (sample, position), *others = {(index[SAMPLE], index[dimension]) for index in indices}
    if others or sample != axes[reader.axes[SAMPLE]]:
        return None
    if kernel.extents[SAMPLE] != reader.extents[SAMPLE]:
        return None
    along = reader.axes[dimension]
    taps = [axis for axis in loads[0].axes if axis not in reader.axes]
    varying = [along, *(tap for tap in taps if position.depends_on(axes[tap]))]
    variables = [variable for axis in varying for variable in axes[axis].variables]
    is_gathered = not all(isinstance(axis.owner, Block) for axis in varying)
    if is_gathered or set(position.variables) != set(variables):
        return None
    grids = np.indices([extent_of(axis).evaluate({}) for axis in varying], sparse=True)
    read = position.evaluate(dict(zip(variables, grids, strict=True))).reshape(grids[0].size, -1)
    stride = max(int(np.median(np.diff(read.min(axis=1)))), 0)
    shifts = read - stride * np.arange(len(read))[:, None]
    return Footprint(stride, int(shifts.min()), int(shifts.max()))
