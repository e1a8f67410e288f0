"""The inverse short-time Fourier transform. PyTorch's checks its window with a Python `if`."""

import torch
from torch import Tensor

from .table import aten


def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    if not input.is_complex() or input.ndim not in (2, 3):
        raise ValueError("istft takes a complex tensor of rank 2 or 3")
    hop, width, norm = (
        hop_length or n_fft // 4,
        win_length or n_fft,
        "ortho" if normalized else None,
    )
    window = torch.ones(width, dtype=input.dtype.to_real()) if window is None else window
    window = torch.constant_pad_nd(window, [(n_fft - width) // 2, (n_fft - width + 1) // 2])
    if return_complex:
        frames = torch.fft.ifft(input.mT, norm=norm)
    else:
        frames = torch.fft.irfft(input.mT[..., : n_fft // 2 + 1], n_fft, norm=norm)
    signal = _overlapped(frames * window, hop)
    envelope = _overlapped(window.square().expand(frames.shape[-2:]), hop)

    start = n_fft // 2 if center else 0
    kept = signal.shape[-1] - 2 * start if length is None else length
    cut = [-start, start + kept - signal.shape[-1]]  # it pads if the frames end too soon
    envelope = torch.constant_pad_nd(envelope, cut, 1)
    aten._assert_async.msg((envelope.abs() >= 1e-11).all(), "the windows of istft leave a gap")
    return torch.constant_pad_nd(signal, cut) / envelope


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """Overlap-adds frames that begin `hop` apart. A sample gathers from the few that cover it."""
    count, width = frames.shape[-2:]
    samples = torch.arange(width + hop * (count - 1))[:, None]
    frame = samples // hop - torch.arange(-(-width // hop))
    place = samples - frame * hop
    covers = (frame >= 0) & (frame < count) & (place < width)
    return torch.where(covers, frames[..., frame * covers, place * covers], 0).sum(-1)
