"""Four-bit numbers for NumPy, which has no such type. Only a program holds them two to a byte."""

import numpy as np

# A record keeps one number in a byte, and refuses arithmetic on it.
UINT4 = np.dtype([("uint4", np.uint8)])


def as_stored(array: np.ndarray) -> np.ndarray:
    """An array as a program holds it: four-bit numbers fill 32-bit words from their low bits."""
    if array.dtype != UINT4:
        return array
    numbers = np.pad(array.view(np.uint8).reshape(-1), (0, -array.size % 8))
    return numbers[::2] | numbers[1::2] << 4
