"""Digests of spans of memory, about as fast as the memory can be read."""

import ctypes
from collections.abc import Iterable
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from ...abi import PARALLEL
from .. import jit
from ..memory import address_of
from ..threads import pool

Span = tuple[int, int]
"""A range of memory: the address of its first byte, and the one past its last."""

_TASK_BYTES = 1 << 20
_DIGEST_WORDS = 32

# Each of 32 lanes folds every 32nd word into its state. A step can be undone given either the state
# or the word, so a change to one word always shows. Several cancel only by chance, in 64 bits.
_CODE = """
declare void @stepwell_parallel(ptr, ptr, i64, i64, i64)

; A row of `table` has the start and the end of a span, and a row of `digests` 32 words.
define void @digest(ptr %table, ptr %digests, i64 %rows, i64 %threads) nounwind {
  %frame = alloca [2 x ptr]
  %half = insertvalue [2 x ptr] poison, ptr %table, 0
  %both = insertvalue [2 x ptr] %half, ptr %digests, 1
  store [2 x ptr] %both, ptr %frame
  call void @stepwell_parallel(ptr @digest_rows, ptr %frame, i64 %rows, i64 1, i64 %threads)
  ret void
}

define internal void @digest_rows(i64 %first, i64 %last, ptr %frame) nounwind {
entry:
  %padded = alloca <32 x i64>, align 8
  %both = load [2 x ptr], ptr %frame
  %table = extractvalue [2 x ptr] %both, 0
  %digests = extractvalue [2 x ptr] %both, 1
  br label %rows

rows:
  %row = phi i64 [%first, %entry], [%row.next, %tail]
  %finished = icmp eq i64 %row, %last
  br i1 %finished, label %done, label %span

span:
  %span.at = getelementptr [2 x i64], ptr %table, i64 %row
  %ends = load [2 x i64], ptr %span.at
  %start = extractvalue [2 x i64] %ends, 0
  %end = extractvalue [2 x i64] %ends, 1
  br label %blocks

blocks:
  %address = phi i64 [%start, %span], [%address.next, %block]
  %state = phi <32 x i64> [zeroinitializer, %span], [%state.next, %block]
  %at = inttoptr i64 %address to ptr
  %left = sub i64 %end, %address
  %whole = icmp uge i64 %left, 256
  br i1 %whole, label %block, label %tail

block:
  %words = load <32 x i64>, ptr %at, align 1
  %joined = xor <32 x i64> %state, %words
  %high = lshr <32 x i64> %joined, splat (i64 32)
  %folded = xor <32 x i64> %joined, %high
  %spread = mul <32 x i64> %folded, splat (i64 u0x9E3779B97F4A7C15)
  %top = lshr <32 x i64> %spread, splat (i64 29)
  %mixed = xor <32 x i64> %spread, %top
  %state.next = mul <32 x i64> %mixed, splat (i64 u0xD1342543DE82EF95)
  %address.next = add i64 %address, 256
  br label %blocks

tail:
  store <32 x i64> zeroinitializer, ptr %padded, align 8
  call void @llvm.memcpy.p0.p0.i64(ptr %padded, ptr %at, i64 %left, i1 false)
  %rest = load <32 x i64>, ptr %padded, align 8
  %digest = xor <32 x i64> %state, %rest
  %digest.at = getelementptr [32 x i64], ptr %digests, i64 %row
  store <32 x i64> %digest, ptr %digest.at, align 8
  %row.next = add i64 %row, 1
  br label %rows

done:
  ret void
}
"""
_Entry = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


class Digest:
    """A digest of some spans of memory, to detect changes. They must be mapped at every check."""

    def __init__(self, spans: Iterable[Span], threads: int) -> None:
        rows = [
            (start, min(start + _TASK_BYTES, end))
            for first, end in spans
            for start in range(first, end, _TASK_BYTES)
        ]
        self._table, self._run = np.array(rows, np.int64), _Entry(_library()["digest"])
        size = sum(end - start for start, end in rows)
        self._threads = max(1, min(threads, size // _TASK_BYTES))
        pool.undo_openmp_binding()  # this may start the workers
        self._first = self._take()

    def has_changed(self) -> bool:
        return self._take() != self._first

    def _take(self) -> bytes:
        digests = np.empty((rows := len(self._table), _DIGEST_WORDS), np.int64)
        self._run(address_of(self._table), address_of(digests), rows, self._threads)
        return digests.tobytes()


@cache
def _library() -> llvm.ResourceTracker:
    parallel = pool.entries()[PARALLEL]
    jit.keep_forever(library := jit.link([_CODE], ["digest"], {PARALLEL: parallel}))
    return library
