"""Element-wise operators, reductions, views and products."""

import torch
import torch.nn.functional as F
from support import INF, NAN, Model, randomised
from torch import nn

from .inputs import r, sample, special

aten = torch.ops.aten


def unary(x):
    functions = (
        "neg reciprocal sqrt rsqrt exp log erf tanh sin cos floor ceil abs sigmoid relu isnan"
    )
    return [getattr(torch, name)(x) for name in functions.split()]


def activations(x):
    return (
        F.gelu(x, approximate="tanh"),
        F.silu(x),
        F.leaky_relu(x, 0.2),
        F.relu6(x),
        F.hardswish(x),
    )


def binary(x, y):
    return x + y, x * y, torch.maximum(x, y), torch.minimum(x, y), torch.where(x > y, x, y)


def comparisons(x, y):
    return x == y, x != y, x < y, x <= y, x > y, x >= y


def bits(x, y):
    logical = torch.logical_and, torch.logical_or, torch.logical_xor
    return x & y, x | y, x ^ y, ~x, torch.logical_not(x), *(op(x, y) for op in logical)


def reductions(x):
    dims = (0, 1, -1, (0, 2), (0, 1, 2))
    return [
        op(x, dim, keep)
        for op in (torch.sum, torch.amax, torch.amin)
        for dim in dims
        for keep in (False, True)
    ]


def powers(x):
    return (
        *(x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)),
        2 ** x.clamp(max=20),
        x.abs() ** x.tanh(),
    )


def indexing(x, i, j):
    return x[i], x[:, i], x[i, j], x[i, :, j], x[:, i[:, None], j], x[..., j], x[-i - 1]


def views(x):
    y = x.permute(2, 0, 1)
    return (
        y.reshape(10, -1),
        x[1, -2:, ::2],
        x[:, -1],
        x[:, -9:9],
        x[None, :, :1].squeeze(2).expand(2, -1, -1),
        *y.split([1, 4]),
        aten.alias(x),
    )


def placements(x, y):
    return (
        x.slice_scatter(y[:, :2], 1, 1, None, 3),
        x.slice_scatter(y[:0], 0, 2, 2),
        x.select_scatter(y[0], 0, -1),
        x.diagonal_scatter(y[0, :4], 1),
        x.diagonal_scatter(y[0, :2], 2, 1, 0),
        x.diagonal(-1),
        x.view(2, 2, 5).diagonal(1, -1, 0),
        F.pad(x, (2, -1, 0, 3), value=-INF),
        F.pad(x[None], (1, 2), "circular"),
        x.repeat(2, 1, 3),
        torch.empty_like(x).copy_(y[0].long()),
    )


def scatters(x, i, j):
    values = x[:3, :, 0] * 3
    return (
        x.index_put([i], x[0]),
        x.index_put([i[:, None], j], x[0, 0], accumulate=True),
        aten.index_put(x, [i, None, j], values),
        aten.index_put(x, [None, i * 0, j], x[:, :1, 0], accumulate=True),
        x.index_put([i[:0]], x[0]),
        x.index_put([x[..., 0] > 0], x[0, 0], accumulate=True),
        x.scatter(1, i.view(1, 3, 1), x),
        x.scatter(-1, i.view(1, 1, 3), 1),
        x.scatter_add(0, (i * 0).view(3, 1, 1).expand(3, 2, 2), x),
    )


def running_sums(x):
    return x.cumsum(0), x.cumsum(-1), x[:0].cumsum(1), x[0, 0].cumsum(0), (x > 0).cumsum(1)


def creation(x):
    return (
        torch.arange(3, 40, 3),
        torch.arange(5, -6, -2),
        torch.arange(0.5, 9, 0.37),
        torch.full((2, 3), -0.0),
        torch.full((2, 3), 0.0),
        torch.full_like(x, -INF),
        torch.ones(3, dtype=torch.bool),
        x.masked_fill(x > 0, torch.finfo(x.dtype).max),
    )


