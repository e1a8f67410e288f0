"""Seeded random programs over the supported operators, with awkward and dynamic sizes."""

import random

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 33)
MOST_ELEMENTS = 60_000


def _axis(rng, x):
    return rng.randrange(-x.ndim, x.ndim)


def _pointwise(rng, x, fixed):
    return rng.choice(
        [
            torch.relu,
            torch.tanh,
            torch.sigmoid,
            F.gelu,
            torch.abs,
            lambda t: t * 0.5 - 1,
            lambda t: (-t.abs()).exp(),
            lambda t: t.clamp(-1, 2),
            lambda t: t.double().cos().float(),
        ]
    )


def _permute(rng, x, fixed):
    order = rng.sample(range(x.ndim), x.ndim)
    return lambda t: t.permute(order)


def _merge(rng, x, fixed):
    axis = rng.randrange(x.ndim - 1)
    return lambda t: t.flatten(axis, axis + 1)


def _split(rng, x, fixed):
    axis = rng.choice(fixed)
    factor = rng.choice([n for n in range(1, 13) if x.shape[axis] % n == 0])
    return lambda t: t.unflatten(axis, (factor, x.shape[axis] // factor))


def _slice(rng, x, fixed):
    axis = rng.choice(fixed)
    cut = slice(rng.randrange(-x.shape[axis], x.shape[axis]), None, rng.choice([1, 1, 2]))
    return lambda t: t[(slice(None),) * axis + (cut,)]


def _select(rng, x, fixed):
    axis, position = _axis(rng, x), rng.choice([0, -1])
    return lambda t: t.select(axis, position)


def _expand(rng, x, fixed):
    axis, count = rng.randrange(x.ndim + 1), rng.choice([1, 2, 3])
    return lambda t: t.unsqueeze(axis).expand(*t.shape[:axis], count, *t.shape[axis:])


def _cat(rng, x, fixed):
    axis = _axis(rng, x)
    return lambda t: torch.cat([t, t.sin()], axis)


def _gather(rng, x, fixed):
    axis = rng.choice(fixed)
    index = torch.randint(0, x.shape[axis], (rng.choice(SIZES),))
    return lambda t: t.index_select(axis, index)


def _reduce(rng, x, fixed):
    axes = rng.sample(range(x.ndim), rng.randint(1, min(2, x.ndim)))
    op, keep = rng.choice([torch.mean, torch.amax, torch.amin]), rng.random() < 0.5
    if rng.random() < 0.5:
        return lambda t: t - op(t, axes, True)
    return lambda t: op(t, axes, keep)


def _softmax(rng, x, fixed):
    axis, op = _axis(rng, x), rng.choice([torch.softmax, torch.log_softmax])
    return lambda t: op(t, axis)


def _layer_norm(rng, x, fixed):
    axis = rng.choice(fixed)
    weight, bias = torch.randn(2, x.shape[axis])
    return lambda t: F.layer_norm(t.movedim(axis, -1), weight.shape, weight, bias, 0.1)


def _linear(rng, x, fixed):
    axis, features = rng.choice(fixed), rng.choice([*SIZES, 50, 96])
    weight = torch.randn(features, x.shape[axis]) / x.shape[axis] ** 0.5
    bias = torch.randn(features) if rng.random() < 0.7 else None
    if rng.random() < 0.2:
        return lambda t: weight @ t.movedim(axis, -1).unsqueeze(-1)
    return lambda t: F.linear(t.movedim(axis, -1), weight, bias)


def _gram(rng, x, fixed):
    return lambda t: (t @ t.tanh().transpose(-1, -2)) / t.shape[-1]


def _attention(rng, x, fixed):
    kind = rng.choice(["plain", "causal", "padding", "bias"])

    def attend(t):
        positions = torch.arange(t.shape[-2])
        masks = {"padding": positions[None] != 1, "bias": (positions[:, None] - positions) * 0.1}
        return F.scaled_dot_product_attention(
            t.tanh(), t.cos(), t, masks.get(kind), is_causal=kind == "causal"
        )

    return attend


STEPS = [
    *[_pointwise, _permute, _linear] * 3,
    *[_merge, _split, _reduce] * 2,
    *[_slice, _select, _expand, _cat, _gather, _softmax, _layer_norm, _gram, _attention],
]


class Program(torch.nn.Module):
    """`examples` holds inputs of different sizes along the dynamic axes."""

    def __init__(self, seed):
        super().__init__()
        rng = random.Random(seed)
        torch.manual_seed(seed)
        shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 3))]
        dynamic = [axis for axis in range(len(shape)) if rng.random() < 0.3]
        self.dynamic_shapes = ({axis: f"n{axis}" for axis in dynamic},)
        self.examples = [
            torch.randn([sizes[axis] if axis in dynamic else n for axis, n in enumerate(shape)])
            for sizes in ([11, 13, 19], [2, 20, 9], [37, 3, 8])
        ]
        self.steps = []
        histories = [[x] for x in self.examples]
        length = rng.randint(2, 9)
        for _ in range(100):
            if len(self.steps) < length:
                self._try_a_step(rng, histories)
        self.returned = sorted(
            {len(self.steps), rng.randint(0, 3 * length) % (len(self.steps) + 1)}
        )

    def _try_a_step(self, rng, histories):
        source = max(0, len(histories[0]) - rng.choice([1, 1, 1, 2]))
        x = histories[0][source]
        fixed = [a for a in range(x.ndim) if len({h[source].shape[a] for h in histories}) == 1]
        try:
            step = rng.choice(STEPS)(rng, x, fixed)
            results = [step(history[source]) for history in histories]
        except (IndexError, ValueError, RuntimeError):  # the step does not fit this shape
            return
        if any(y.numel() > MOST_ELEMENTS or y.ndim > 5 for y in results):
            return
        alike = [
            n
            for n in range(len(histories[0]))
            if all(h[n].shape == y.shape for h, y in zip(histories, results, strict=True))
        ]
        residual = rng.choice(alike) if alike and rng.random() < 0.4 else None
        self.steps.append((step, source, residual))
        for history, y in zip(histories, results, strict=True):
            history.append(y)

    def forward(self, x):
        values = [x]
        for step, source, residual in self.steps:
            y = step(values[source])
            values.append(y if residual is None else y + values[residual])
        return [values[n] for n in self.returned]
