"""The emitters of `native.dot`, one for each instruction in the table of microkernels.

An emitter takes two vectors of 32-bit words and the sums, and returns the new sums. On bytes, all
give the same sums.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from llvmlite import ir

from ...dialects import native
from ...dialects.tensor import DType
from ...errors import CompileError
from ..target.microkernels import MICROKERNELS, Microkernel
from .instructions import I8, I16, I32, Builder, llvm_type, rule_for

Emitter: TypeAlias = Callable[[Builder, Microkernel, Any, Any, Any], Any]

# By the bits in a vector: the multiply-adds of pairs of bytes and of pairs of shorts.
_X86_PAIRS = {
    128: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    256: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    512: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}
_X86_SIGN = {128: "ssse3.psign.b.128", 256: "avx2.psign.b"}


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


@rule_for("native.dot")
def _dot(b: Builder, op: native.DotOp, type: Any, lhs: Any, rhs: Any, sums: Any) -> Any:
    row = MICROKERNELS.get(name := op.microkernel.data)
    if (
        row is None
        or row.instruction not in EMITTERS
        or not b.target.supports(row)
        or (type.element, type.count) != (llvm_type(row.sums.scalar), b.target.lanes())
    ):
        raise CompileError(
            f"{b.target.name} has no microkernel {name!r} that adds to a {op.result.type}.\n"
            "Start from a stage before lower-to-loops."
        )
    return EMITTERS[row.instruction](b, row, lhs, rhs, sums)


@rule_for("native.round")
def _round(b: Builder, op: native.RoundOp, type: Any, x: Any) -> Any:
    if not b.target.microkernels(DType.bf16)[0].features:
        raise CompileError(
            f"{b.target.name} has no instruction that rounds to bfloat16.\n"
            "Start from a stage before lower-to-loops."
        )
    return b.bitcast(b.fptrunc(x, ir.VectorType(_BFLOAT, type.count)), type)


def _as(b: Builder, element: Any, row: Microkernel, *words: Any) -> list[Any]:
    """Bitcasts vectors of 32-bit words to vectors of the narrow numbers in them."""
    return [b.bitcast(x, ir.VectorType(element, row.depth * x.type.count)) for x in words]


def _vpdpbusd(b: Builder, row: Microkernel, lhs: Any, rhs: Any, sums: Any) -> Any:
    name = f"llvm.x86.avx512.vpdpbusd.{row.bits}"
    unsigned_first = (lhs, rhs) if row.lhs.is_unsigned else (rhs, lhs)
    return b.external(name, sums.type, [sums, *_as(b, I8, row, *unsigned_first)])


def _sdot(b: Builder, row: Microkernel, lhs: Any, rhs: Any, sums: Any) -> Any:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return b.external(name, sums.type, [sums, *_as(b, I8, row, rhs, lhs)])


def _vdpbf16ps(b: Builder, row: Microkernel, lhs: Any, rhs: Any, sums: Any) -> Any:
    name = f"llvm.x86.avx512bf16.dpbf16ps.{row.bits}"
    return b.external(name, sums.type, [sums, *_as(b, _BFLOAT, row, rhs, lhs)])


def _bfdot(b: Builder, row: Microkernel, lhs: Any, rhs: Any, sums: Any) -> Any:
    name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    return b.external(name, sums.type, [sums, *_as(b, _BFLOAT, row, rhs, lhs)])


def _pmaddubsw(b: Builder, row: Microkernel, lhs: Any, rhs: Any, sums: Any) -> Any:
    """Emits a dot product of bytes with x86's `pmaddubsw`.

    That multiplies unsigned by signed bytes, and saturates the sum of each pair at 32,767. With a
    u7, or with the sign of lhs moved to rhs, a pair is at most 2 * 128 * 127, so it never does.
    """
    lhs, rhs = _as(b, I8, row, lhs, rhs)
    bytes, bits = lhs.type, 8 * lhs.type.count
    shorts, (add_bytes, add_shorts) = ir.VectorType(I16, bits // 16), _X86_PAIRS[bits]
    if not row.lhs.is_unsigned:
        is_negative = b.icmp_signed("<", lhs, ir.Constant(bytes, None))
        if bits in _X86_SIGN:
            rhs = b.external(f"llvm.x86.{_X86_SIGN[bits]}", bytes, [rhs, lhs])
        else:
            rhs = b.select(is_negative, b.neg(rhs), rhs)
        lhs = b.select(is_negative, b.neg(lhs), lhs)
    pairs = b.external(f"llvm.x86.{add_bytes}", shorts, [lhs, rhs])
    words = b.external(f"llvm.x86.{add_shorts}", sums.type, [pairs, b.splat(I16(1), shorts)])
    return b.add(sums, words)


def _pmaddwd(b: Builder, row: Microkernel, lhs: Any, rhs: Any, sums: Any) -> Any:
    """Emits a dot product of any bytes, whose even and odd ones are widened to 16 bits in place."""
    shorts = ir.VectorType(I16, 2 * sums.type.count)
    eight, name = b.splat(I16(8), shorts), f"llvm.x86.{_X86_PAIRS[16 * shorts.count][1]}"

    def widened(words: Any, dtype: DType) -> list[Any]:
        pairs, shift = b.bitcast(words, shorts), b.lshr if dtype.is_unsigned else b.ashr
        return [shift(b.shl(pairs, eight), eight), shift(pairs, eight)]

    for factors in zip(widened(lhs, row.lhs), widened(rhs, row.rhs), strict=True):
        sums = b.add(sums, b.external(name, sums.type, factors))
    return sums


def _widen_and_multiply(b: Builder, row: Microkernel, lhs: Any, rhs: Any, sums: Any) -> Any:
    lhs, rhs = _as(b, I8, row, lhs, rhs)
    # Two products of signed bytes fit in 16 bits.
    wide = ir.VectorType(I32 if DType.u8 in (row.lhs, row.rhs) else I16, lhs.type.count)
    left, right = (b.zext if x is DType.u8 else b.sext for x in (row.lhs, row.rhs))
    evens, odds = _evens_and_odds(b, b.mul(left(lhs, wide), right(rhs, wide)))
    evens, odds = _evens_and_odds(b, b.add(evens, odds))
    return b.add(sums, b.add(b.sext(evens, sums.type), b.sext(odds, sums.type)))


def _shift_and_fma(b: Builder, row: Microkernel, lhs: Any, rhs: Any, sums: Any) -> Any:
    for widen, operand in ((b.and_, I32(-1 << 16)), (b.shl, I32(16))):
        factors = (b.bitcast(widen(x, b.splat(operand, x.type)), sums.type) for x in (lhs, rhs))
        sums = b.intrinsic("fmuladd", sums.type, [*factors, sums])
    return sums


def _evens_and_odds(b: Builder, x: Any) -> list[Any]:
    lanes = ir.VectorType(I32, x.type.count // 2)
    picks = (ir.Constant(lanes, list(range(first, x.type.count, 2))) for first in (0, 1))
    return [b.shuffle_vector(x, x, pick) for pick in picks]


EMITTERS: dict[str, Emitter] = {
    "vpdpbusd": _vpdpbusd,
    "sdot": _sdot,
    "vdpbf16ps": _vdpbf16ps,
    "bfdot": _bfdot,
    "pmaddubsw": _pmaddubsw,
    "pmaddwd": _pmaddwd,
    "widen and multiply": _widen_and_multiply,
    "shift and fma": _shift_and_fma,
}
