"""Builds the kernels that find the needed tokens at run time, and number them as rows."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from xdsl.ir import SSAValue

from ....dialects.graph import FuncOp
from ....dialects.index import Expr, Index, Var, axis, flatten, maximum, minimum
from ....dialects.kernel import MapOp, PositionOp, ScatterOp
from ....dialects.tensor import DType
from ...to_kernel.builder import KernelBuilder, Tensor
from ...to_kernel.scalar import Scalar
from ..axes import Axes, axes_behind, extent_of
from ..equivalence import fingerprint
from ..slicing import Replay, loop_axes_behind, named_like, tensors_behind
from .demand import Demand, Seed
from .layouts import Batch, Layout, Token
from .masks import Score, is_hidden

_COUNT = "tokens"


class Runs(NamedTuple):
    """Tables by sequence. Neighbours with equally many rows are a run, which attends at once."""

    first_rows: Tensor
    row_counts: Tensor
    run_sizes: Tensor
    """The number of sequences in the run that begins here, or else 0."""


@dataclass(frozen=True)
class Rows:
    """The needed tokens in order, each in one row of the packed tensors."""

    batch: Batch
    count: Expr
    needed: Tensor
    """bool[sequences, length]"""
    ends: Tensor
    """For each token of the flattened batch, the number of needed ones up to and including it."""
    tokens: Tensor
    """For each row, its token's place in the flattened batch."""
    runs: Runs

    @staticmethod
    def of(b: KernelBuilder, demand: Demand) -> Rows:
        batch, needed = demand.batch, named_like(_needed(b, demand), b.origin, "needed")
        ends = b.scan("sum", (batch.tokens,), lambda t: needed[divmod(t, batch.length)], DType.i64)
        # One row is there in any case, so that each lookup has something to read.
        total = b.map([], lambda: ends[batch.tokens - 1].maximum(1))
        b.define_size(count := b.new_size(_COUNT), total, most=batch.tokens)

        def entry(t: Expr) -> tuple[Sequence[Index], Scalar]:
            row = needed[divmod(t, batch.length)].select(ends[t] - 1, b.integer(batch.tokens))
            return [b.position(row, batch.tokens + 1)], b.integer(t)

        tokens = b.scatter("set", b.fill([batch.tokens + 1], 0, DType.i64), (batch.tokens,), entry)
        ends.value.name_hint, tokens.value.name_hint = "row_ends", "token_in_row"
        return Rows(batch, count, needed, ends, tokens, _runs(needed, ends))

    def token_in(self, b: KernelBuilder, row: Expr, sequence: Expr | None = None) -> Token:
        """Look up the token in a row. Knowing its `sequence` saves a division."""
        place, length = b.load(self.tokens, [row]), self.batch.length
        if sequence is None:
            return divmod(b.position(place, self.batch.tokens), length)
        return sequence, b.position(place - b.integer(sequence * length), length)

    def row_of(self, b: KernelBuilder, token: Token) -> Expr:
        """Look up the row of a token. For one that is not needed, it is that of another."""
        end = b.load(self.ends, [flatten(token, self.batch.shape)])
        return b.position(end - 1, self.count)


def token_counts(function: FuncOp) -> dict[Var, Expr]:
    """The sizes that count needed tokens, each with the number of positions in its batch."""
    return {x: most for x, most in function.bounds.items() if x.name.startswith(f"?{_COUNT}")}


def _runs(needed: Tensor, ends: Tensor) -> Runs:
    b, (sequences, length) = needed.builder, needed.shape
    firsts = b.map([sequences], lambda n: ends[n * length] - needed[n, 0])
    counts = b.map([sequences], lambda n: ends[n * length + length - 1] - firsts[n])

    def differs(n: Expr, other: Expr) -> Scalar:
        return counts[n].compare("ne", counts[minimum(maximum(other, 0), sequences - 1)])

    def end(from_last: Expr) -> Scalar:
        n = sequences - 1 - from_last
        return differs(n, n + 1).select(b.integer(n + 1), b.integer(sequences))

    def size(n: Expr) -> Scalar:
        begins = b.integer(n).equals(0) | differs(n, n - 1)
        return begins.select(run_ends[sequences - 1 - n] - b.integer(n), 0)

    run_ends = b.scan("min", (sequences,), end, DType.i64)
    runs = Runs(firsts, counts, b.map([sequences], size))
    for name, table in runs._asdict().items():
        table.value.name_hint = name
    return runs


