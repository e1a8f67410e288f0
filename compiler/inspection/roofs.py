"""Measures the two limits of this machine: float32 multiply-adds, and reads from memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...lowering import machine_code, target
from ...runtime import jit
from ...runtime.memory import allocate

CHAINS = 12  # enough independent sums to hide the latency on every port
STEPS = 5_000_000
STREAMED_BYTES = 256 << 20  # more than most caches hold


class FmaPeak:
    """A loop that touches no memory."""

    def __init__(self, threads: int) -> None:
        self.threads, self.lanes = threads, target.host().lanes()
        vector, chains = f"<{self.lanes} x float>", range(CHAINS)
        fma = f"call {vector} @llvm.fmuladd.v{self.lanes}f32"
        source = "\n".join(
            [
                "define void @spin(ptr %data) {",
                "entry:",
                *(f"%start{n} = load volatile {vector}, ptr %data, align 4" for n in chains),
                f"%x = load volatile {vector}, ptr %data, align 4",
                "br label %loop",
                "loop:",
                "%step = phi i64 [0, %entry], [%following, %loop]",
                *(f"%sum{n} = phi {vector} [%start{n}, %entry], [%next{n}, %loop]" for n in chains),
                *(f"%next{n} = {fma}({vector} %x, {vector} %x, {vector} %sum{n})" for n in chains),
                "%following = add i64 %step, 1",
                f"%more = icmp ult i64 %following, {STEPS}",
                "br i1 %more, label %loop, label %done",
                "done:",
                *(f"store volatile {vector} %next{n}, ptr %data, align 4" for n in chains),
                "ret void",
                "}",
            ]
        )
        self._library = jit.link(machine_code.object_file(source, target.host()), ["spin"], {})
        self._spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library["spin"])

    def flops(self) -> float:
        """Operations per second, with all threads running at once."""
        with ThreadPoolExecutor(self.threads) as pool:
            return sum(pool.map(self._one_thread, range(self.threads)))

    def _one_thread(self, _: int) -> float:
        # Nonzero data, since a core that multiplies zeros draws less power and may clock higher.
        data = (ctypes.c_float * self.lanes)(*(0.37 + lane / 71 for lane in range(self.lanes)))
        seconds = []
        for _ in range(5):
            start = time.perf_counter()
            self._spin(type(data)(*data))
            seconds.append(time.perf_counter() - start)
        return 2 * CHAINS * self.lanes * STEPS / min(seconds)


def memory_bandwidth(threads: int) -> float:
    """Bytes per second, with all threads reading at once."""
    words = allocate(STREAMED_BYTES).view(np.int32)
    words[:] = 1  # pages that were never written are all the same page
    seconds = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(np.max, np.array_split(words, threads)))
            seconds.append(time.perf_counter() - start)
    return STREAMED_BYTES / min(seconds)
