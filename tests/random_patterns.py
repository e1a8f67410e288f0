"""Small random graphs around the pattern of each rewrite.

Sizes come from a short list, so that they often coincide. Any intermediate may get a second user,
and any weight may be shared, be an input, or be a buffer that each call changes.
"""

import math
import random

import torch
import torch.nn.functional as F
from torch import nn

SIZES = (1, 2, 3, 3, 3, 4, 6)
ACTIVATIONS = (F.relu, F.gelu, F.silu, torch.tanh, F.hardswish, lambda x: x * 0.5)


class Pattern(nn.Module):
    """A body is run once to make its tensors. Later runs repeat its random choices."""

    def __init__(self, rewrite, seed):
        super().__init__()
        self.body, self.seed = getattr(Pattern, rewrite.replace("-", "_")), seed
        self.examples = []
        self(None)
        self.eval()

    def forward(self, inputs):
        run = _Run(self, inputs)
        result = self.body(run)
        for name in run.drifting:
            getattr(self, name).mul_(0.5)
        return result, run.extras

    @staticmethod
    def form_linear(run):
        x, results = run.rearranged(run.input(run.shape(1, 5))), []
        for _ in range(run.choice([1, 1, 2, 3])):
            y = run.product(x)
            for _ in range(run.choice([0, 1, 1, 2])):
                y = run.arithmetic(y, [torch.add])
            results.append(y)
        return results

    @staticmethod
    def merge_linears(run):
        x, head = run.input(run.shape(2, 3)), run.choice(SIZES)
        products = (run.product(x, head * run.choice([1, 2, 2])) for _ in range(run.randint(2, 4)))
        if run.chance(0.3):
            return list(products)
        activation = run.choice([lambda y: y, lambda y: y, F.relu])
        return [run.permuted(activation(y).unflatten(-1, (-1, head))) for y in products]

    @staticmethod
    def fold_batch_norm(run):
        x = run.input(run.shape(2, 5))
        if run.chance(0.3):
            x = run.rearranged(run.norm(x))
        x = run.convolution(x) if 2 < x.ndim < 6 and run.chance(0.5) else run.product(x)
        for _ in range(run.randint(1, 4)):
            x = run.choice([run.norm, run.norm, run.arithmetic, run.rearranged])(x)
        return run.product(x) if run.chance(0.3) else x

    @staticmethod
    def fuse_gemm_permute(run):
        x, columns = run.input(run.shape(2, 4)), math.prod(run.shape(1, 3))
        if run.chance(0.3):
            y = run.seen(x @ run.tensor([*x.shape[:-2], x.shape[-1], columns]).sin())
        else:
            y = run.product(x, columns)
        steps = [run.reshaped, run.choice(ACTIVATIONS), run.arithmetic, run.reshaped]
        for step in run.sample(steps, run.randint(1, 3)):
            y = run.seen(step(y))
        parts = y.chunk(2, -1) if run.chance(0.2) else [y]
        return [run.rearranged(run.permuted(run.reshaped(part))) for part in parts]

    @staticmethod
    def decompose_softmax(run):
        x = run.rearranged(run.input(run.shape(1, 4)))
        for _ in range(run.randint(1, 2)):
            x = run.seen(x * run.choice([1, 1, 64, 8192]))
            if run.chance(0.4):
                x = x.masked_fill(run.tensor(run.broadcastable(x)) > 0, -math.inf)
            op, axis = (
                run.choice([torch.softmax, torch.log_softmax]),
                run.randrange(-x.ndim, x.ndim),
            )
            run.extras.append(op(x, axis))
        return run.rearranged(op(x, axis))

    @staticmethod
    def remove_aliases(run):
        size = run.choice([2, 3])
        values = [run.input([size, size]), run.input([size, size])]
        values.append(run.buffer([size, size]))
        for _ in range(run.randint(4, 10)):
            x, y = run.choice(values), run.choice(values)
            values.append(run.choice(_ALIASES if run.chance(0.6) else _WRITES)(x, y))
        return run.sample(values, 3)


_ALIASES = (
    lambda x, y: torch.ops.aten.alias(x),
    lambda x, y: x.detach(),
    lambda x, y: x.clone(),
    lambda x, y: x.clone(),
    lambda x, y: x.t(),
    lambda x, y: x[:].view_as(x),
    lambda x, y: x.to(x.dtype, copy=True),
    lambda x, y: F.dropout(x, training=False),
    lambda x, y: x + y,
    lambda x, y: torch.cond(y[0, 0] > 0, _dense_clone, lambda x: _dense_clone(x.t()), (x,)),
)
_WRITES = (
    lambda x, y: x.neg_(),
    lambda x, y: x.copy_(y.clone()),
    lambda x, y: x.add_(y.clone()),
    lambda x, y: (x[0].zero_(), x)[1],
    lambda x, y: (x[:, 1:].copy_(y[:, :-1].clone()), y)[1],
    lambda x, y: x.index_fill_(0, (y[0, :1] > 0).long(), 2),
)


