"""Integer expressions over sizes and loop axes: all index arithmetic is done here.

An `Expr` is a polynomial in canonical form, so `==` compares meaning and not spelling. Its atoms
are variables and the calls `div`, `mod`, `min` and `max`, where `div` and `mod` round down as
Python's do. Variables carry their range, and each operation simplifies as far as those prove.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias

import numpy as np

Function: TypeAlias = Literal["div", "mod", "min", "max"]
# Each reshape can double an index, so nothing is nested in one that has more calls than this.
MOST_CALLS = 32


@dataclass(frozen=True)
class Var:
    """A variable: a size, or a loop axis, which runs from 0 to its extent, exclusive.

    A size of the inputs is at least 1. A data-dependent size, like `?count`, may be 0.
    """

    name: str
    is_size: bool = False
    extent: Expr | None = None

    @property
    def is_data_dependent(self) -> bool:
        return self.name.startswith("?")

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call:
    function: Function
    lhs: Expr
    rhs: Expr

    @cached_property
    def is_size(self) -> bool:
        return self.lhs.is_size and self.rhs.is_size

    def __str__(self) -> str:
        return f"{self.function}({self.lhs}, {self.rhs})"


Atom: TypeAlias = Var | Call
Monomial: TypeAlias = tuple[Atom, ...]
Term: TypeAlias = tuple[Monomial, int]


def _atom_order(atom: Atom) -> tuple[bool, int, str]:
    text = str(atom)
    return atom.is_size, len(text), text


def _term_order(term: Term) -> tuple[bool, list[tuple[bool, int, str]]]:
    return not term[0], [_atom_order(atom) for atom in term[0]]


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    terms: tuple[Term, ...] = field(default=())

    @staticmethod
    def of(value: Index | Atom) -> Expr:
        if isinstance(value, Expr):
            return value
        if isinstance(value, Var | Call):
            return Expr((((value,), 1),))
        return Expr((((), value),) if value else ())

    @staticmethod
    def sum(terms: Iterable[Term]) -> Expr:
        merged: dict[Monomial, int] = {}
        for monomial, coefficient in terms:
            merged[monomial] = merged.get(monomial, 0) + coefficient
        return Expr(tuple(sorted((term for term in merged.items() if term[1]), key=_term_order)))

    @cached_property
    def constant(self) -> int | None:
        """The value, if it is known at compile time."""
        if any(monomial for monomial, _ in self.terms):
            return None
        return self.terms[0][1] if self.terms else 0

    @cached_property
    def variables(self) -> tuple[Var, ...]:
        found: list[Var] = []
        for atom in self.atoms():
            found += [atom] if isinstance(atom, Var) else atom.lhs.variables + atom.rhs.variables
        return tuple(dict.fromkeys(found))

    @cached_property
    def is_size(self) -> bool:
        """Whether it depends on sizes alone, and so is invariant within a kernel."""
        return all(variable.is_size for variable in self.variables)

    @cached_property
    def is_data_dependent(self) -> bool:
        """Whether it uses a data-dependent size, and so is unknown when the call begins."""
        return any(variable.is_data_dependent for variable in self.variables)

    def atoms(self) -> Iterator[Atom]:
        return (atom for monomial, _ in self.terms for atom in monomial)

    def depends_on(self, axis: Expr) -> bool:
        return any(variable in self.variables for variable in axis.variables)

    def stride(self, axis: Expr) -> Expr | None:
        """What one step along `axis` adds, or None if that is not the same for every step."""
        if not self.depends_on(axis):
            return Expr()
        step, rest = _split(self, axis.terms[0])
        return None if step.depends_on(axis) or rest.depends_on(axis) else step

    @cached_property
    def calls(self) -> int:
        """How far this is from affine: the number of calls that depend on an axis."""
        found = (atom for atom in self.atoms() if isinstance(atom, Call) and not atom.is_size)
        return sum(1 + call.lhs.calls + call.rhs.calls for call in found)

    def fold(self, variable: Callable[[Var], Any], functions: Mapping[Function, Any]) -> Any:
        """Compute the expression in any arithmetic, given its variables and its four functions."""

        def value(atom: Atom) -> Any:
            if isinstance(atom, Var):
                return variable(atom)
            lhs, rhs = atom.lhs.fold(variable, functions), atom.rhs.fold(variable, functions)
            return functions[atom.function](lhs, rhs)

        return _total([math.prod(map(value, monomial), start=c) for monomial, c in self.terms])

    def evaluate(self, values: Mapping[Var, Any]) -> Any:
        """The value for given integers, or for NumPy arrays of them."""
        return self.fold(values.__getitem__, _NUMERIC)

    def substitute(self, values: Mapping[Var, Expr]) -> Expr:
        if not any(variable in values for variable in self.variables):
            return self
        plain = {x for x in self.terms if all(type(v) is Var and v not in values for v in x[0])}
        changing = Expr(tuple(x for x in self.terms if x not in plain))
        changed = Expr.of(changing.fold(lambda v: values.get(v, Expr.of(v)), _SYMBOLIC))
        return _recombine(Expr.sum([*changed.terms, *plain]))

    def rename(self, names: Mapping[Var, Var]) -> Expr:
        """Swap variables for others, without simplifying."""
        return Expr.of(self.fold(lambda v: Expr.of(names.get(v, v)), VERBATIM))

    def __add__(self, other: Index) -> Expr:
        return _add(self, other)

    def __mul__(self, other: Index) -> Expr:
        return _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Expr:
        return self * -1

    def __sub__(self, other: Index) -> Expr:
        return self + -other

    def __rsub__(self, other: Index) -> Expr:
        return -self + other

    def __divmod__(self, divisor: Index) -> tuple[Expr, Expr]:
        return _divide(self, Expr.of(divisor))

    def __floordiv__(self, divisor: Index) -> Expr:
        return divmod(self, divisor)[0]

    def __mod__(self, divisor: Index) -> Expr:
        return divmod(self, divisor)[1]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expr):
            return self.terms == other.terms
        return isinstance(other, int) and self.constant == other

    @cached_property
    def _hash(self) -> int:
        return hash(self.terms if self.constant is None else self.constant)

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _text(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            scale = [abs(coefficient)] if abs(coefficient) != 1 or not monomial else []
            signs = (" + ", " - ") if text else ("", "-")
            text += signs[coefficient < 0] + " * ".join(map(str, [*monomial, *scale]))
        return text or "0"

    def __repr__(self) -> str:
        return self._text


Index: TypeAlias = Expr | int
Shape: TypeAlias = tuple[Expr, ...]


def _total(addends: Sequence[Any]) -> Any:
    """The sum of `addends`, merged at once: adding one by one would sort a long sum each time."""
    if len(addends) > 2 and all(isinstance(x, Expr | int) for x in addends):
        if any(isinstance(x, Expr) for x in addends):
            return Expr.sum(term for x in addends for term in Expr.of(x).terms)
    return sum(addends)


@lru_cache(maxsize=1 << 14, typed=True)
def _add(a: Expr, b: Index) -> Expr:
    return Expr.sum(a.terms + Expr.of(b).terms) if b != 0 else a


@lru_cache(maxsize=1 << 14, typed=True)
def _multiply(a: Expr, b: Index) -> Expr:
    if b == 1:
        return a
    return Expr.sum(
        (tuple(sorted(left + right, key=_atom_order)), x * y)
        for left, x in a.terms
        for right, y in Expr.of(b).terms
    )


def size(name: str) -> Expr:
    return Expr.of(Var(name, is_size=True))


def axis(name: str, extent: Index) -> Expr:
    return Expr() if extent == 1 else Expr.of(Var(name, extent=Expr.of(extent)))


def product(factors: Iterable[Index]) -> Expr:
    return Expr.of(math.prod(factors))


def ceil_div(dividend: Index, divisor: Index) -> Expr:
    return (Expr.of(dividend) + divisor - 1) // divisor


def minimum(a: Index, b: Index) -> Expr:
    if at_most(a, b):
        return Expr.of(a)
    return Expr.of(b) if at_most(b, a) else _call("min", a, b)


def maximum(a: Index, b: Index) -> Expr:
    if at_most(b, a):
        return Expr.of(a)
    return Expr.of(b) if at_most(a, b) else _call("max", a, b)


def equal(a: Index, b: Index) -> Expr:
    """The slack of `a == b`: an expression that is negative exactly where the condition fails."""
    return minimum(a - b, b - a)


def unequal(a: Index, b: Index) -> Expr:
    return maximum(a - b, b - a) - 1


def from_start(position: Index, extent: Index) -> Expr:
    """Resolve a position that counts from the end if it is negative, and clamp it at 0."""
    is_negative = minimum(maximum(-position, 0), 1)
    return maximum(is_negative * extent + position, 0)


def flatten(index: Sequence[Index], shape: Sequence[Index]) -> Expr:
    """The row-major position of `index` in `shape`."""
    offset = Expr()
    for position, extent in zip(index, shape, strict=True):
        offset = offset * extent + position
    return _recombine(offset)


def unflatten(offset: Index, shape: Sequence[Index]) -> Shape:
    """The index at a row-major position in `shape`."""
    rest, index = Expr.of(offset), []
    for dimension in reversed(range(len(shape))):
        if shape[dimension] == 1:
            index.append(Expr())
        elif all(extent == 1 for extent in shape[:dimension]):
            index.append(rest)
        else:
            rest, position = divmod(rest, shape[dimension])
            index.append(position)
    return tuple(reversed(index))


def unbroadcast(index: Sequence[Index], shape: Sequence[Index]) -> Shape:
    """The index in `shape` of the element that broadcasting puts at `index`."""
    own = zip(index[len(index) - len(shape) :], shape, strict=True)
    return tuple(Expr.of(0 if extent == 1 else position) for position, extent in own)


def unpermute(index: Sequence[Expr], order: Sequence[int]) -> Shape:
    """The index of the element that permuting the axes by `order` puts at `index`."""
    return tuple(index[order.index(axis)] for axis in range(len(order)))


def count_calls(index: Iterable[Expr]) -> int:
    return sum(position.calls for position in index)


def at_most(a: Index, b: Index) -> bool:
    """Whether `a <= b` is proved for every value of the variables. False means not proved."""
    least = _least(Expr.of(b - a))
    return least is not None and least >= 0


def lies_within(position: Expr, extent: Expr) -> bool:
    """Whether `0 <= position < extent` is proved."""
    return position == 0 or (at_most(0, position) and at_most(position + 1, extent))


def _call(function: Function, lhs: Index, rhs: Index) -> Expr:
    return Expr.of(Call(function, Expr.of(lhs), Expr.of(rhs)))


@lru_cache(maxsize=1 << 14)
def _least(expr: Expr) -> int | None:
    """A constant lower bound of `expr`, or None if none is proved."""
    lower = _bound(expr, upper=False)
    if lower is None or lower.constant is not None:
        return None if lower is None else lower.constant
    # Write each atom as its least value plus a rest. Without negative terms in the rests, the
    # polynomial is least where they are all 0.
    shifted: dict[Atom, Expr] = {}
    for atom in lower.atoms():
        if (least := _least_of_size(atom)) is None:
            return None
        shifted[atom] = Expr.of(atom) + least
    expanded = [product(map(shifted.__getitem__, m)) * c for m, c in lower.terms]
    terms = dict(Expr.of(_total(expanded)).terms)
    constant = terms.pop((), 0)
    return constant if all(coefficient > 0 for coefficient in terms.values()) else None


def _least_of_size(atom: Atom) -> int | None:
    if isinstance(atom, Var):
        return 0 if atom.is_data_dependent else 1
    lhs, rhs = _least(atom.lhs), _least(atom.rhs)
    match atom.function:
        case "mod":
            return 0
        case "div":
            return None if lhs is None or lhs < 0 else lhs // (atom.rhs.constant or lhs + 1)
        case "min":
            return None if lhs is None or rhs is None else min(lhs, rhs)
        case "max":
            return max((side for side in (lhs, rhs) if side is not None), default=None)


def _bound(expr: Expr, upper: bool) -> Expr | None:
    """An upper or lower bound of `expr` in terms of sizes alone, or None if none is proved."""
    addends: list[Expr] = []
    for monomial, coefficient in expr.terms:
        varying = [atom for atom in monomial if not atom.is_size]
        # A product moves with one factor only while the others are not negative.
        others = monomial if len(varying) > 1 else [a for a in monomial if varying and a.is_size]
        if not all(at_most(0, Expr.of(atom)) for atom in others):
            return None
        bounds = [_bound_atom(atom, upper == (coefficient > 0)) for atom in monomial]
        if any(bound is None for bound in bounds):
            return None
        addends.append(product(bound for bound in bounds if bound is not None) * coefficient)
    return Expr.of(_total(addends))


def _bound_atom(atom: Atom, upper: bool) -> Expr | None:
    if atom.is_size:
        return Expr.of(atom)
    if isinstance(atom, Var):
        if not upper:
            return Expr()
        return None if atom.extent is None else _bound(atom.extent - 1, upper)
    lhs, rhs = _bound(atom.lhs, upper), _bound(atom.rhs, upper)
    match atom.function:
        case "mod":
            return _bound(atom.rhs - 1, upper) if upper else Expr()
        case "div":
            return None if lhs is None or not atom.rhs.is_size else lhs // atom.rhs
        case "min" | "max" if upper == (atom.function == "min"):
            return lhs if rhs is None or atom.lhs.is_size else rhs  # either side is a bound
        case _:
            return None if lhs is None or rhs is None else _SYMBOLIC[atom.function](lhs, rhs)


def _split(expr: Expr, factor: Term) -> tuple[Expr, Expr]:
    """`(q, r)` with `expr == q * factor + r`, where `q` takes the terms that `factor` divides."""
    divisible: list[Term] = []
    rest: list[Term] = []
    for monomial, coefficient in expr.terms:
        shared, remaining = _share(monomial, factor[0])
        if shared == factor[0] and (coefficient % factor[1] == 0 or not monomial):
            divisible.append((remaining, coefficient // factor[1]))
            rest.append((monomial, coefficient % factor[1]))
        else:
            rest.append((monomial, coefficient))
    return Expr.sum(divisible), Expr.sum(rest)


def _share(monomial: Monomial, other: Monomial) -> tuple[Monomial, Monomial]:
    """The atoms of `monomial` that are in `other` too, and those that are not."""
    shared, remaining = [], list(monomial)
    for atom in other:
        if atom in remaining:
            shared.append(atom)
            remaining.remove(atom)
    return tuple(shared), tuple(remaining)


@lru_cache(maxsize=1 << 14)
def _divide(dividend: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Quotient and remainder. Divisors are extents, so they are positive wherever this is used."""
    if divisor == 0:
        return Expr(), Expr()  # only an empty tensor asks, and it is never read
    # Of a sum such as `seq + known`, lead with the term that leaves the least: another axis may
    # have the extent `seq` too.
    degree = max(len(monomial) for monomial, _ in divisor.terms)
    leading, *others = (term for term in divisor.terms if len(term[0]) == degree)
    if others:
        leading = min(
            leading, *others, key=lambda x: len((dividend - _split(dividend, x)[0] * divisor).terms)
        )
    whole = _split(dividend, leading)[0]
    rest = dividend - whole * divisor
    if len(rest.terms) > len(dividend.terms):
        whole, rest = Expr(), dividend

    if lies_within(rest, divisor):
        return whole, rest
    if at_most(rest, -1) and at_most(-divisor, rest):
        return whole - 1, rest + divisor

    # (g * high + low) / (g * d) is high / d while 0 <= low < g.
    if len(divisor.terms) == 1:
        for monomial, coefficient in rest.terms:
            common = _share(monomial, leading[0])[0], math.gcd(coefficient, leading[1])
            factor = Expr((common,))
            high, low = _split(rest, common)
            if factor != 1 and lies_within(low, factor):
                quotient, remainder = divmod(high, _split(divisor, common)[0])
                return whole + quotient, remainder * factor + low

    match rest.terms:
        case (((Call("div", inner, by),), 1),):
            return whole + inner // (by * divisor), _call("mod", rest, divisor)
    return whole + _call("div", rest, divisor), _call("mod", rest, divisor)


