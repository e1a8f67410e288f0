"""The instruction sets of this machine, by LLVM's names."""

from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite.binding as llvm

# LLVM does not look for Arm's dot products, so Linux is asked.
_ARM_EXTENSIONS = {"asimddp": "dotprod", "bf16": "bf16"}


@cache
def host_features() -> dict[str, bool]:
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot list them on some Arm systems; the CPU's name implies them
        return {}
    if features.get("neon"):
        with suppress(OSError):
            listed = Path("/proc/cpuinfo").read_text().split()
            features |= {name: True for flag, name in _ARM_EXTENSIONS.items() if flag in listed}
    return features
