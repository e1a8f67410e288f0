"""A builder of level 3 loops and memory accesses, so that a schedule reads like its loop nest.

Positions stay symbolic `Expr`s until they reach a load or a store. That is how the builder can
tell a contiguous vector access from a broadcast or a gather.
"""

from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial, reduce

from xdsl.dialects import arith, memref, scf, vector
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    IndexType,
    MemRefType,
    UnitAttr,
    bf16,
    f16,
    f32,
    i1,
    i8,
    i32,
)
from xdsl.ir import Attribute, Block, Region, SSAValue

from ...dialects import index, native
from ...dialects.index import Atom, Expr, Index, Shape, Var, at_most
from ...dialects.syntax import identifier
from ...dialects.tensor import DType, type_of
from .emitter import Emitter, element_type, lanes_of, with_lanes

INDEX = IndexType()
HALVES = f16, bf16
# Marks a loop for LLVM to unroll, which is much cheaper than building each copy here.
UNROLL = "unroll"
# A longer sum is computed from one that is known, if there is such.
MOST_TERMS = 8
# Up to this stride, to load all that lies between the lanes and shuffle it beats a gather.
LONGEST_SHUFFLED_STRIDE = 4
# A mask has to fit in one word on its way to LLVM.
WIDEST_MASK = 64


@cache
def buffer_type(element: Attribute) -> MemRefType:
    return MemRefType(element, [DYNAMIC_INDEX])


def buffer_for(tensor: SSAValue) -> MemRefType:
    return buffer_type(type_of(tensor).dtype.stored)


@dataclass(frozen=True)
class Lanes:
    """One vector's worth of a loop."""

    position: Expr
    """The loop's index, in terms of `lane`."""
    lane: Expr
    width: int
    mask: SSAValue | None
    """The lanes that are inside the loop, or None if all are."""


