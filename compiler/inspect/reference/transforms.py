"""What `kernel.fourier` and `kernel.eliminate` compute, with NumPy."""

import numpy as np


def fourier(mode: str, real: np.ndarray, imag: np.ndarray | None = None) -> np.ndarray:
    signals = real.astype(np.complex128)
    signals.imag = 0 if imag is None else imag
    if mode == "to_real":
        return np.fft.irfft(signals, axis=1, norm="forward")[None]
    if mode == "backward":
        result = np.fft.ifft(signals, axis=1, norm="forward")
    elif mode == "forward":
        result = np.fft.fft(signals, axis=1)
    else:
        result = np.fft.rfft(signals.real, axis=1)
    return np.stack([result.real, result.imag])


def eliminated(mode: str, matrices: np.ndarray) -> np.ndarray:
    result = np.array(matrices, order="C")
    for matrix in result.reshape(-1, *result.shape[-2:]):
        if mode == "pivoted":
            _factorise(matrix[:-1], pivots=matrix[-1])
        elif mode == "symmetric":
            _factorise(matrix, pivots=None)
        else:
            step = 1 if mode == "lower" else -1
            system, sides = np.split(matrix[::step], [len(matrix)], axis=1)
            _substitute(system[:, ::step], sides)
    return result


def _factorise(a: np.ndarray, pivots: np.ndarray | None) -> None:
    for k in range(min(a.shape)):
        if pivots is None:
            a[k + 1 :, k] = a[k, k + 1 : len(a)]
        else:
            pivots[k] = other = k + np.abs(a[k:, k]).argmax()
            a[[k, other]] = a[[other, k]]
        a[k + 1 :, k] /= a[k, k] or 1
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


def _substitute(lower: np.ndarray, sides: np.ndarray) -> None:
    for k in range(len(lower)):
        sides[k] = (sides[k] - lower[k, :k] @ sides[:k]) / lower[k, k]
