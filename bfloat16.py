"""bfloat16 for NumPy, which has no such type."""

import numpy as np

# A record keeps the bits, and refuses arithmetic on them.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)], align=True)
QUIET_NAN = 0x7FC0


def to_bfloat16(floats: np.ndarray) -> np.ndarray:
    """Rounds float32 to the nearest bfloat16, with ties to even."""
    bits = floats.view(np.uint32)
    upper = np.asarray(np.add(bits, 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16)
    upper[np.isnan(floats)] = QUIET_NAN
    return upper.view(BFLOAT16)


def without_bfloat16(array: np.ndarray) -> np.ndarray:
    """Widens a bfloat16 array to float32, and returns any other array as it is."""
    if array.dtype != BFLOAT16:
        return array
    return np.asarray(array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
