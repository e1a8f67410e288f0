"""Stable sorting and selection by the digits of the keys, in time linear in a row's length.

Keys count from the row's least, so that only the bits in which they differ cost anything. Each pass
counts the digits in every part of the row, and those parts are tasks for idle threads.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects import arith
from xdsl.dialects.builtin import i64
from xdsl.ir import SSAValue

from .....dialects.index import Expr, Index, ceil_div, minimum
from ...builder import INDEX, LoopBuilder
from ...emitter import element_type
from ...tasks import MOST_THREADS, with_threads
from ..combiners import Combiner
from .row import MOST_PARTS, Row, parts_of_a_row

# A pass costs as much for each digit as for each element, so short rows get narrower ones.
# The counts of the widest fill half of the first-level cache.
NARROWEST_DIGIT, WIDEST_DIGIT = 6, 11
DIGITS = 1 << WIDEST_DIGIT
WORD_BITS = 64


def sort(row: Row) -> None:
    """Sorts by the least significant digit first, back and forth between the row and its twin.

    An item is a word with a position in its low bits, and above them as much of the key as fits.
    """
    b, (least, span) = row.b, _range_of_keys(row)
    position_bits, key_bits = _bit_length(b, b.index(row.length)), _bit_length(b, span)
    passes = _ceil_div(b, b.apply(arith.MaxUIOp, key_bits, 1), _digit_bits(row))
    digit_bits = b.apply(arith.MaxUIOp, _ceil_div(b, key_bits, passes), 1)
    per_word = b.apply(arith.DivUIOp, b.sub(WORD_BITS, position_bits), digit_bits)
    counts, digits = _table(row, DIGITS, "counts"), b.apply(arith.ShLIOp, 1, digit_bits)
    with b.loop(b.bind(passes, WORD_BITS + 1), "pass") as n:
        twin, in_word = b.index(n % 2), b.apply(arith.RemUIOp, b.index(n), per_word)
        with b.when(b.compare("eq", in_word, 0)):
            _in_parts(row, _pack, twin, position_bits, least, b.mul(b.index(n), digit_bits))
        shift = b.add(position_bits, b.mul(in_word, digit_bits))
        _in_parts(row, _count_digits, twin, shift, digits, counts)
        _turn_into_starts(row, counts, digits)
        _in_parts(row, _move, twin, shift, digits, counts)
    _in_parts(row, _unpack, b.apply(arith.AndIOp, passes, 1), position_bits)


def select(row: Row, nth: Expr) -> None:
    """Finds the item that a stable sort would put at `nth`, by the most significant digit first.

    Each pass narrows the range of keys, until it holds one item or one key.
    """
    b, counts = row.b, _table(row, DIGITS, "counts")
    state, digit_bits = b.scratch(INDEX, 4, "range"), _digit_bits(row)

    def keep(*values: SSAValue) -> None:
        for slot, value in enumerate(values):
            b.store(value, state, slot)

    def kept() -> list[SSAValue]:
        """The least key, the greatest less that, the wanted item's rank, and how many there are."""
        return [b.load(state, slot) for slot in range(4)]

    def is_open() -> SSAValue:
        _, span, _, items = kept()
        return b.apply(arith.AndIOp, b.compare("ne", span, 0), b.compare("ugt", items, 1))

    keep(*_range_of_keys(row), b.index(nth), b.index(row.length))
    with b.as_long_as(is_open):
        least, span, rank, _ = kept()
        shift = b.apply(arith.MaxSIOp, b.sub(_bit_length(b, span), digit_bits), 0)
        digits = b.add(b.apply(arith.ShRUIOp, span, shift), 1)
        _in_parts(row, _count_in_range, least, span, shift, digits, counts)
        digit, before, items = _digit_of_rank(row, counts, digits, rank)
        skipped, whole = b.apply(arith.ShLIOp, digit, shift), _low_bits(b, shift)
        rest = b.apply(arith.MinUIOp, b.sub(span, skipped), whole)
        keep(b.add(least, skipped), rest, b.sub(rank, before), items)
    least, span, rank, _ = kept()

    def search(i: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
        seen, found = so_far
        is_inside = b.compare("ule", b.sub(_key(row, i), least), span)
        following = b.select(b.compare("ule", seen, rank), b.index(i), found)
        return [b.add(seen, b.select(is_inside, b.index(1), 0)), following]

    _store(row, b.fold(row.length, [b.index(0)] * 2, search)[1], nth)


# The passes. Each takes a part of a row: its number, its first position and its length.


def _extremes(row: Row, part: Expr, first: Expr, count: Expr, found: SSAValue) -> None:
    b, type, width = row.b, row.sort.yielded[0].type, row.f.target.lanes()
    combiners = [Combiner.of(name, type) for name in ("min", "max")]

    def step(v: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
        lanes = b.lanes(first + v * width, width, count - v * width)
        keys = row.key(lanes.position, lanes)
        joined = [b.apply(x.op, old, keys) for x, old in zip(combiners, so_far, strict=True)]
        if lanes.mask is None:
            return joined
        return [b.select(lanes.mask, new, old) for new, old in zip(joined, so_far, strict=True)]

    start = b.splat(row.key(Expr()), width)
    ends = b.fold(ceil_div(count, width), [start, start], step)
    for slot, (combiner, end) in enumerate(zip(combiners, ends, strict=True)):
        b.store(_as_index(b, combiner.join_lanes(b, end)), found, part * 2 + slot)


def _pack(row: Row, part: Expr, first: Expr, count: Expr, *values: SSAValue) -> None:
    """Fills each item with the next bits of its key. Before any are `done`, it makes the items."""
    b, (twin, position_bits, least, done) = row.b, values
    with b.loop(count) as i:
        known = b.apply(arith.AndIOp, _load(row, first + i, twin), _low_bits(b, position_bits))
        position = b.select(b.compare("eq", done, 0), b.index(first + i), known)
        rest = b.apply(arith.ShRUIOp, b.sub(_key(row, b.bind(position, row.length)), least), done)
        item = b.apply(arith.OrIOp, b.apply(arith.ShLIOp, rest, position_bits), position)
        _store(row, item, first + i, b.bind(twin, 2))


def _count_digits(row: Row, part: Expr, first: Expr, count: Expr, *values: SSAValue) -> None:
    b, (twin, shift, digits, counts) = row.b, values
    with _counting(row, part, count, digits, counts) as i:
        _increment(b, counts, part, _digit(b, _load(row, first + i, twin), shift, digits))


def _move(row: Row, part: Expr, first: Expr, count: Expr, *values: SSAValue) -> None:
    b, (twin, shift, digits, starts) = row.b, values
    with b.loop(count) as i:
        item = _load(row, first + i, twin)
        place = _increment(b, starts, part, _digit(b, item, shift, digits))
        _store(row, item, b.bind(place, row.length), 1 - b.bind(twin, 2))


def _unpack(row: Row, part: Expr, first: Expr, count: Expr, *values: SSAValue) -> None:
    b, (twin, position_bits) = row.b, values
    mask = b.apply(arith.IndexCastOp, _low_bits(b, position_bits), result=i64)
    for lanes in b.vectors(count, row.f.target.lanes()):
        items = b.load(row.f.output, row.offset(first + lanes.position, b.bind(twin, 2)), lanes)
        for copy in (0, 1):
            offset = row.offset(first + lanes.position, copy)
            b.store(b.apply(arith.AndIOp, items, mask), row.f.output, offset, lanes)


def _count_in_range(row: Row, part: Expr, first: Expr, count: Expr, *values: SSAValue) -> None:
    b, (least, span, shift, digits, counts) = row.b, values
    with _counting(row, part, count, digits, counts) as i:
        key = b.sub(_key(row, first + i), least)
        with b.when(b.compare("ule", key, span)):
            _increment(b, counts, part, b.apply(arith.ShRUIOp, key, shift))


def _in_parts(row: Row, emit: Callable[..., None], *values: SSAValue) -> None:
    parts = parts_of_a_row(row.sort)

    def emit_part(row: Row, part: Expr, *values: SSAValue) -> None:
        share = row.b.let(ceil_div(row.length, parts), row.length + 1)
        first = row.b.let(part * share, row.length + 1)
        count = row.b.let(minimum(share, row.length - first), row.length + 1)
        emit(row, part, first, count, *values)

    row.in_tasks(emit.__name__.lstrip("_"), parts, emit_part, *values)


# The counts: for each part, how many items have each digit.


def _table(row: Row, width: int, name: str) -> SSAValue:
    parts = with_threads(parts_of_a_row(row.sort), MOST_THREADS).constant or MOST_PARTS
    return row.b.as_parameter(row.b.scratch(INDEX, parts * width, name))


@contextmanager
def _counting(
    row: Row, part: Expr, count: Expr, digits: SSAValue, counts: SSAValue
) -> Iterator[Expr]:
    """Clears a part's counts, and loops over its items."""
    b = row.b
    with b.loop(b.bind(digits, DIGITS + 1), "digit") as digit:
        b.store(b.index(0), counts, part * DIGITS + digit)
    with b.loop(count) as i:
        yield i


def _increment(b: LoopBuilder, counts: SSAValue, part: Expr, digit: SSAValue) -> SSAValue:
    """Adds 1 to a count, and returns what it was."""
    offset = part * DIGITS + b.bind(digit, DIGITS)
    b.store(b.add(old := b.load(counts, offset), 1), counts, offset)
    return old


def _turn_into_starts(row: Row, counts: SSAValue, digits: SSAValue) -> None:
    """Replaces each count by the number of items with a lesser digit, or in an earlier part."""
    b = row.b

    def of_digit(digit: Expr, so_far: Sequence[SSAValue]) -> Sequence[SSAValue]:
        def of_part(part: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
            count = b.load(counts, part * DIGITS + digit)
            b.store(so_far[0], counts, part * DIGITS + digit)
            return [b.add(so_far[0], count)]

        return b.fold(parts, so_far, of_part, "part")

    parts = b.let(parts_of_a_row(row.sort), MOST_PARTS + 1)
    b.fold(b.bind(digits, DIGITS + 1), [b.index(0)], of_digit, "digit")


def _digit_of_rank(
    row: Row, counts: SSAValue, digits: SSAValue, rank: SSAValue
) -> Sequence[SSAValue]:
    """The digit of the item at `rank`, and how many items have a lesser one, and the same."""
    b = row.b

    def of_digit(digit: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
        def of_part(part: Expr, total: Sequence[SSAValue]) -> list[SSAValue]:
            return [b.add(total[0], b.load(counts, part * DIGITS + digit))]

        (items,), (before, *found) = b.fold(parts, [b.index(0)], of_part, "part"), so_far
        is_reached, own = b.compare("ule", before, rank), (b.index(digit), before, items)
        return [
            b.add(before, items),
            *(b.select(is_reached, *x) for x in zip(own, found, strict=True)),
        ]

    parts = b.let(parts_of_a_row(row.sort), MOST_PARTS + 1)
    return b.fold(b.bind(digits, DIGITS + 1), [b.index(0)] * 4, of_digit, "digit")[1:]


# Words. Keys, items and counts all have the type of an index, and its arithmetic wraps round.


def _range_of_keys(row: Row) -> tuple[SSAValue, SSAValue]:
    """The least key, and how much greater the greatest is."""
    b, found = row.b, _table(row, 2, "extremes")
    _in_parts(row, _extremes, found)

    def join(part: Expr, so_far: Sequence[SSAValue]) -> list[SSAValue]:
        ops = enumerate((arith.MinSIOp, arith.MaxSIOp))
        return [b.apply(op, so_far[n], b.load(found, part * 2 + n)) for n, op in ops]

    least, greatest = b.fold(parts_of_a_row(row.sort), [b.load(found, n) for n in (0, 1)], join)
    return least, b.sub(greatest, least)


def _digit_bits(row: Row) -> SSAValue:
    b = row.b
    fitting = b.sub(_bit_length(b, b.index(row.length)), 2)
    return b.apply(arith.MinSIOp, b.apply(arith.MaxSIOp, fitting, NARROWEST_DIGIT), WIDEST_DIGIT)


def _digit(b: LoopBuilder, item: SSAValue, shift: SSAValue, digits: SSAValue) -> SSAValue:
    return b.apply(arith.AndIOp, b.apply(arith.ShRUIOp, item, shift), b.sub(digits, 1))


def _key(row: Row, position: Expr) -> SSAValue:
    return _as_index(row.b, row.key(position))


def _load(row: Row, at: Expr, twin: SSAValue) -> SSAValue:
    return _as_index(row.b, row.b.load(row.f.output, row.offset(at, row.b.bind(twin, 2))))


def _store(row: Row, item: SSAValue, at: Expr, twin: Index = 0) -> None:
    row.b.store(
        row.b.apply(arith.IndexCastOp, item, result=i64), row.f.output, row.offset(at, twin)
    )


def _as_index(b: LoopBuilder, x: SSAValue) -> SSAValue:
    wide = x if element_type(x) == i64 else b.apply(arith.ExtSIOp, x, result=i64)
    return b.apply(arith.IndexCastOp, wide, result=INDEX)


def _bit_length(b: LoopBuilder, x: SSAValue) -> SSAValue:
    length = b.index(0)
    for step in (32, 16, 8, 4, 2, 1):
        shift = b.select(b.compare("uge", x, 1 << step), b.index(step), 0)
        x, length = b.apply(arith.ShRUIOp, x, shift), b.add(length, shift)
    return b.add(length, x)


def _low_bits(b: LoopBuilder, count: SSAValue) -> SSAValue:
    return b.sub(b.apply(arith.ShLIOp, 1, count), 1)


def _ceil_div(b: LoopBuilder, x: SSAValue, divisor: SSAValue) -> SSAValue:
    return b.apply(arith.DivUIOp, b.add(x, b.sub(divisor, 1)), divisor)
