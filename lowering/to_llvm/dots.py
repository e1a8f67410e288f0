"""`native.dot`, by the best instructions that the target has. On bytes, all give the same sums."""

from typing import Any

from llvmlite import ir

from ...dialects import native
from .instructions import I8, I16, I32, Builder, rule_for

# By the bits in a vector: the feature, and the multiply-adds of pairs of bytes and of shorts.
_X86_PAIRS = {
    128: ("ssse3", "ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
    256: ("avx2", "avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
    512: ("avx512bw", "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
}
_X86_SIGN = {128: "ssse3.psign.b.128", 256: "avx2.psign.b"}


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


@rule_for("native.dot")
def _dot(b: Builder, op: native.DotOp, type: Any, lhs: Any, rhs: Any, sums: Any) -> Any:
    if op.numbers.data == "bf16":
        return _dot_of_halves(b, lhs, rhs, sums)
    lhs, rhs = (b.bitcast(x, ir.VectorType(I8, 4 * type.count)) for x in (lhs, rhs))
    is_unsigned, features, bits = op.numbers.data == "u8", b.target.features, 32 * type.count
    if is_unsigned and b.target.has_vnni and (bits < 512 or "avx512vnni" in features):
        return b.external(f"llvm.x86.avx512.vpdpbusd.{bits}", type, [sums, rhs, lhs])
    if not is_unsigned and "dotprod" in features and bits == 128:
        return b.intrinsic("aarch64.neon.sdot", type, [sums, rhs, lhs], [type, lhs.type])
    if not is_unsigned and bits in _X86_PAIRS and _X86_PAIRS[bits][0] in features:
        return b.add(sums, _by_signs(b, lhs, rhs))
    # Two products of signed bytes fit in 16 bits.
    wide = ir.VectorType(I32 if is_unsigned else I16, lhs.type.count)
    widen_rhs = b.zext if is_unsigned else b.sext
    evens, odds = _evens_and_odds(b, b.mul(b.sext(lhs, wide), widen_rhs(rhs, wide)))
    evens, odds = _evens_and_odds(b, b.add(evens, odds))
    return b.add(sums, b.add(b.sext(evens, type), b.sext(odds, type)))


def _by_signs(b: Builder, lhs: Any, rhs: Any) -> Any:
    """x86 multiplies unsigned by signed bytes, and saturates the sum of each pair at 32,767.

    With the sign of lhs moved to rhs, a pair is at most 2 * 128 * 127, so it never does.
    """
    bytes, bits = lhs.type, 8 * lhs.type.count
    shorts, words = ir.VectorType(I16, bits // 16), ir.VectorType(I32, bits // 32)
    _, add_bytes, add_shorts = _X86_PAIRS[bits]
    is_negative = b.icmp_signed("<", lhs, ir.Constant(bytes, None))
    if bits in _X86_SIGN:
        signed = b.external(f"llvm.x86.{_X86_SIGN[bits]}", bytes, [rhs, lhs])
    else:
        signed = b.select(is_negative, b.neg(rhs), rhs)
    size = b.select(is_negative, b.neg(lhs), lhs)
    pairs = b.external(f"llvm.x86.{add_bytes}", shorts, [size, signed])
    return b.external(f"llvm.x86.{add_shorts}", words, [pairs, b.splat(I16(1), shorts)])


def _dot_of_halves(b: Builder, lhs: Any, rhs: Any, sums: Any) -> Any:
    type, words, features = sums.type, lhs.type, b.target.features
    halves, bits = ir.VectorType(_BFLOAT, 2 * type.count), 32 * type.count
    name = None
    if "avx512bf16" in features:
        name = f"llvm.x86.avx512bf16.dpbf16ps.{bits}"
    elif "bf16" in features and bits == 128:
        name = "llvm.aarch64.neon.bfdot.v4f32.v8bf16"
    if name is not None:
        return b.external(name, type, [sums, b.bitcast(rhs, halves), b.bitcast(lhs, halves)])
    for widen, operand in ((b.and_, I32(-1 << 16)), (b.shl, I32(16))):
        factors = (b.bitcast(widen(x, b.splat(operand, words)), type) for x in (lhs, rhs))
        sums = b.intrinsic("fmuladd", type, [*factors, sums])
    return sums


def _evens_and_odds(b: Builder, x: Any) -> list[Any]:
    lanes = ir.VectorType(I32, x.type.count // 2)
    picks = (ir.Constant(lanes, list(range(first, x.type.count, 2))) for first in (0, 1))
    return [b.shuffle_vector(x, x, pick) for pick in picks]
