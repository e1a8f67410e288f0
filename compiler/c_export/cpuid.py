"""Where the `cpuid` instruction reports each x86 feature that LLVM may use unasked.

On Arm, Linux's auxiliary vector reports them, and the type of its entry stands for the leaf.
"""

from collections.abc import Container

_EAX, _EBX, _ECX, _EDX = range(4)
_AT_HWCAP, _AT_HWCAP2 = 16, 26
# By leaf, subleaf and register, the bit of each.
_BITS = {
    (1, 0, _ECX): "sse3:0 ssse3:9 fma:12 sse4.1:19 sse4.2:20 movbe:22 popcnt:23 avx:28 f16c:29",
    (7, 0, _EBX): "bmi:3 avx2:5 bmi2:8 avx512f:16 avx512dq:17 avx512ifma:21 avx512cd:28 "
    "avx512bw:30 avx512vl:31",
    (7, 0, _ECX): "avx512vbmi:1 avx512vbmi2:6 gfni:8 avx512vnni:11 avx512bitalg:12 "
    "avx512vpopcntdq:14",
    (7, 0, _EDX): "avx512fp16:23",
    (7, 1, _EAX): "avxvnni:4 avx512bf16:5 avxifma:23",
    (7, 1, _EDX): "avxvnniint8:4 avxneconvert:5 avxvnniint16:10 avx10.1:19 egpr:21",
    (0x80000001, 0, _ECX): "lzcnt:5 sse4a:6 prfchw:8 xop:11 fma4:16 tbm:21",
    (_AT_HWCAP, 0, 0): "dotprod:20",
    (_AT_HWCAP2, 0, 0): "bf16:14",
}


def places_of(features: Container[str]) -> dict[str, tuple[int, int, int, int]]:
    """The `cpuid` leaf, subleaf, register and bit of each of `features`, by name."""
    listed = ((place, *x.split(":")) for place, bits in _BITS.items() for x in bits.split())
    return {name: (*place, int(bit)) for place, name, bit in listed if name in features}
