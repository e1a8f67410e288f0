"""The CPU that code is made for. Outside this folder, nothing tests a CPU's features."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from ...dialects.tensor import DType
from ...errors import CompileError
from ...host import host_features
from .machine import MACHINES, Machine, as_reported
from .microkernels import MICROKERNELS, Microkernel


@dataclass(frozen=True)
class Target:
    architecture: str
    cpu: str
    features: frozenset[str]
    """LLVM's names for the instruction sets that the code may use."""
    vector_bytes: int
    vector_registers: int
    machine: Machine
    extension: str = ""
    """The end of a named target's name, if it has dot products that its `cpu` does not imply."""

    @property
    def name(self) -> str:
        base = self.architecture if self.cpu == "generic" else self.cpu
        return f"{base}-{self.extension}" if self.extension else base

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or self.architecture == "aarch64"

    @property
    def masks_by_vectors(self) -> bool:
        """Whether masks are vectors, as with AVX, which has masked loads but no mask registers."""
        return "avx" in self.features and "avx512f" not in self.features

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.architecture == "aarch64"

    @property
    def triple(self) -> str:
        if self.architecture == host_architecture():
            return llvm.get_process_triple()
        return f"{self.architecture}-unknown-linux-gnu"

    def lanes(self, dtype: DType = DType.f32) -> int:
        return self.vector_bytes // dtype.computed.numpy.itemsize

    def supports(self, microkernel: Microkernel) -> bool:
        has_width = microkernel.bits in (None, 8 * self.vector_bytes)
        return has_width and self.features.issuperset(microkernel.features)

    def microkernels(self, lhs: DType, rhs: DType | None = None) -> list[Microkernel]:
        """The supported microkernels for factors of these types, the fastest first."""
        fitting = (x for x in MICROKERNELS.values() if x.lhs is lhs and rhs in (None, x.rhs))
        return sorted(filter(self.supports, fitting), key=self.cycles)

    def cycles(self, microkernel: Microkernel = MICROKERNELS["fma.f32"]) -> float:
        """The reciprocal throughput of one step. The default stands for any vector arithmetic."""
        return self.machine.cycles(microkernel, self.vector_bytes)

    def speed_up(self, microkernel: Microkernel) -> float:
        """A microkernel's peak rate of multiply-adds, over that of float32."""
        products = microkernel.depth * self.lanes(microkernel.sums) / self.lanes()
        return products * self.cycles() / self.cycles(microkernel)

    def extended(self, extension: str, *features: str) -> Target:
        return replace(self, extension=extension, features=self.features.union(features))

    @staticmethod
    def describe(architecture: str, cpu: str, features: frozenset[str]) -> Target:
        """The target for a CPU. One without a model of its own gets that of a named target."""
        if architecture == "aarch64":
            width, registers, typical = 16, 32, Machine()
        elif "avx512f" in features:
            width, registers, typical = 64, 32, MACHINES["x86-64-v4"]
        else:
            width, registers, typical = 32 if "avx2" in features else 16, 16, MACHINES["x86-64-v3"]
        return Target(architecture, cpu, features, width, registers, MACHINES.get(cpu, typical))


_SSE4 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_AVX2 = _SSE4 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# All of AMD's CPUs with AVX-512 have it, and none of Intel's.
_MARK_OF_AMD = "sse4a"

_V3 = Target.describe("x86_64", "x86-64-v3", _AVX2)
_V4 = Target.describe("x86_64", "x86-64-v4", _AVX512)
_ARM = Target.describe("aarch64", "generic", frozenset())
_NAMED = (
    Target.describe("x86_64", "x86-64-v2", _SSE4),
    _V3,
    _V3.extended("vnni", "avxvnni"),
    _V4,
    _V4.extended("vnni", "avx512vnni"),
    _V4.extended("bf16", "avx512vnni", "avx512bf16"),
    _ARM,
    _ARM.extended("dotprod", "dotprod"),
    _ARM.extended("bf16", "dotprod", "bf16"),
)
NAMED_TARGETS = {target.name: target for target in _NAMED}


def host_architecture() -> str:
    return llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")


@cache
def host() -> Target:
    if (architecture := host_architecture()) not in ("x86_64", "aarch64"):
        raise CompileError(f"Stepwell generates code for x86-64 and AArch64, not {architecture}.")
    features = frozenset(name for name, present in host_features().items() if present)
    typical = Target.describe(architecture, llvm.get_host_cpu_name(), features)
    return replace(typical, machine=as_reported(typical.machine))


def named(name: str | None) -> Target:
    if name is None:
        return host()
    if not isinstance(name, str) or name not in NAMED_TARGETS:
        raise CompileError(
            f"Unknown target {name!r}. Choose one of {', '.join(NAMED_TARGETS)}, "
            "or leave it out to compile for this CPU."
        )
    return NAMED_TARGETS[name]


def several(names: object) -> list[Target]:
    """The distinct targets for one name or a list of names."""
    listed: Any = names if isinstance(names, list | tuple) else [names]
    if not listed:
        raise CompileError("The list of targets is empty. Leave it out to compile for this CPU.")
    return list(dict.fromkeys(map(named, listed)))


def ranked(targets: Sequence[Target], precision: str) -> list[Target]:
    """The targets in such an order that, on any CPU, the first that it can run is the fastest.

    More features are faster, but for `vdpbf16ps` on Intel's CPUs. So a target that has it is
    reserved for AMD's, if another in the list serves Intel's at least as well.
    """
    slow = NAMED_TARGETS["x86-64-v4-bf16"]
    better = ["x86-64-v4-vnni", *["x86-64-v4"] * (precision == "bf16")]
    if any(target.name in better for target in targets):
        targets = [x.extended(x.extension, _MARK_OF_AMD) if x == slow else x for x in targets]
    return fastest_first(targets)


def fastest_first(targets: Iterable[Target]) -> list[Target]:
    return sorted(targets, key=lambda x: (x.vector_bytes, len(x.features), x.name), reverse=True)