class LoopBuilder(Emitter):
    """Builds one function. Its last parameters hold the dynamic sizes."""

    def __init__(
        self,
        parameters: Sequence[tuple[str | None, Attribute]],
        sizes: Sequence[str] = (),
        on_request: Container[str] = (),
    ) -> None:
        """Takes a parameter for each of `sizes`. Any other size becomes one when it is read.

        So does a long sum of the sizes in `on_request`.
        """
        super().__init__([*parameters, *((identifier(name), INDEX) for name in sizes)])
        self.own_stack_bytes = self.callee_stack_bytes = 0
        variables = (Var(name, is_size=True) for name in sizes)
        values = self.entry.args[len(parameters) :]
        self._variables: dict[Var, SSAValue] = dict(zip(variables, values, strict=True))
        self._known: dict[Expr, SSAValue] = {}
        self._definitions: dict[Var, Expr] = {}
        self._on_request, self._long_sums = on_request, deque[Expr](maxlen=4)
        self.requested: dict[Expr, SSAValue] = {}
        """The parameters added on demand, by expression. They follow those for `sizes`."""

    # Indices

    def bind(self, value: SSAValue, extent: Index) -> Expr:
        """Let expressions refer to `value`, which lies in `[0, extent)`."""
        expr = index.axis(f"v{len(self._variables)}.", extent)
        self._variables.update(dict.fromkeys(expr.variables, value))
        return expr

    def define_size(self, name: str, value: SSAValue) -> None:
        self._variables[Var(name, is_size=True)] = value

    def let(self, expr: Expr, extent: Index) -> Expr:
        """Binds `expr` to a new variable, which hides how it was computed and keeps its range."""
        return expr if expr.constant is not None else self.bind(self.index(expr), extent)

    def within(self, expr: Expr, extent: Index) -> Expr:
        """Like `let`, but a vector access still sees how `expr` steps from lane to lane."""
        if index.lies_within(expr, Expr.of(extent)):
            return expr
        bound = self.bind(self.index(expr), extent)
        self._definitions.update(dict.fromkeys(bound.variables, expr))
        return bound

    def index(self, expr: Index) -> SSAValue:
        expr = Expr.of(expr)
        if expr.constant is not None:
            return self.constant(expr.constant, INDEX)
        if expr not in self._known and len(expr.terms) > MOST_TERMS:
            if (known := self._known_part(expr)) is not None:
                rest = expr - known
                value = self.requested.get(known) or self._known[known]
                self._known[expr] = value if rest == 0 else self.add(value, self.index(rest))
            self._long_sums.append(expr)
        if expr not in self._known:
            terms = [
                reduce(
                    self.mul, [*map(self._atom, atoms), *[self.index(c)] * (c != 1 or not atoms)]
                )
                for atoms, c in expr.terms
            ]
            # Scalars first, so that only one sum has to be widened to a vector.
            self._known[expr] = reduce(
                self.add, sorted(terms, key=lambda term: lanes_of(term) or 0)
            )
        return self._known[expr]

    def _known_part(self, expr: Expr) -> Expr | None:
        """A part of a long sum whose value exists already.

        Where hundreds of ragged inputs are joined, each offset would be a sum of hundreds.
        """
        outer = Expr(tuple(x for x in expr.terms if x[0] and all(map(self._is_on_request, x[0]))))
        if len(outer.terms) > MOST_TERMS:
            self._request(outer)
            return outer
        recent = (x for x in reversed(self._long_sums) if x in self._known)
        return next((x for x in recent if len((expr - x).terms) < len(expr.terms) // 2), None)

    def _is_on_request(self, atom: Atom) -> bool:
        return all(x.is_size and x.name in self._on_request for x in Expr.of(atom).variables)

    def _request(self, expr: Expr) -> SSAValue:
        if expr not in self.requested:
            self.requested[expr] = self.entry.insert_arg(INDEX, len(self.entry.args))
            if len(expr.variables) == 1:
                self.requested[expr].name_hint = identifier(str(expr).lstrip("%?"))
        return self.requested[expr]

    def _atom(self, atom: Atom) -> SSAValue:
        if isinstance(atom, Var):
            return self._variables.get(atom) or self._request(Expr.of(atom))
        lhs = self.index(atom.lhs)
        if atom.function in ("min", "max"):
            op = arith.MinSIOp if atom.function == "min" else arith.MaxSIOp
            return self.apply(op, lhs, self.index(atom.rhs))
        divisor = self.index(index.maximum(atom.rhs, 1))  # an empty tensor must not trap
        if at_most(0, atom.lhs):
            return self.apply(
                arith.DivUIOp if atom.function == "div" else arith.RemUIOp, lhs, divisor
            )
        quotient = self.apply(arith.FloorDivSIOp, lhs, divisor)
        return quotient if atom.function == "div" else self.sub(lhs, self.mul(quotient, divisor))

    # Control flow

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outer = self.block, self._known
        self.block, self._known = block, dict(self._known)
        yield
        if not isinstance(block.last_op, scf.YieldOp | scf.ConditionOp):
            self.emit(scf.YieldOp())
        self.block, self._known = outer

    def _for(
        self, start: SSAValue, stop: SSAValue, carried: Sequence[SSAValue], name: str, unroll: bool
    ) -> scf.ForOp:
        block = Block(arg_types=[INDEX, *(value.type for value in carried)])
        block.args[0].name_hint = name
        loop = self.emit(scf.ForOp(start, stop, self.index(1), carried, block))
        if unroll and isinstance(stop.owner, arith.ConstantOp):
            loop.attributes[UNROLL] = UnitAttr()
        return loop

    @contextmanager
    def loop(self, count: Index, name: str = "i", unroll: bool = False) -> Iterator[Expr]:
        if count == 1:
            yield Expr()
            return
        block = self._for(self.index(0), self.index(count), [], name, unroll).body.block
        with self._inside(block):
            yield self.bind(block.args[0], count)

    def fold(
        self,
        count: Index,
        initial: Sequence[SSAValue],
        step: Callable[[Expr, Sequence[SSAValue]], Sequence[SSAValue]],
        name: str = "k",
        unroll: bool = False,
    ) -> Sequence[SSAValue]:
        """A loop that carries values in registers: `step` gets them, and returns the next ones."""
        if count == 0:
            return initial
        if count == 1:
            return step(Expr(), initial)
        loop = self._for(self.index(0), self.index(count), initial, name, unroll)
        position, *carried = loop.body.block.args
        with self._inside(loop.body.block):
            self.emit(scf.YieldOp(*step(self.bind(position, count), carried)))
        return loop.results

    @contextmanager
    def as_long_as(self, condition: Callable[[], SSAValue]) -> Iterator[None]:
        """A `while` loop. What changes from round to round is kept in a `Cell`."""
        before, after = Block(), Block()
        self.emit(scf.WhileOp([], [], Region(before), Region(after)))
        with self._inside(before):
            self.emit(scf.ConditionOp(condition()))
        with self._inside(after):
            yield

    @contextmanager
    def when(self, condition: SSAValue) -> Iterator[None]:
        block = Block()
        self.emit(scf.IfOp(condition, [], Region(block)))
        with self._inside(block):
            yield

    @contextmanager
    def tasks(self, grid: Shape) -> Iterator[Shape]:
        """The outermost loop, over the range of tasks in the function's first two parameters."""
        begin, end = self.entry.args[:2]
        block = self._for(begin, end, [], "task", unroll=False).body.block
        with self._inside(block):
            position = index.unflatten(self.bind(block.args[0], index.product(grid)), grid)
            yield tuple(map(self.let, position, grid))

    @contextmanager
    def task_groups(self, grid: Shape, most: int) -> Iterator[Shape]:
        """Like `tasks`, but takes up to `most` neighbours along the last axis at once.

        Gives the position of the first, and then their number.
        """
        if most == 1:
            with self.tasks(grid) as position:
                yield *position, Expr.of(1)
            return
        count = index.product(grid)
        begin, end = (self.bind(limit, count + 1) for limit in self.entry.args[:2])
        task = Cell(self, "task", begin, count)
        with self.as_long_as(lambda: self.compare("slt", self.index(task.get()), self.index(end))):
            first = self.let(task.get(), count)
            position = tuple(map(self.let, index.unflatten(first, grid), grid))
            left = index.minimum(end - first, grid[-1] - position[-1])
            length = self.let(index.minimum(left, most), most + 1)
            yield *position, length
            task.set(first + length)

    # Vectors

    def lanes(self, first: Index, width: int, count: Index) -> Lanes:
        """The lanes for `width` positions from `first`, masked to the first `count`."""
        type = with_lanes(INDEX, width)
        lane = self.bind(self.invariant(type, lambda: native.LanesOp(result_types=[type])), width)
        if at_most(width, count):
            return Lanes(lane + first, lane, width, None)
        mask = self.emit(vector.CreateMaskOp([self.index(count)], with_lanes(i1, width)))
        return Lanes(lane + first, lane, width, mask.mask_vector)

    def vectors(
        self, count: Index, width: int, group: int = 1, unroll: bool = False
    ) -> Iterator[Lanes]:
        """A loop that takes `group` vectors at a time, then single vectors, then a masked rest.

        The body of the `for` statement is emitted once for each of those parts that can occur.
        """
        done, rest = Expr(), Expr.of(count)
        for lanes in dict.fromkeys([group * width, width]):
            steps, rest = divmod(rest, lanes)
            if steps != 0:
                with self.loop(steps, "vector", unroll) as v:
                    yield self.lanes(done + v * lanes, lanes, lanes)
            done += steps * lanes
        if rest != 0:
            with self.when(self.compare("sgt", self.index(rest), 0)):
                yield self.lanes(done, width, rest)

    # Memory

    def scratch(self, element: Attribute, count: int, name: str) -> SSAValue:
        """A buffer on the thread's stack."""
        buffer = self.invariant(object(), lambda: memref.AllocaOp.get(element, 64, [count]))
        buffer.name_hint = name
        self.own_stack_bytes += count * getattr(element, "size", 8)
        return buffer

    def zeros(self, like: SSAValue, count: int, width: int) -> SSAValue:
        """A buffer of zeros on the stack, which a `select` can put in the place of `like`."""
        assert isinstance(like.type, MemRefType)
        buffer = self.scratch(like.type.element_type, count, "zeros")
        zero = self.constant(0, f32 if like.type.element_type in HALVES else like.type.element_type)
        for lanes in self.vectors(count, width):
            self.store(zero, buffer, lanes.position, lanes)
        return self.as_parameter(buffer)

    def as_parameter(self, buffer: SSAValue) -> SSAValue:
        """Casts scratch to the type that a tensor's buffer has."""
        assert isinstance(buffer.type, MemRefType)
        return self.emit(memref.CastOp.get(buffer, buffer_type(buffer.type.element_type))).dest

    def _varies(self, offset: Expr) -> bool:
        return any(not x.is_size and lanes_of(self._variables[x]) for x in offset.variables)

    def _start_and_stride(self, offset: Expr, lanes: Lanes) -> tuple[Expr, int | None]:
        """The offset of the first lane, and the constant step to the next, if there is one."""
        offset = offset.substitute(self._definitions)
        stride = (offset.stride(lanes.lane) or Expr()).constant or 0
        start = offset - lanes.lane * stride
        return start, None if self._varies(start) else stride

    def load(self, buffer: SSAValue, offset: Index, lanes: Lanes | None = None) -> SSAValue:
        """Loads a scalar if all lanes share `offset`, or else a vector. Halves widen to float32."""
        assert isinstance(buffer.type, MemRefType)
        if buffer.type.element_type == DType.u4.stored:
            return self._load_four_bits(buffer, Expr.of(offset), lanes)
        value = self.load_stored(buffer, Expr.of(offset), lanes)
        is_half = element_type(value) in HALVES
        return self.apply(arith.ExtFOp, value, result=f32) if is_half else value

    def words(self, buffer: SSAValue) -> SSAValue:
        return self.create(native.WordsOp, [buffer], buffer_type(i32))

    def _load_four_bits(self, buffer: SSAValue, offset: Expr, lanes: Lanes | None) -> SSAValue:
        word, place = divmod(offset, 8)
        shift = self.apply(arith.IndexCastOp, self.index(4 * place), result=i32)
        bits = self.apply(arith.ShRUIOp, self.load(self.words(buffer), word, lanes), shift)
        return self.apply(arith.TruncIOp, self.apply(arith.AndIOp, bits, 0xF), result=i8)

    def load_padded(
        self,
        buffer: SSAValue,
        at: Shape,
        shape: Shape,
        unproved: Sequence[int],
        lanes: Lanes | None,
    ) -> SSAValue:
        """Loads an element, or gives 0 if the index is out of bounds in an `unproved` dimension."""
        inside, offset = self.is_inside(at, shape, unproved), index.flatten(at, shape)
        if lanes is not None and lanes_of(inside) and self._varies(offset):
            mask = inside if lanes.mask is None else self.apply(arith.AndIOp, lanes.mask, inside)
            return self.load(buffer, offset, replace(lanes, mask=mask))
        nearest = list(at)
        for n in unproved:
            nearest[n] = index.minimum(index.maximum(at[n], 0), shape[n] - 1)
        value = self.load(buffer, index.flatten(nearest, shape), lanes)
        if (width := lanes_of(value)) and not lanes_of(inside):  # a mask needs no branch
            count = self.select(inside, self.index(width), 0)
            inside = self.emit(vector.CreateMaskOp([count], with_lanes(i1, width))).mask_vector
        return self.select(inside, value, 0)

    def is_inside(self, at: Shape, shape: Shape, dimensions: Sequence[int]) -> SSAValue:
        tests = (self.compare("ult", self.index(at[n]), self.index(shape[n])) for n in dimensions)
        return reduce(partial(self.apply, arith.AndIOp), tests)

    def load_stored(self, buffer: SSAValue, offset: Expr, lanes: Lanes | None) -> SSAValue:
        """Like `load`, but halves stay as they are."""
        assert isinstance(buffer.type, MemRefType)
        if lanes is None or not self._varies(offset):
            return self.create(
                memref.LoadOp, [buffer, self.index(offset)], buffer.type.element_type
            )
        type = with_lanes(buffer.type.element_type, lanes.width)
        first, stride = self._start_and_stride(offset, lanes)
        if stride != 1:
            if stride and abs(stride) <= LONGEST_SHUFFLED_STRIDE:
                if lanes.mask is None:
                    return self._load_strided(buffer, first, stride, lanes.width)
                if abs(stride) * lanes.width <= WIDEST_MASK:
                    return self._load_strided_under(lanes.mask, buffer, first, stride, lanes.width)
            operands = [buffer, self.index(offset), lanes.mask]
            return self.emit(native.GatherOp(operands=operands, result_types=[type])).result
        start = self.index(first)
        if lanes.mask is None:
            return self.create(vector.LoadOp, [buffer, start], type)
        return self.emit(
            vector.MaskedLoadOp(buffer, [start], lanes.mask, self.constant(0, type))
        ).result

    def _load_strided(self, buffer: SSAValue, first: Expr, stride: int, width: int) -> SSAValue:
        """Shuffles the lanes out of two vectors, which overlap so as to end with the last lane."""
        assert isinstance(buffer.type, MemRefType)
        steps = [lane * stride for lane in range(width)]
        lowest, span, half = min(steps), abs(steps[-1]) + 1, width * ((abs(stride) + 1) // 2)
        half = min(half, span)
        type = with_lanes(buffer.type.element_type, half)
        starts = (self.index(first + lowest + skipped) for skipped in (0, span - half))
        low, high = (self.create(vector.LoadOp, [buffer, start], type) for start in starts)
        places = (step - lowest for step in steps)
        return self.shuffle(low, high, [n if n < half else n + 2 * half - span for n in places])

    def _load_strided_under(
        self, mask: SSAValue, buffer: SSAValue, first: Expr, stride: int, width: int
    ) -> SSAValue:
        """Shuffles the lanes out of one wide vector, of which only they are read."""
        assert isinstance(buffer.type, MemRefType)
        lowest = min(stride * (width - 1), 0)
        lane_at = {lane * stride - lowest: lane for lane in range(width)}
        span = range(1 << max(lane_at).bit_length())
        spread = self.shuffle(
            mask, self.constant(0, mask.type), [lane_at.get(n, width) for n in span]
        )
        zeros = self.constant(0, with_lanes(buffer.type.element_type, len(span)))
        wide = self.emit(vector.MaskedLoadOp(buffer, [self.index(first + lowest)], spread, zeros))
        return self.shuffle(wide.result, wide.result, list(lane_at))

    def store(
        self, value: SSAValue, buffer: SSAValue, offset: Index, lanes: Lanes | None = None
    ) -> None:
        assert isinstance(buffer.type, MemRefType)
        offset, value = Expr.of(offset), self.as_stored(value, buffer.type.element_type)
        if lanes is None or not self._varies(offset):  # then only the first lane exists
            self.emit(memref.StoreOp.get(self.first_lane(value), buffer, [self.index(offset)]))
            return
        value, (start, stride) = (
            self.splat(value, lanes.width),
            self._start_and_stride(offset, lanes),
        )
        if stride != 1:
            self.emit(native.ScatterOp(operands=[value, buffer, self.index(offset), lanes.mask]))
        elif lanes.mask is None:
            self.emit(vector.StoreOp(value, buffer, [self.index(start)]))
        else:
            self.emit(vector.MaskedStoreOp(buffer, [self.index(start)], lanes.mask, value))

    def as_stored(self, value: SSAValue, element: Attribute) -> SSAValue:
        if element_type(value) == i1:
            return self.apply(arith.ExtUIOp, value, result=element)
        if element not in HALVES or element_type(value) == element:
            return value
        if isinstance(value.owner, arith.ExtFOp) and element_type(value.owner.input) == element:
            return value.owner.input
        return self.apply(arith.TruncFOp, value, result=element)

    def prefetch(self, buffer: SSAValue, offset: Expr) -> None:
        self.emit(native.PrefetchOp(operands=[buffer, self.index(offset)]))


class Cell:
    """A variable that holds an index from 0 to `most`. LLVM keeps it in a register."""

    def __init__(self, b: LoopBuilder, name: str, initial: Index, most: Index) -> None:
        self._b, self._most, self._slot = b, most, b.scratch(INDEX, 1, name)
        self.set(initial)

    def get(self) -> Expr:
        return self._b.bind(self._b.load(self._slot, 0), self._most + 1)

    def set(self, value: Index) -> None:
        self._b.store(self._b.index(value), self._slot, 0)
