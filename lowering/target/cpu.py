"""What the schedules and LLVM need to know about a CPU."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from ...dialects.tensor import DType
from ...errors import CompileError
from ...host import host_features


@dataclass(frozen=True)
class Target:
    architecture: str
    cpu: str
    features: frozenset[str]
    """LLVM's names for the instruction sets that the code may use."""
    vector_bytes: int
    vector_registers: int
    cache_bytes: int
    """The size of one core's second-level cache."""

    @property
    def name(self) -> str:
        return self.architecture if self.cpu == "generic" else self.cpu

    @property
    def has_fma(self) -> bool:
        return "fma" in self.features or self.architecture == "aarch64"

    @property
    def masks_by_vectors(self) -> bool:
        """AVX has masked loads, but no registers for their masks."""
        return "avx" in self.features and "avx512f" not in self.features

    @property
    def converts_float16(self) -> bool:
        return "f16c" in self.features or self.architecture == "aarch64"

    @property
    def has_vnni(self) -> bool:
        """Whether one instruction sums products of unsigned and signed bytes."""
        return not self.features.isdisjoint(("avx512vnni", "avxvnni"))

    @property
    def has_bf16_dot(self) -> bool:
        return not self.features.isdisjoint(("avx512bf16", "bf16"))

    @property
    def triple(self) -> str:
        if self.architecture == host_architecture():
            return llvm.get_process_triple()
        return f"{self.architecture}-unknown-linux-gnu"

    @property
    def scratch_bytes(self) -> int:
        """What a kernel can keep on its stack and in the cache, while weights stream past."""
        return min(self.cache_bytes // 2, 768 << 10)

    def lanes(self, dtype: DType = DType.f32) -> int:
        return self.vector_bytes // dtype.computed.numpy.itemsize

    @staticmethod
    def describe(architecture: str, cpu: str, features: frozenset[str]) -> Target:
        """The cache is the smallest that is common among such CPUs."""
        if architecture == "aarch64":
            return Target(architecture, cpu, features, 16, 32, cache_bytes=512 << 10)
        if "avx512f" in features:
            return Target(architecture, cpu, features, 64, 32, cache_bytes=1 << 20)
        width = 32 if "avx2" in features else 16
        return Target(architecture, cpu, features, width, 16, cache_bytes=256 << 10)


_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

NAMED_TARGETS = {
    "x86-64-v2": Target.describe("x86_64", "x86-64-v2", _V2),
    "x86-64-v3": Target.describe("x86_64", "x86-64-v3", _V3),
    "x86-64-v4": Target.describe("x86_64", "x86-64-v4", _V4),
    "aarch64": Target.describe("aarch64", "generic", frozenset()),
}


def host_architecture() -> str:
    return llvm.get_process_triple().split("-")[0].replace("arm64", "aarch64")


@cache
def host() -> Target:
    if (architecture := host_architecture()) not in ("x86_64", "aarch64"):
        raise CompileError(f"Stepwell generates code for x86-64 and AArch64, not {architecture}.")
    features = frozenset(name for name, present in host_features().items() if present)
    typical = Target.describe(architecture, llvm.get_host_cpu_name(), features)
    return replace(typical, cache_bytes=_host_cache_bytes() or typical.cache_bytes)


def _host_cache_bytes() -> int | None:
    try:
        kibibytes = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text()
        return int(kibibytes.strip().removesuffix("K")) << 10
    except (OSError, ValueError):  # only Linux has the file, and not on every machine
        return None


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
    """From one name or a list of them."""
    listed: Any = names if isinstance(names, list | tuple) else [names]
    if not listed:
        raise CompileError("The list of targets is empty. Leave it out to compile for this CPU.")
    return list(dict.fromkeys(map(named, listed)))


def fastest_first(targets: Iterable[Target]) -> list[Target]:
    return sorted(targets, key=lambda x: (x.vector_bytes, len(x.features), x.name), reverse=True)