def _recombine(expr: Expr) -> Expr:
    """Turn `div(x, d) * d + mod(x, d)` back into `x`, which makes a reshape free."""
    for monomial, coefficient in expr.terms:
        for atom in monomial:
            if isinstance(atom, Call) and atom.function == "mod" and not atom.is_size:
                scale = Expr(((_share(monomial, (atom,))[1], coefficient),))
                spelled_out = atom.lhs - atom.lhs // atom.rhs * atom.rhs
                candidate = expr + (spelled_out - Expr.of(atom)) * scale
                if candidate.calls < expr.calls:
                    return _recombine(candidate)
    return expr


_NUMERIC: dict[Function, Any] = {
    # As in the compiled code, a divisor of 0, which an empty tensor gives, counts as 1.
    "div": lambda a, b: np.floor_divide(a, np.maximum(b, 1)),
    "mod": lambda a, b: np.mod(a, np.maximum(b, 1)),
    "min": np.minimum,
    "max": np.maximum,
}
_SYMBOLIC: dict[Function, Callable[[Index, Index], Expr]] = {
    "div": lambda a, b: Expr.of(a) // b,
    "mod": lambda a, b: Expr.of(a) % b,
    "min": lambda a, b: minimum(_recombine(Expr.of(a)), _recombine(Expr.of(b))),
    "max": lambda a, b: maximum(_recombine(Expr.of(a)), _recombine(Expr.of(b))),
}
VERBATIM: dict[Function, Callable[[Index, Index], Expr]] = {
    function: lambda a, b, function=function: _call(function, a, b) for function in _SYMBOLIC
}
