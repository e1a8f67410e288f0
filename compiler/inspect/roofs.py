"""Measures the two limits of this machine: float32 multiply-adds, and reads from memory."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...abi import CACHE_LINE
from ...lowering.target import cpu as target
from ...lowering.to_llvm import machine_code
from ...lowering.to_loops.schedules.prefetch import MOST_STREAMS
from ...runtime import jit
from ...runtime.memory import address_of, allocate

CHAINS = 12  # enough independent sums to hide the latency on every port
STEPS = 5_000_000
STREAMED_BYTES = 256 << 20  # more than most caches hold


class FmaPeak:
    """Measures the peak rate of multiply-adds, with a loop that touches no memory."""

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
        self._library = jit.link([machine_code.object_file(source, target.host())], ["spin"], {})
        self._spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self._library["spin"])

    def flops(self) -> float:
        """The peak float operations per second, with all threads running at once."""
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
    """Measures the bytes read per second, with all threads at once.

    Some CPUs read faster in several streams, and others in one.
    """
    block = allocate(STREAMED_BYTES)
    block[:] = 1  # pages that were never written are all the same page
    return max(_read_rate(block, threads, streams) for streams in (1, MOST_STREAMS))


def _read_rate(block: np.ndarray, threads: int, streams: int) -> float:
    share, reader = len(block) // threads, jit.link([_reader_source(streams)], ["read"], {})
    read = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(reader["read"])
    # An odd number of lines keeps the streams in different sets of the cache.
    length = (share // streams // CACHE_LINE - 1 | 1) * CACHE_LINE
    starts, seconds = [address_of(block) + n * share for n in range(threads)], []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(5):
            start = time.perf_counter()
            list(pool.map(read, starts, [length] * threads))
            seconds.append(time.perf_counter() - start)
    return threads * streams * length / min(seconds)


def _reader_source(count: int) -> str:
    streams = [
        f"%start{n} = mul i64 %length, {n}\n%at{n} = getelementptr i8, ptr %line, i64 %start{n}\n"
        f"load volatile i8, ptr %at{n}"
        for n in range(count)
    ]
    source = [
        "define void @read(ptr %data, i64 %length) {",
        "entry:",
        "br label %loop",
        "loop:",
        "%done = phi i64 [0, %entry], [%following, %loop]",
        "%line = getelementptr i8, ptr %data, i64 %done",
        *streams,
        f"%following = add i64 %done, {CACHE_LINE}",
        "%more = icmp ult i64 %following, %length",
        "br i1 %more, label %loop, label %end",
        "end:",
        "ret void",
        "}",
    ]
    return "\n".join(source)