def _needed(b: KernelBuilder, demand: Demand) -> Tensor:
    """The seeds, and then the keys that a needed query sees, until no token is added."""
    needed = b.fill(demand.batch.shape, 0, DType.bool)
    seen: set[Hashable] = set()
    for seed in demand.seeds:  # each layer may have the same ones
        scatter = (marked := _with_seed(needed, seed)).value.owner
        assert isinstance(scatter, ScatterOp)
        if (key := (fingerprint(scatter), *scatter.inputs())) not in seen:
            seen.add(key)
            needed = marked

    distinct: dict[Hashable, _Mask] = {}
    for kernel, layout in demand.attentions:
        score = demand.score_of(kernel.product)
        key = fingerprint(kernel), layout, *(x for t in score.terms for x in tensors_behind(t))
        if key not in distinct:
            distinct[key] = _Mask(b, kernel, layout, score)
    among_tokens = [x for x in distinct.values() if x.layout.position_dimension is not None]
    for mask in (x for x in distinct.values() if x not in among_tokens):
        needed = mask.with_visible_keys(needed)

    def grow(_: Expr, __: Tensor, before: Tensor) -> list[Tensor]:
        after = before
        for mask in among_tokens:
            after = mask.with_visible_keys(after)
        changed = partial(b.reduce, "max", after.shape, lambda *t: after[t] ^ before[t])
        return [b.map([], changed), after]

    return b.repeat(None, [b.fill([], 1, DType.bool), needed], grow)[1] if among_tokens else needed


def _with_seed(needed: Tensor, seed: Seed) -> Tensor:
    b, axes = needed.builder, loop_axes_behind(*seed.axes)

    def update(*index: Expr) -> tuple[Token, Scalar]:
        replay = Replay(
            b, dict.fromkeys(seed.load.axes, Expr()) | dict(zip(axes, index, strict=True))
        )
        for lookup in (x.owner for x in seed.axes if isinstance(x.owner, PositionOp)):
            replay.meaning[lookup.result] = b.position(replay[lookup.value], lookup.extent)
        token, guard = seed.layout.token(seed.load.index(replay.meaning)), seed.guard
        return token, guard.passes(replay[guard.mask]) if guard else b.scalar(1, DType.bool)

    return b.scatter("max", needed, tuple(map(extent_of, axes)), update)


class _Mask:
    """Which keys the queries of one attention see. It evaluates the mask, however it is spelled."""

    def __init__(self, b: KernelBuilder, kernel: MapOp, layout: Layout, score: Score) -> None:
        self.b, self.kernel, self.layout, self.score = b, kernel, layout, score
        length, names = layout.batch.length, Axes()
        # The packed shape of one sequence, without the axes that the mask does not vary along.
        whole = layout.packed_shape(length)
        variables = [axis(f"query{n}.", extent) for n, extent in enumerate(whole)]
        position = Expr() if layout.position_dimension is None else layout.row_in(variables)
        names.update(
            zip(kernel.axes, layout.dense_index(variables, (Expr(), position)), strict=True)
        )
        varying = [names[x] for term in score.terms for x in axes_behind(term)] + [position]
        self.queries = tuple(
            extent if any(x.depends_on(variable) for x in varying) else Expr.of(1)
            for variable, extent in zip(variables, whole, strict=True)
        )

        def floor(sequence: Expr, *query: Expr) -> Scalar:
            return b.reduce("max", (length,), lambda key: self._bounds(sequence, query, key)[0])

        self.floors = b.map([layout.batch.sequences, *self.queries], floor)
        """For each query, a score that its best key is sure to reach."""
        self.floors.value.name_hint = "best_score_at_least"

    def with_visible_keys(self, needed: Tensor) -> Tensor:
        def sees(sequence: Expr, key: Expr, *query: Expr) -> Scalar:
            greatest = self._bounds(sequence, query, key)[1]
            is_visible = ~is_hidden(greatest, self.floors[sequence, *query])
            if self.layout.position_dimension is None:
                return is_visible
            return is_visible & needed[sequence, self.layout.row_in(query)]

        def element(*token: Expr) -> Scalar:
            return needed[token] | self.b.reduce("max", self.queries, partial(sees, *token))

        return self.b.map(needed.shape, element)

    def _bounds(self, sequence: Expr, query: Sequence[Expr], key: Expr) -> tuple[Scalar, Scalar]:
        layout, attention = self.layout, self.kernel.product
        assert attention is not None
        position = Expr() if layout.position_dimension is None else layout.row_in(query)
        index = layout.dense_index(query, (sequence, position))
        point: dict[SSAValue, Expr] = dict(zip(self.kernel.axes, index, strict=True))
        return self.score.bounds(Replay(self.b, point | {attention.axes[0]: key}))