def _dense_clone(x):
    return x.clone(memory_format=torch.contiguous_format)


class _Run(random.Random):
    """One run of a body."""

    def __new__(cls, *_):
        return super().__new__(cls)

    def __init__(self, pattern, inputs):
        super().__init__(pattern.seed)
        self.pattern, self.inputs = pattern, inputs
        self.extras, self.drifting, self.made = [], [], []
        self.inputs_used = self.buffers_used = 0

    def chance(self, probability):
        return self.random() < probability

    def shape(self, least, most):
        return [self.choice(SIZES) for _ in range(self.randint(least, most))]

    def seen(self, x):
        if self.chance(0.08):
            self.extras.append(x)
        return x

    def input(self, shape):
        if self.inputs is None:
            self.pattern.examples.append(torch.randn(shape))
        self.inputs_used += 1
        return (self.inputs or [x.clone() for x in self.pattern.examples])[self.inputs_used - 1]

    def buffer(self, shape):
        self.buffers_used += 1
        name = f"buffer{self.buffers_used}"
        if self.inputs is None:
            self.pattern.register_buffer(name, torch.randn(shape))
        return getattr(self.pattern, name)

    def tensor(self, shape):
        alike = [tensor for tensor in self.made if list(tensor.shape) == list(shape)]
        if alike and self.chance(0.3):
            return self.choice(alike)
        if self.chance(0.1):
            self.made.append(self.input(shape))
        else:
            self.made.append(self.buffer(shape))
            self.drifting += [f"buffer{self.buffers_used}"] * self.chance(0.04)
        return self.made[-1]

    def permuted(self, x):
        return self.seen(x.permute(self.sample(range(x.ndim), x.ndim)))

    def reshaped(self, x):
        axis = self.randrange(x.ndim)
        if axis and self.chance(0.3):
            return self.seen(x.flatten(axis - 1, axis))
        factor = self.choice([n for n in range(1, 7) if x.shape[axis] % n == 0])
        return self.seen(x.unflatten(axis, (-1, factor)))

    def rearranged(self, x):
        return self.choice([self.permuted, self.reshaped, self.seen])(x)

    def broadcastable(self, x):
        kept = self.choice(
            [[], [x.ndim - 1], [x.ndim - 1], [1], [self.randrange(x.ndim)], range(9)]
        )
        shape = [extent if axis in kept else 1 for axis, extent in enumerate(x.shape)]
        while shape[:1] == [1] and self.chance(0.7):
            shape.pop(0)
        return (
            [self.choice([1, 2])] + [1] * (x.ndim - len(shape)) + shape
            if self.chance(0.05)
            else shape
        )

    def arithmetic(self, x, ops=(torch.add, torch.sub, torch.mul, torch.div)):
        op, other = self.choice(ops), self.tensor(self.broadcastable(x))
        if op is torch.div:
            return self.seen(x / (other * other + 0.5))
        operands = self.sample([x, other], 2)
        scaled = op is not torch.mul and self.chance(0.2)
        return self.seen(op(*operands, alpha=-1.5) if scaled else op(*operands))

    def product(self, x, columns=None):
        depth, columns = x.shape[-1], columns or self.choice(SIZES)
        form = self.randrange(5)
        if form < 2:
            bias = self.tensor([columns]) if form else None
            return self.seen(F.linear(x, self.tensor([columns, depth]), bias))
        weight = self.tensor([depth, columns]) if form < 4 else self.tensor([columns, depth]).t()
        if form == 2:
            return self.seen(x @ self.seen(weight))
        rows = x.reshape(-1, depth)
        addend = self.tensor(self.choice([[columns], [columns], [1, columns], [], [len(rows), 1]]))
        alpha, beta = self.choice([1, 1, 1, 0.5, 0]), self.choice([1, 1, 1, -2, 0])
        y = self.seen(torch.addmm(addend, rows, weight, alpha=alpha, beta=beta))
        return self.seen(y.view(*x.shape[:-1], columns))

    def convolution(self, x):
        groups = self.choice([n for n in (1, 1, 2, 3) if x.shape[1] % n == 0])
        inputs, outputs = x.shape[1] // groups, self.choice(SIZES)
        window, transposed = [self.choice([1, 3])] * (x.ndim - 2), self.chance(0.5)
        channels = [inputs * groups, outputs] if transposed else [outputs * groups, inputs]
        bias = self.tensor([outputs * groups]) if self.chance(0.5) else None
        op = getattr(F, f"conv{'_transpose' * transposed}{x.ndim - 2}d")
        return self.seen(
            op(x, self.tensor(channels + window), bias, 1, window[0] // 2, groups=groups)
        )

    def norm(self, x):
        if x.ndim < 2:
            return x
        mean, deviation, weight, bias = (self.tensor([x.shape[1]]) for _ in range(4))
        affine = (weight, bias) if self.chance(0.7) else ()
        return self.seen(F.batch_norm(x, mean, deviation * deviation + 0.3, *affine))
