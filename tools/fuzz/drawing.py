"""Draws a random program from a seed. Each step is tried in PyTorch as it is drawn."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count
from math import prod
from typing import TypeVar

import torch
from cases import CALLS, Axis, Case, Kind, Options, Step, Tensor, is_dynamic
from steps import SIZES, TABLE

from stepwell.compiler.assembly import needs_of
from stepwell.compiler.pipeline import PIPELINE
from stepwell.lowering.target.cpu import NAMED_TARGETS

T = TypeVar("T")
MOST_ELEMENTS, MOST_AXES, LARGEST_FLOAT = 150_000, 6, 1000
FLOATS = *[torch.float32] * 9, torch.float64, torch.float16, torch.bfloat16
WHOLES = torch.int64, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool
OPTIONAL = [step.name for step in PIPELINE if step.optional]
RUNNABLE = [name for name, target in NAMED_TARGETS.items() if not needs_of(target).missing()]


@dataclass(frozen=True)
class Value:
    name: str
    calls: list[torch.Tensor]

    @property
    def dtype(self) -> torch.dtype:
        return self.calls[0].dtype

    @property
    def shape(self) -> tuple[Axis, ...]:
        return tuple(zip(*(tensor.shape for tensor in self.calls), strict=True))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def memory(self) -> set[int]:
        return {tensor.untyped_storage()._cdata for tensor in self.calls}

    def __str__(self) -> str:
        return self.name


class Draw(random.Random):
    """The program so far, and the choices that a step can make."""

    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        self._serial = count()
        self._tensors: dict[str, Tensor] = {}
        self._steps: list[Step] = []
        self._values: dict[str, Value] = {}
        self._rounded: set[int] = set()
        """The memory of the values that may differ by rounding."""
        self._is_special = self.chance(0.1)

    def case(self) -> Case:
        first = self._first_input()
        chain, length = [first], self.randint(1, 9)
        for _ in range(200):
            x = self._values[self.pick(*[chain[-1]] * 3, self.choice(chain))]
            if len(self._steps) < length and (name := self._try_a_step(x)):
                chain.append(name)
        read = {name for step in self._steps for name in step.operands}
        results = [n for n in chain if n == chain[-1] or self.chance(0.1 if n in read else 0.7)]
        tensors = [x for x in self._tensors.values() if x.name in read or x.name == first]
        return Case(tuple(tensors), tuple(self._steps), tuple(results), self._options())

    def _first_input(self) -> str:
        rank, dynamic = self.pick(1, 2, 2, 3, 3, 4, 4, 5), self.pick(0, 0.3, 0.6)
        while True:
            shape = [self._axis(self.chance(dynamic)) for _ in range(rank)]
            if prod(map(max, shape)) <= self.pick(3_000, MOST_ELEMENTS // 3):
                dtype = self.choice(FLOATS if self.chance(0.85) else WHOLES)
                return self._declare("x", shape, dtype, self._kind_of_values())

    def _axis(self, is_dynamic: bool) -> Axis:
        extents = self.pick(SIZES[:5], SIZES, SIZES, (*SIZES, 127, 257, 1030))
        return tuple(self.sample(extents, CALLS)) if is_dynamic else (self.choice(extents),) * CALLS

    def _options(self) -> Options:
        targets = [None, *RUNNABLE]
        target = targets[int(self.random() * len(targets))]  # the rest is the same on every CPU
        return Options(
            target,
            threads=self.pick(1, 2, 3, 5, 16),
            disable=tuple(self.sample(OPTIONAL, self.pick(0, 0, 0, 1, 3))),
            cache_bytes=self.pick(None, None, 16 << 10, 64 << 10) if target else None,
        )

    def _try_a_step(self, x: Value) -> str | None:
        entry = self.choice(TABLE)
        if entry.only_finite and self._is_special:
            return None
        try:
            step = Step(f"v{next(self._serial)}", entry.line(self, x), entry.kind)
            operands = [self._values[name] for name in step.operands]
            is_rounded = any(operand.memory & self._rounded for operand in operands)
            if is_rounded and step.kind is Kind.JUMPS:
                return None
            if _would_be_huge(step, operands):
                return None
            # A write that turns out to be unusable must leave no trace, so it is tried on copies.
            if not _is_usable([step.run(_copies(operands, call)) for call in range(CALLS)]):
                return None
            calls = [step.run({y.name: y.calls[n] for y in operands}) for n in range(CALLS)]
        except (ArithmeticError, LookupError, AttributeError, RuntimeError, TypeError, ValueError):
            return None  # the step does not fit its operand
        result = self._values[step.name] = Value(step.name, calls)
        if is_rounded or (step.kind is Kind.ROUNDS and result.dtype.is_floating_point):
            self._rounded |= result.memory
        self._steps.append(step)
        return step.name

    def _declare(
        self,
        role: str,
        shape: Sequence[Axis | int],
        dtype: torch.dtype,
        values: str = "normal",
        scale: float = 1,
    ) -> str:
        axes = tuple((axis,) * CALLS if isinstance(axis, int) else axis for axis in shape)
        if prod(map(max, axes)) > MOST_ELEMENTS or any(map(_is_at_times_empty, axes)):
            raise ValueError("no such tensor is drawn")
        tensor = Tensor(f"{role}{next(self._serial)}", dtype, axes, values, scale)
        if any(map(is_dynamic, axes)):
            tensor = replace(tensor, name=f"x{tensor.name[1:]}")
        self._tensors[tensor.name] = tensor
        value = self._values[tensor.name] = Value(tensor.name, list(map(tensor.data, range(CALLS))))
        if tensor.name.startswith("s") and dtype.is_floating_point:  # an earlier call rounds it
            self._rounded |= value.memory
        return tensor.name

    def _kind_of_values(self) -> str:
        return "special" if self._is_special else self.pick("normal", "normal", "whole")

    def _earlier(self) -> list[Value]:
        return [self._values[name] for step in self._steps for name in (*step.operands, step.name)]

    # What steps choose from

    def pick(self, *choices: T) -> T:
        return self.choice(choices)

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def axis(self, x: Value) -> int:
        return self.randrange(-x.rank, x.rank)

    def fixed_axis(self, x: Value) -> tuple[int, int]:
        """With its extent."""
        return self.choice([(n, axis[0]) for n, axis in enumerate(x.shape) if not is_dynamic(axis)])

    def weight(
        self, shape: Sequence[int], dtype: torch.dtype, values: str = "normal", scale: float = 1
    ) -> str:
        return self._declare(self.pick(*"wwwwx"), shape, dtype, values, scale)

    def tensor(self, shape: Sequence[Axis | int], dtype: torch.dtype) -> str:
        return self._declare(self.pick(*"wx"), shape, dtype, self._kind_of_values())

    def index(self, shape: Sequence[Axis | int], bound: int, values: str = "index") -> str:
        return self._declare(self.pick(*"wx"), shape, torch.int64, values, bound)

    def twin(self, x: Value) -> str:
        """A tensor of the same shape."""
        alike = [y.name for y in (x, *self._earlier()) if y.shape == x.shape]
        return self.choice(alike) if self.chance(0.7) else self.tensor(x.shape, x.dtype)

    def partner(self, x: Value, dtype: torch.dtype | None = None, apart: bool = False) -> str:
        """A tensor that broadcasts to `x`."""
        fitting = [
            y.name
            for y in self._earlier()
            if dtype in (None, y.dtype) and not (apart and y.memory & x.memory)
            if y.rank <= x.rank
            if all(
                a in (b, (1,) * CALLS) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False)
            )
        ]
        if fitting and self.chance(0.6):
            return self.choice(fitting)
        shape = [self.pick(1, axis, axis) for axis in x.shape[self.randint(0, x.rank // 2) :]]
        return self.tensor(shape, dtype or self.pick(*[x.dtype] * 40, *FLOATS[8:], *WHOLES))

    def writable(self, x: Value) -> Value:
        """`x`, an earlier value or new state. None is a weight, or has elements that overlap."""
        if self.chance(0.2):
            return self._values[self._declare("s", x.shape, x.dtype)]
        target = self.pick(x, x, self.choice([x, *self._earlier()]))
        for tensor in self._tensors.values():
            is_kept = tensor.name.startswith("w") or tensor.values not in _FREE
            if is_kept and self._values[tensor.name].memory & target.memory:
                raise ValueError("this one is kept as it is")
        if any(map(_overlaps_itself, target.calls)):
            raise ValueError("PyTorch leaves such a write undefined")
        return target


_FREE = "normal", "whole", "special"


def _is_at_times_empty(axis: Axis) -> bool:
    """No dynamic size of an input may be 0."""
    return is_dynamic(axis) and 0 in axis


def _copies(values: Sequence[Value], call: int) -> dict[str, torch.Tensor]:
    return {value.name: value.calls[call].clone() for value in values}


def _would_be_huge(step: Step, operands: Sequence[Value]) -> bool:
    """A product of two tall tensors would take gigabytes before it was found unusable."""
    if all(tensor.numel() < 2_000 for value in operands for tensor in value.calls):
        return False
    shells = ({x.name: x.calls[call].to("meta") for x in operands} for call in range(CALLS))
    try:
        return any(step.run(shell).numel() > MOST_ELEMENTS for shell in shells)
    except RuntimeError:  # its shape depends on the values
        return False


def _is_usable(calls: Sequence[torch.Tensor]) -> bool:
    return len({tensor.ndim for tensor in calls}) == 1 and all(
        tensor.numel() <= MOST_ELEMENTS
        and tensor.ndim <= MOST_AXES
        and not (
            tensor.is_floating_point() and (tensor.nan_to_num(0, 0, 0).abs() > LARGEST_FLOAT).any()
        )
        for tensor in calls
    )


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    places = torch.arange(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return len(places.as_strided(tensor.shape, tensor.stride()).unique()) < tensor.numel()


def draw(seed: int) -> Case:
    return Draw(seed).case()
