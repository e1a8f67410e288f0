"""Single operators at shapes that a plain loop nest runs slowly. Each gives a model and inputs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

r, unit = torch.randn, torch.rand


def ids(limit: int, *shape: int) -> torch.Tensor:
    return torch.randint(limit, shape)


BUILDERS: dict[str, Callable[[], tuple[Any, tuple[Any, ...]]]] = {
    "embedding-bag": lambda: (
        nn.EmbeddingBag(50_000, 64),
        (ids(50_000, 40_000), torch.arange(0, 40_000, 20)),
    ),
    "gather": lambda: (lambda x, i: x.gather(1, i), (r(1000, 1000), ids(1000, 1000, 1000))),
    "scatter-max": lambda: (
        lambda x, i: torch.zeros(10_000, 64).scatter_reduce(
            0, i[:, None].expand(-1, 64), x, "amax"
        ),
        (r(50_000, 64), ids(10_000, 50_000)),
    ),
    "elu": lambda: (F.elu, (r(500_000),)),
    "softplus": lambda: (F.softplus, (r(500_000),)),
    "sin": lambda: (torch.sin, (r(500_000),)),
    "log1p": lambda: (torch.log1p, (unit(500_000),)),
    "power": lambda: (lambda x: x**2.2, (unit(500_000),)),
    "atan2": lambda: (torch.atan2, (r(500_000), r(500_000))),
    "softmax-float64": lambda: (lambda x: x.softmax(1), (r(500, 1000).double(),)),
    "transpose": lambda: (lambda x: x.t().contiguous(), (r(2048, 2048),)),
    "reflect-pad": lambda: (lambda x: F.pad(x, (3,) * 4, "reflect"), (r(1, 64, 128, 128),)),
    "cat-of-many": lambda: (lambda xs: torch.cat(xs, 1), ([r(64, 3 + n % 5) for n in range(100)],)),
    "sort-integers": lambda: (lambda x: x.sort(), (ids(10**6, 500_000),)),
    "median": lambda: (lambda x: x.median(1), (r(200, 2001),)),
    "stft": lambda: (
        lambda x: torch.stft(x, 400, 160, window=torch.hann_window(400), return_complex=True).abs(),
        (r(160_000),),
    ),
    "solve": lambda: (torch.linalg.solve, (r(256, 256), r(256, 16))),
    "transposed-convolution": lambda: (nn.ConvTranspose1d(128, 64, 11, 5, 3), (r(1, 128, 1000),)),
    "narrow-groups": lambda: (nn.Conv2d(128, 128, 3, padding=1, groups=32), (r(1, 128, 56, 56),)),
    "few-output-channels": lambda: (nn.Conv2d(64, 3, 3, padding=1), (r(1, 64, 128, 128),)),
    "antialiased-resize": lambda: (
        lambda x: F.interpolate(x, (224, 224), mode="bilinear", antialias=True),
        (r(1, 3, 720, 1280),),
    ),
}
