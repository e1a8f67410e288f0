"""zlib's CRC-32, on all cores. For a large file it is most of the time that loading takes."""

import threading
import zlib
from typing import Any

from .quotas import usable_cores

_LEAST_PIECE = 4 << 20
# Polynomials over GF(2), with the constant term in the top bit.
_MODULUS, _ONE = 0xEDB88320, 1 << 31


def crc32(data: Any) -> int:
    if len(data) < 2 * _LEAST_PIECE:
        return zlib.crc32(data)
    view, step = memoryview(data), max(_LEAST_PIECE, -(-len(data) // usable_cores()))
    pieces, sums = [view[start : start + step] for start in range(0, len(view), step)], {}

    def add_up(n: int) -> None:
        sums[n] = zlib.crc32(pieces[n])

    threads: list[threading.Thread] = []
    for n in range(1, len(pieces)):
        try:
            (thread := threading.Thread(target=add_up, args=[n], daemon=True)).start()
            threads.append(thread)
        except RuntimeError:  # the system has no more
            add_up(n)
    total = zlib.crc32(pieces[0])
    for thread in threads:
        thread.join()
    for n in range(1, len(pieces)):
        total = _shifted(total, len(pieces[n])) ^ sums[n]
    return total


def _shifted(crc: int, length: int) -> int:
    """What `crc` adds to the checksum when so many bytes follow: crc * x ** (8 * length)."""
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
