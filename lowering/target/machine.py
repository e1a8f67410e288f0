"""The model of a machine, which every choice of a schedule, a tile or a precision path asks.

It is data, so a test can ask what would be chosen for a CPU that is not here. The figures are
rough, and only their ratios matter. No choice depends on the `threads` that a function runs on.
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from .microkernels import Microkernel

KB, MB = 1 << 10, 1 << 20


@dataclass(frozen=True)
class Machine:
    cores: int = 8
    """The number of cores in one socket."""
    threads_per_core: int = 1
    l1_bytes: int = 32 * KB
    l2_bytes: int = 512 * KB
    """The second-level cache of one core. `l1_bytes` is for one core too."""
    l2_bytes_per_cycle: float = 40
    l3_bytes_per_cycle: float = 4
    """The bandwidth for data that spills from a core's caches and comes back."""
    core_bytes_per_cycle: float = 4
    """The bandwidth from memory to one core, while the others are idle."""
    socket_bytes_per_cycle: float = 64
    """The bandwidth from memory to all cores together."""
    shortest_stream_bytes: int = 0
    """Reading at several places at once is slower than at one, unless each runs on for so long."""
    datapath_bytes: int = 64
    """The width of the vector units. A wider vector goes through in parts, one after another."""
    loads_per_cycle: int = 2
    latency: int = 4
    """The cycles from one multiply-add to the next that needs its result."""
    microkernel_cycles: tuple[tuple[str, float], ...] = ()
    """The cycles of a step, by microkernel name, where they differ from the microkernel table."""

    @property
    def l1_share(self) -> int:
        """The bytes of the first-level cache that one thread can count on."""
        return self.l1_bytes // self.threads_per_core

    @property
    def l2_share(self) -> int:
        """The bytes of the second-level cache that one thread can count on."""
        return self.l2_bytes // self.threads_per_core

    @property
    def scratch_bytes(self) -> int:
        """The bytes that a kernel can keep on its stack and in cache, while weights stream past."""
        return min(self.l2_share // 2, 768 * KB)

    @property
    def memory_bytes_per_cycle(self) -> float:
        """The bandwidth from memory to one core, while all cores are at work."""
        return min(self.core_bytes_per_cycle, self.socket_bytes_per_cycle / self.cores)

    def passes(self, vector_bytes: int) -> int:
        """In how many parts a vector goes through the core."""
        return max(vector_bytes // self.datapath_bytes, 1)

    def cycles(self, microkernel: Microkernel, vector_bytes: int) -> float:
        """The reciprocal throughput of one step of a microkernel."""
        usual = microkernel.cycles * self.passes(vector_bytes)
        return dict(self.microkernel_cycles).get(microkernel.name, usual)


# On Emerald Rapids, products by `vdpbf16ps` take 1.8 times as long as in float32.
_SLOW_BF16 = (("avx512.bf16", 1.8),)
_GOLDEN_COVE = Machine(
    l1_bytes=48 * KB, l2_bytes=2 * MB, socket_bytes_per_cycle=96, microkernel_cycles=_SLOW_BF16
)

# By LLVM's names. A named target has the smallest caches that are common among its CPUs.
MACHINES = {
    "x86-64-v2": Machine(l2_bytes=256 * KB),
    "x86-64-v3": Machine(l2_bytes=256 * KB),
    "x86-64-v4": Machine(l2_bytes=1 * MB),
    "znver1": Machine(datapath_bytes=16),
    "znver4": Machine(
        l2_bytes=1 * MB,
        datapath_bytes=32,
        socket_bytes_per_cycle=128,
        shortest_stream_bytes=32 * KB,
    ),
    "znver5": Machine(l1_bytes=48 * KB, l2_bytes=1 * MB, socket_bytes_per_cycle=128),
    "cooperlake": Machine(l2_bytes=1 * MB, microkernel_cycles=_SLOW_BF16),
    "icelake-server": Machine(l1_bytes=48 * KB, l2_bytes=1280 * KB),
    "sapphirerapids": _GOLDEN_COVE,
    "emeraldrapids": _GOLDEN_COVE,
    "graniterapids": _GOLDEN_COVE,
}


def as_reported(typical: Machine, cpu: Path = Path("/sys/devices/system/cpu/cpu0")) -> Machine:
    """`typical`, with the caches and the cores that Linux reports, as far as it does."""

    def cache_bytes(index: int) -> int:
        return int((cpu / f"cache/index{index}/size").read_text().strip().removesuffix("K")) * KB

    def count(siblings: str) -> int:
        return int((cpu / "topology" / siblings).read_text().replace(",", ""), 16).bit_count()

    machine = typical
    with suppress(OSError, ValueError):
        l1, l2 = cache_bytes(0) or typical.l1_bytes, cache_bytes(2) or typical.l2_bytes
        machine = replace(machine, l1_bytes=l1, l2_bytes=l2)
    with suppress(OSError, ValueError):
        threads = max(count("thread_siblings"), 1)
        cores = max(count("core_siblings") // threads, 1)
        machine = replace(machine, cores=cores, threads_per_core=threads)
    return machine
