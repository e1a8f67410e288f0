"""A random program with its data and its options. Its steps are lines of Python."""

import linecache
import re
import zlib
from dataclasses import dataclass, fields
from enum import Enum
from typing import Any

import torch

CALLS = 3
NAMESPACE = {"torch": torch, "F": torch.nn.functional}
_NAME = re.compile(r"\b[xwsv]\d+\b")

Axis = tuple[int, ...]
"""Its extent in each call. The first call is the example."""


def is_dynamic(axis: Axis) -> bool:
    return len(set(axis)) > 1


class Kind(Enum):
    EXACT = "equal operands give equal bits"
    ROUNDS = "its floats may differ by rounding"
    JUMPS = "a rounding in its operands could change it beyond measure, so they have none"


@dataclass(frozen=True)
class Tensor:
    name: str
    """x1 is an input, w1 a weight and s1 state."""
    dtype: torch.dtype
    shape: tuple[Axis, ...]
    values: str = "normal"
    """Or `positive`, `whole`, `special` (with NaN and infinities), `index` or `distinct`."""
    scale: float = 1
    """For indices, their bound."""

    @property
    def is_input(self) -> bool:
        return self.name.startswith("x")

    def data(self, call: int) -> torch.Tensor:
        seed = zlib.crc32(f"{self} {call * self.is_input}".encode())
        generator, shape = torch.Generator().manual_seed(seed), [a[call] for a in self.shape]
        if self.values == "distinct":
            return torch.randperm(int(self.scale), generator=generator)[: shape[0]]
        if self.values == "index":
            return torch.randint(int(self.scale), shape, generator=generator)
        data = torch.randn(shape, generator=generator, dtype=torch.float64) * self.scale
        if self.dtype is torch.bool:
            return data > 0
        if self.values == "whole" or not self.dtype.is_floating_point:
            return (3 * data).long().to(self.dtype)
        if self.values == "special":
            lots = torch.randint(30, shape, generator=generator)
            for lot, value in enumerate([torch.nan, torch.inf, -torch.inf, -0.0]):
                data[lots == lot] = value
        return (data.abs() + 0.3 if self.values == "positive" else data).to(self.dtype)

    def __str__(self) -> str:
        axes = ("|".join(map(str, axis)) if is_dynamic(axis) else axis[0] for axis in self.shape)
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.name}: {dtype}[{', '.join(map(str, axes))}], {self.values} {self.scale:.3g}"


@dataclass(frozen=True)
class Step:
    name: str
    code: str
    kind: Kind

    @property
    def operands(self) -> list[str]:
        return list(dict.fromkeys(_NAME.findall(self.code)))

    def reading(self, new: str, instead_of: str) -> "Step":
        return Step(self.name, re.sub(rf"\b{instead_of}\b", new, self.code), self.kind)

    def run(self, values: dict[str, torch.Tensor]) -> torch.Tensor:
        return eval(self.code, NAMESPACE | values)


@dataclass(frozen=True)
class Options:
    target: str | None = None
    threads: int = 1
    disable: tuple[str, ...] = ()
    cache_bytes: int | None = None
    """A small cache makes small tensors count as large, to be cut into blocks and bands."""


@dataclass(frozen=True)
class Case:
    tensors: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    results: tuple[str, ...]
    options: Options

    @property
    def inputs(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor.is_input]

    @property
    def has_special_values(self) -> bool:
        return any(tensor.values == "special" for tensor in self.tensors)

    def arguments(self, call: int) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.data(call) for tensor in self.inputs)

    def stored(self) -> dict[str, torch.Tensor]:
        return {tensor.name: tensor.data(0) for tensor in self.tensors if not tensor.is_input}

    @property
    def dynamic_shapes(self) -> list[dict[int, str]] | None:
        names: dict[Axis, str] = {}
        shapes = [
            {
                position: names.setdefault(axis, f"n{len(names)}")
                for position, axis in enumerate(tensor.shape)
                if is_dynamic(axis)
            }
            for tensor in self.inputs
        ]
        return shapes if names else None

    @property
    def source(self) -> str:
        lines = [
            f"def forward({', '.join(['self', *(tensor.name for tensor in self.inputs)])}):",
            *(f"{x.name} = self.{x.name}" for x in self.tensors if not x.is_input),
            *(f"{step.name} = {step.code}" for step in self.steps),
            f"return [{', '.join(self.results)}]",
        ]
        return "\n    ".join(lines) + "\n"

    def model(self) -> torch.nn.Module:
        source, file, namespace = self.source, "random_program.py", dict[str, Any](NAMESPACE)
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        exec(compile(source, file, "exec"), namespace)
        model = type("Program", (torch.nn.Module,), {"forward": namespace["forward"]})()
        for name, tensor in self.stored().items():
            model.register_buffer(name, tensor)
        return model.eval()

    def __str__(self) -> str:
        options = [
            f"{field.name} = {value}"
            for field in fields(Options)
            if (value := getattr(self.options, field.name)) != field.default
        ]
        return "".join(f"# {line}\n" for line in (*self.tensors, *options)) + self.source
