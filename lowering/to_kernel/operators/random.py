"""The counter-based generator behind all random operators.

A number depends only on a key and on its own position, so threads may compute any in any order.
"""

from ....dialects.tensor import DType
from ..scalar import Scalar
from .table import binary

# Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011). It needs no multiplication.
ROTATIONS, PARITY, ROUNDS = (13, 15, 26, 6, 17, 29, 16, 24), 0x1BD11BDA, 20


def threefry(key: Scalar, counter: Scalar) -> Scalar:
    """The Threefry-2x32 random bits for `key` and `counter`.

    These two and the result each hold two 32-bit words in an i64, the first in the lower half.
    """
    keys = _words(key)
    keys.append(keys[0] ^ keys[1] ^ PARITY)
    a, b = (word + keys[n] for n, word in enumerate(_words(counter)))
    for round in range(ROUNDS):
        a += b
        b = _rotated(b, ROTATIONS[round % 8]) ^ a
        if round % 4 == 3:
            n = round // 4 + 1
            a, b = a + keys[n % 3], b + keys[(n + 1) % 3] + n
    return a.to(DType.i64) & 0xFFFFFFFF | b.to(DType.i64) << 32


def _words(whole: Scalar) -> list[Scalar]:
    return [whole.to(DType.i32), (whole >> 32).to(DType.i32)]


def _rotated(word: Scalar, distance: int) -> Scalar:
    return word << distance | word >> (32 - distance) & (1 << distance) - 1


binary("threefry", threefry)
