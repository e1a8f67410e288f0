"""Pooling, resizing, sampling and padding."""

import torch
import torch.nn.functional as F
from support import randomised
from torch import nn

from .inputs import r, special

aten = torch.ops.aten


def pooling(x):
    return (
        F.max_pool2d(x, 3, 2, 1, return_indices=True),
        F.max_pool2d(x, (2, 3), (1, 2), (1, 0), 2, ceil_mode=True, return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, (2, 3), 2, 1, ceil_mode=True, count_include_pad=False),
        F.adaptive_avg_pool2d(x, (4, 13)),
        F.adaptive_max_pool2d(x, (3, 5), return_indices=True),
    )


def pooling_volumes(x):
    return (
        F.max_pool3d(x, 2, ceil_mode=True, return_indices=True),
        F.avg_pool3d(x, 3, 2, 1, divisor_override=5),
        F.adaptive_avg_pool3d(x, (2, 3, 4)),
        F.adaptive_max_pool3d(x, 2, return_indices=True),
    )


def resizing(x):
    modes = {3: ["linear"], 4: ["bilinear", "bicubic"], 5: ["trilinear"]}[x.ndim]
    options = [{"mode": mode} for mode in ("nearest", "nearest-exact", *modes)]
    options += [{"mode": mode, "align_corners": True} for mode in modes]
    options += [{"mode": mode, "antialias": True} for mode in (*modes, "lanczos") if x.ndim == 4]
    sizes = {"size": 4}, {"scale_factor": 2}, {"scale_factor": 1.7}
    return [F.interpolate(x, **size, **option) for option in options for size in sizes]


def sampling(x, grid):
    return [
        F.grid_sample(x, grid, mode, padding, align_corners)
        for mode in ("bilinear", "nearest", "bicubic")[: 7 - x.ndim]
        for padding in ("zeros", "border", "reflection")
        for align_corners in (False, True)
    ]


def padding(x):
    modes = [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")]
    return modes, F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1)


CASES = {
    "pooling": lambda: (pooling, r(2, 3, 7, 10).round()),
    "pooling-with-nan": lambda: (pooling, special()[:36].view(1, 6, 6).roll(3, 1)),
    "pooling-volumes": lambda: (pooling_volumes, r(1, 2, 5, 4, 7).round()),
    "resizing-1d": lambda: (resizing, r(2, 3, 11)),
    "resizing-2d": lambda: (resizing, r(1, 2, 11, 7)),
    "resizing-3d": lambda: (resizing, r(1, 2, 3, 4, 5)),
    "sampling-2d": lambda: (sampling, r(2, 3, 5, 6), r(2, 4, 7, 2)),
    "sampling-3d": lambda: (sampling, r(1, 2, 3, 5, 6), r(1, 2, 4, 3, 3)),
    "padding": lambda: (padding, r(1, 2, 5, 6)),
    "group-norm": lambda: (randomised(nn.GroupNorm(2, 6)), r(3, 6, 5, 7)),
}