CASES = {
    "unary": lambda: (unary, special()),
    "unary-f64": lambda: (unary, special(torch.float64)),
    "unary-integers": lambda: (unary, torch.arange(-9, 12)),
    "activations": lambda: (activations, special()),
    "gelu": lambda: (F.gelu, torch.linspace(-120, 120, 1001)),
    "binary": lambda: (binary, special()[:, None], special()),
    "arithmetic": lambda: (
        lambda x, y: (
            x - y,
            x / y,
            2 - x,
            3 / x,
            torch.add(x, y, alpha=2),
            torch.sub(x, 1, alpha=0.5),
        ),
        special()[:, None],
        special(),
    ),
    "clamp": lambda: (
        lambda x, y: (x.clamp(-1, 2), x.clamp(max=0), x.clamp(y, y + 1)),
        special(),
        r(37),
    ),
    "comparisons": lambda: (comparisons, special()[:, None], special()),
    "comparisons-with-numbers": lambda: (
        lambda x: (
            *comparisons(x, 2.5),
            *comparisons(x, 3),
            *comparisons(x, torch.tensor(2.5).double()),
        ),
        torch.arange(9),
    ),
    "bits": lambda: (bits, sample(torch.int32, 19), sample(torch.uint8, 19) % 2),
    "bits-bool": lambda: (bits, sample(torch.bool, 19), sample(torch.bool, 3, 1)),
    "powers": lambda: (powers, special()),
    "integer-powers": lambda: (lambda x: (x**2, x**3, x**0.5), torch.arange(11)),
    "reductions": lambda: (reductions, r(3, 37, 70) / 8),
    "reductions-with-nan": lambda: (reductions, special()[1:].view(3, 4, 3)),
    "reductions-u8": lambda: (reductions, sample(torch.uint8, 3, 5, 43)),
    "reductions-bool": lambda: (reductions, sample(torch.bool, 2, 2, 9)),
    "any-and-all": lambda: (
        lambda x: (x.any(), x.any(1), x.all(0), (x * 0).any(), x.any(dim=())),
        r(4, 300) > -2,
    ),
    "mean-and-var": lambda: (
        lambda x: (
            x.mean(),
            x.mean(0),
            x.var(-1),
            x.var((0, 1), correction=0),
            x.std(1, keepdim=True),
        ),
        r(5, 6, 70),
    ),
    "norms": lambda: (lambda x: (F.normalize(x, dim=-1), x.norm(), x.norm(1, 0)), r(5, 70)),
    "sum-with-dtype": lambda: (
        lambda x: (x.sum(dtype=torch.float64), x.sum(0, dtype=torch.int32)),
        r(7, 9) * 5,
    ),
    "scalars": lambda: (
        lambda x: (x.exp(), x.sum(), x.softmax(0), x.amax(-1), x.view(1, 1)),
        r(()),
    ),
    "empty": lambda: (
        lambda x: (x.exp(), x.sum(1), x.mean(1), x.softmax(1), x.T @ x, x @ x.T, x.view(0, 7)),
        r(3, 0),
    ),
    "softmax": lambda: (
        lambda x: [op(x, d) for op in (torch.softmax, torch.log_softmax) for d in (0, 1, 2)],
        r(3, 9, 70) * 9,
    ),
    "layer-norm": lambda: (
        randomised(
            nn.Sequential(
                nn.LayerNorm(33), nn.LayerNorm([5, 33]), nn.LayerNorm(33, elementwise_affine=False)
            )
        ),
        r(2, 5, 33),
    ),
    "layer-norm-large-mean": lambda: (
        nn.LayerNorm(4),
        torch.tensor([[0.0, 2, 4, 6], [7, 7, 7, 7]]) + 65536,
    ),
    "rms-norm": lambda: (randomised(nn.RMSNorm(40)), r(3, 40)),
    "batch-norm": lambda: (
        randomised(nn.Sequential(nn.BatchNorm2d(5), nn.BatchNorm2d(5, affine=False))),
        r(2, 5, 3, 9),
    ),
    "batch-statistics": lambda: (
        randomised(nn.BatchNorm1d(5, track_running_stats=False)),
        r(4, 5, 9),
    ),
    "views": lambda: (views, r(3, 4, 5)),
    "cat": lambda: (
        lambda x, y: (
            torch.cat([x, y, x], 1),
            torch.cat([x, x[:0], x.long()]),
            torch.stack([y, y * 2], -1),
        ),
        r(3, 9),
        r(3, 2),
    ),
    "placements": lambda: (placements, r(4, 5), r(4, 5)),
    **{
        f"scatters-{dtype}": lambda dtype=dtype: (
            scatters,
            sample(dtype, 4, 5, 6),
            torch.tensor([3, 0, 1]),
            torch.tensor([-1, 4, 2]),
        )
        for dtype in (torch.float32, torch.bfloat16, torch.int8)
    },
    "scatter-bool": lambda: (
        lambda x, i: x.index_put([i], x[:3], accumulate=True),
        torch.tensor([True, True, False, False]),
        torch.tensor([0, 0, 2]),
    ),
    "running-sums": lambda: (running_sums, r(3, 700)),
    "convolution": lambda: (nn.Conv2d(3, 5, 3, padding=1), r(2, 3, 6, 7)),
    "layouts": lambda: (lambda x: (x @ x.exp()).t(), r(5, 5)),
    "creation": lambda: (creation, r(5)),
    "embedding": lambda: (nn.Embedding(50, 21), torch.randint(0, 50, (3, 7), dtype=torch.int32)),
    "indexing": lambda: (indexing, r(4, 5, 6), torch.tensor([3, 0, 1]), torch.tensor([-1, 4, 2])),
    "gather": lambda: (
        lambda x, i: (x.gather(1, i), x.gather(-2, i[:, :4].clamp(max=3)), x.index_select(1, i[0])),
        r(4, 11),
        torch.randint(0, 11, (3, 19)),
    ),
    "products": lambda: (
        lambda x, y: (x @ y, x[0] @ y[0], x[0] @ y[0, :, 0], torch.einsum("bij,bjk->ki", x, y)),
        r(3, 7, 9),
        r(3, 9, 26),
    ),
    "products-f64": lambda: (nn.Linear(19, 23).double(), r(9, 19).double()),
    "products-of-integers": lambda: (
        torch.mm,
        sample(torch.int64, 5, 9),
        sample(torch.int64, 9, 11),
    ),
    "addmm": lambda: (
        Model(
            lambda m, x: (
                torch.addmm(m.nan, x, m.w, beta=0, alpha=-1.5),
                torch.addmm(m.column, x, m.w, beta=2),
                torch.addmm(m.column, x, m.w * NAN, alpha=0),
            ),
            w=r(4, 9),
            nan=torch.full((9,), NAN),
            column=r(9, 1),
        ),
        r(9, 4),
    ),
    "attention": lambda: (
        F.scaled_dot_product_attention,
        r(2, 3, 5, 8),
        r(2, 3, 7, 8),
        r(2, 3, 7, 4),
    ),
}
