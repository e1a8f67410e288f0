"""The table of microkernels: the instructions that a register tile multiplies and adds with.

One step of a microkernel has the shape 1 x lanes x `depth`. It broadcasts one word of the left
factor, multiplies it by a vector of words of the right factor, and adds to a vector of sums. So the
right factor is packed with `depth` neighbours along K in each word.

A new dot product is one row here, and one emitter in to_llvm/dots.py.
"""

from dataclasses import dataclass

from ...dialects.tensor import DType


@dataclass(frozen=True)
class Microkernel:
    name: str
    lhs: DType
    rhs: DType
    sums: DType
    instruction: str
    """The name of its emitter in to_llvm/dots.py, or "fma"."""
    bits: int | None
    """The vector width that it needs, or None for any width."""
    features: tuple[str, ...]
    """LLVM's names of the instruction sets that it needs."""
    cycles: float
    """The reciprocal throughput of one step, unless a machine's model says otherwise."""
    temporaries: int = 0
    """The vector registers that it needs besides its operands."""

    def __post_init__(self) -> None:
        assert self.lhs.bits == self.rhs.bits and self.sums.bits % self.lhs.bits == 0
        assert self.bits or not self.features, "an instruction set has vectors of certain widths"

    @property
    def depth(self) -> int:
        """How many products one step adds to each sum."""
        return self.sums.bits // self.lhs.bits


_F32 = DType.f32, DType.f32, DType.f32
_F64 = DType.f64, DType.f64, DType.f64
_BF16 = DType.bf16, DType.bf16, DType.f32
_I8 = DType.i8, DType.i8, DType.i32  # its right factor is never -128
_U8 = DType.i8, DType.u8, DType.i32
_U8_I8 = DType.u8, DType.i8, DType.i32
_U7 = DType.u7, DType.i8, DType.i32

_ROWS = (
    Microkernel("fma.f32", *_F32, "fma", None, (), 0.5),
    Microkernel("fma.f64", *_F64, "fma", None, (), 0.5),
    Microkernel("avx512.bf16", *_BF16, "vdpbf16ps", 512, ("avx512bf16",), 0.5),
    Microkernel("neon.bf16", *_BF16, "bfdot", 128, ("bf16",), 0.5),
    Microkernel("portable.bf16", *_BF16, "shift and fma", None, (), 1.25, temporaries=3),
    Microkernel("avx512.vnni", *_U8, "vpdpbusd", 512, ("avx512vnni",), 0.5),
    Microkernel("avx.vnni", *_U8, "vpdpbusd", 256, ("avxvnni",), 0.5),
    Microkernel("avx512.u8", *_U8, "pmaddwd", 512, ("avx512bw",), 2.5, temporaries=6),
    Microkernel("avx2.u8", *_U8, "pmaddwd", 256, ("avx2",), 1.5, temporaries=5),
    Microkernel("portable.u8", *_U8, "widen and multiply", None, (), 8, temporaries=3),
    Microkernel("neon.dotprod", *_I8, "sdot", 128, ("dotprod",), 0.5),
    Microkernel("avx512.i8", *_I8, "pmaddubsw", 512, ("avx512bw",), 2, temporaries=3),
    Microkernel("avx2.i8", *_I8, "pmaddubsw", 256, ("avx2",), 1.25, temporaries=3),
    Microkernel("ssse3.i8", *_I8, "pmaddubsw", 128, ("ssse3",), 1.25, temporaries=3),
    Microkernel("portable.i8", *_I8, "widen and multiply", None, (), 4, temporaries=3),
    Microkernel("avx512.vnni.u8_i8", *_U8_I8, "vpdpbusd", 512, ("avx512vnni",), 0.5),
    Microkernel("avx.vnni.u8_i8", *_U8_I8, "vpdpbusd", 256, ("avxvnni",), 0.5),
    Microkernel("avx512.u8_i8", *_U8_I8, "pmaddwd", 512, ("avx512bw",), 2.5, temporaries=6),
    Microkernel("avx2.u8_i8", *_U8_I8, "pmaddwd", 256, ("avx2",), 1.5, temporaries=5),
    Microkernel("portable.u8_i8", *_U8_I8, "widen and multiply", None, (), 8, temporaries=3),
    Microkernel("avx512.vnni.u7", *_U7, "vpdpbusd", 512, ("avx512vnni",), 0.5),
    Microkernel("avx.vnni.u7", *_U7, "vpdpbusd", 256, ("avxvnni",), 0.5),
    Microkernel("neon.dotprod.u7", *_U7, "sdot", 128, ("dotprod",), 0.5),
    Microkernel("avx512.u7", *_U7, "pmaddubsw", 512, ("avx512bw",), 1.5, temporaries=2),
    Microkernel("avx2.u7", *_U7, "pmaddubsw", 256, ("avx2",), 1, temporaries=2),
    Microkernel("ssse3.u7", *_U7, "pmaddubsw", 128, ("ssse3",), 1, temporaries=2),
    Microkernel("portable.u7", *_U7, "widen and multiply", None, (), 4, temporaries=3),
)
MICROKERNELS = {row.name: row for row in _ROWS}
