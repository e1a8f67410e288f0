"""Operators that find, sort or follow positions. The inputs are full of ties."""

import torch
import torch.nn.functional as F
from support import NAN

from .inputs import r

aten = torch.ops.aten


def ties(*shape):
    return torch.randint(-3, 4, shape).float()


def with_nans(x):
    return x.masked_fill(torch.rand(x.shape) < 0.1, NAN)


def extremes(x):
    return x.max(1), x.min(0, keepdim=True), x.argmax(), x.argmin(-1), x.max(), x.min()


def sorts(x):
    tops = x.topk(5), x.topk(2, 0, largest=False), x.topk(20, sorted=False)
    return x.sort(stable=True), x.sort(0, descending=True), *tops, x.kthvalue(9), x.median(1)


def scatter_reduce(x, index):
    return [
        x.scatter_reduce(1, index, x.flip(0), reduce, include_self=include_self)
        for reduce in ("sum", "prod", "mean", "amax", "amin")
        for include_self in (True, False)
    ]


def masks(x):
    mask = x > 0
    return x.nonzero(), x.nonzero_static(size=9), x[mask], x.masked_scatter(mask, x.flip(0))


def strided(x):
    y = x.t().exp()  # which lies in memory as x does
    y.fill_diagonal_(9)
    return y.as_strided((2, 3), (1, 2), 1), x[1].as_strided((2,), (4,)), x.unfold(1, 2, 2), y


def bags(weight, indices, offsets):
    modes = [
        F.embedding_bag(indices, weight, offsets, mode=m, padding_idx=2)
        for m in ("sum", "mean", "max")
    ]
    return modes, F.embedding_bag(
        indices,
        weight,
        offsets,
        mode="sum",
        per_sample_weights=indices / 3,
        include_last_offset=True,
    )


def extended(x):
    modes = "reflect", "replicate"
    padded = [F.pad(x[(0,) * (3 - n)], (2, 1) * n, mode) for n in (1, 2, 3) for mode in modes]
    return padded, x.roll(7), x.roll((1, -9, 2), (1, 3, 1))


CASES = {
    "large-identity": lambda: (lambda x: torch.eye(300, 3) + x, r(3)),
    "labels-that-end-early": lambda: (
        lambda x, labels: [
            F.multilabel_margin_loss(x, labels, reduction=how) for how in ("none", "mean", "sum")
        ],
        r(3, 4),
        torch.tensor([[3, 0, -1, 1], [2, 2, 1, 0], [-1, 0, 0, 0]]),
    ),
    "extended": lambda: (extended, r(2, 3, 4, 5)),
    "extremes": lambda: (extremes, ties(5, 37)),
    "extremes-with-nan": lambda: (extremes, with_nans(ties(5, 9))),
    "running-extremes": lambda: (lambda x: (x.cummax(1), x.cummin(0)), ties(5, 37)),
    "running-extremes-with-nan": lambda: (
        lambda x: (x.cummax(1), x.cummin(0)),
        with_nans(ties(5, 9)),
    ),
    "sort": lambda: (sorts, ties(5, 37)),
    "sort-with-nan": lambda: (
        lambda x: (sorts(x), x.nanmedian(1), x.median(), x.nanmedian()),
        with_nans(ties(5, 37)),
    ),
    "mode": lambda: (lambda x: x.mode(1), ties(5, 37)),
    "search": lambda: (
        lambda x, y: (
            torch.searchsorted(x.sort()[0], y),
            torch.bucketize(y, x[0].sort()[0], right=True),
        ),
        ties(3, 11),
        with_nans(ties(3, 9)),
    ),
    "scatter-reduce": lambda: (scatter_reduce, ties(3, 7), torch.randint(0, 5, (3, 6))),
    "masks": lambda: (masks, ties(4, 5)),
    "strided": lambda: (strided, r(4, 4)),
    "empty-strided": lambda: (
        lambda x: torch.empty_strided((3,), (1,))[:0] + torch.empty(3)[:0] + x[:0],
        r(3),
    ),
    "bags": lambda: (bags, r(6, 5), torch.randint(0, 6, (11,)), torch.tensor([0, 3, 3, 7, 11])),
    "positions-in-scalars": lambda: (
        lambda x, i: (
            x.gather(0, i),
            x.scatter(0, i, 2.0),
            x.index_select(0, i),
            x.sort(),
            x.max(0),
            x.cummax(0),
            x.nonzero(),
            x.flip(0),
        ),
        r(()),
        torch.tensor(0),
    ),
    "positions-in-nothing": lambda: (
        lambda x: (
            x.sort(0),
            x.argmax(1),
            x.topk(2),
            x.nonzero(),
            x.cumprod(0),
            x.prod(0),
            x.softmax(0),
            x[x > 0],
        ),
        r(0, 3),
    ),
}
