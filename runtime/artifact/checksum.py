"""zlib's CRC-32, on all cores. For a large file it is much of the time that loading takes."""

import zlib
from typing import Any

from ..threads.chunks import map_chunks

# Polynomials over GF(2), with the constant term in the top bit.
_MODULUS, _ONE = 0xEDB88320, 1 << 31


def crc32(data: Any) -> int:
    view = memoryview(data)
    (total, _), *rest = map_chunks(lambda x: (zlib.crc32(view[x]), len(view[x])), len(view))
    for crc, length in rest:
        total = _shifted(total, length) ^ crc
    return total


def _shifted(crc: int, length: int) -> int:
    """What `crc` adds to the checksum when `length` bytes follow: crc * x ** (8 * length)."""
    power = _ONE >> 8
    while length:
        crc = _product(crc, power) if length & 1 else crc
        power, length = _product(power, power), length >> 1
    return crc


def _product(a: int, b: int) -> int:
    product = 0
    for degree in range(32):
        product ^= b if a & _ONE >> degree else 0
        b = b >> 1 ^ (_MODULUS if b & 1 else 0)
    return product
