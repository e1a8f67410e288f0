"""Whether this machine can run a piece of code."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from ..host import host_features


@dataclass(frozen=True)
class Needs:
    architecture: str
    system: str
    features: Sequence[str]
    """The required CPU features by LLVM's names, or the CPU's name where LLVM cannot list them."""

    @staticmethod
    def of(triple: str, features: Sequence[str]) -> "Needs":
        architecture, _, system, *_ = triple.replace("arm64", "aarch64").split("-")
        return Needs(architecture, system.rstrip("0123456789."), features)

    def missing(self) -> list[str]:
        offered = _this_machine()
        if self.architecture != offered.architecture:
            return [self.architecture]
        if self.system != offered.system:
            return [self.system]
        return [name for name in self.features if name not in offered.features]


@cache
def _this_machine() -> Needs:
    features = [name for name, present in host_features().items() if present]
    return Needs.of(llvm.get_process_triple(), features or [llvm.get_host_cpu_name()])
