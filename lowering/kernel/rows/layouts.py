"""Where a tensor keeps its tokens, and where each element goes when only some tokens are stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from ....dialects.index import Expr, Shape, axis

Token: TypeAlias = tuple[Expr, Expr]
"""The number of a sequence, and a position in it."""


@dataclass(frozen=True)
class Batch:
    """The sizes of a padded batch."""

    sequences: Expr
    length: Expr

    @property
    def shape(self) -> Shape:
        return self.sequences, self.length

    @property
    def tokens(self) -> Expr:
        return self.sequences * self.length

    @property
    def any_token(self) -> Token:
        """Variables that stand for any token."""
        return axis("sequence.", self.sequences), axis("position.", self.length)

    def layouts(self, shape: Shape) -> Iterator[Layout]:
        """Each way in which a tensor of this shape may hold the batch's tokens."""
        for outer in self.sequence_dimensions(shape):
            for n, extent in enumerate(shape):
                if extent == (self.tokens if n == outer else self.length):
                    yield Layout(self, shape, outer, n)

    def sequence_dimensions(self, shape: Shape) -> list[int | None]:
        if self.sequences == 1:
            return [None]
        return [n for n, extent in enumerate(shape) if extent != 0 and extent % self.sequences == 0]


@dataclass(frozen=True)
class Layout:
    """The dimensions of a tensor that run over the sequences and over the positions.

    The first may hold more, as `batch * heads` does, and `batch * seq` is both. When the tensor is
    packed, its rows take the place of the positions, and the sequences are gone.
    """

    batch: Batch
    shape: Shape
    sequence_dimension: int | None
    position_dimension: int | None

    def token(self, index: Sequence[Expr]) -> Token:
        """The token that the element at `index` belongs to."""
        outer, inner = self.sequence_dimension, self.position_dimension
        assert inner is not None
        sequence = Expr() if outer is None else index[outer] // self._per_sequence
        return sequence, index[inner] % self.batch.length if inner == outer else index[inner]

    def packed_shape(self, rows: Expr) -> Shape:
        return self._packed(self.shape, self._per_sequence, rows)

    def packed_index(self, index: Sequence[Expr], row: Expr) -> Shape:
        """The index in the packed tensor of the element at `index`, whose token is in `row`."""
        outer = self.sequence_dimension
        return self._packed(
            index, Expr() if outer is None else index[outer] % self._per_sequence, row
        )

    def row_in(self, packed: Sequence[Expr]) -> Expr:
        assert self.position_dimension is not None
        return packed[self._kept.index(self.position_dimension)]

    def with_row(self, packed: Sequence[Expr], row: Expr) -> Shape:
        places = zip(self._kept, packed, strict=True)
        return tuple(row if n == self.position_dimension else at for n, at in places)

    def dense_index(self, packed: Sequence[Expr], token: Token) -> Shape:
        """The inverse of `packed_index`, given the token that is in the row."""
        index = dict.fromkeys(range(len(self.shape)), Expr()) | dict(
            zip(self._kept, packed, strict=True)
        )
        if self.position_dimension is not None:
            index[self.position_dimension] = token[1]
        if self.sequence_dimension is not None:
            index[self.sequence_dimension] += token[0] * self._per_sequence
        return tuple(index.values())

    @property
    def any_index(self) -> Shape:
        """An index of variables, which belongs to `batch.any_token`."""
        packed = [axis(f"other{n}.", x) for n, x in enumerate(self.packed_shape(Expr.of(1)))]
        return self.dense_index(packed, self.batch.any_token)

    @property
    def _per_sequence(self) -> Expr:
        if self.sequence_dimension is None:
            return Expr.of(1)
        return self.shape[self.sequence_dimension] // self.batch.sequences

    @property
    def _kept(self) -> list[int]:
        gone = self.sequence_dimension if self._per_sequence == 1 else None
        return [n for n in range(len(self.shape)) if n != gone]

    def _packed(self, dense: Sequence[Expr], within_sequence: Expr, row: Expr) -> Shape:
        changed = {self.sequence_dimension: within_sequence, self.position_dimension: row}
        return tuple(changed.get(n, dense[n]) for n in self._kept)
