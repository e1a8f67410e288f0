"""Seeded random convolutional networks, with awkward sizes and every kind of layer."""

import random

import torch
import torch.nn.functional as F
from support import randomised
from torch import nn

CHANNELS = 1, 3, 8, 11, 16, 24, 32, 37, 64


class Network(nn.Module):
    """Each step is tried on the example as it is drawn, and dropped if PyTorch refuses it."""

    def __init__(self, seed, steps=6):
        super().__init__()
        self.rng, self.layers, self.steps = random.Random(seed), nn.ModuleList(), []
        torch.manual_seed(seed)
        self.rank = self.rng.choice([1, 2, 2, 2, 2, 3])
        sides = {1: (9, 64, 151), 2: (1, 7, 16, 23, 30, 41), 3: (3, 6, 9)}[self.rank]
        self.example = torch.randn(
            self.rng.choice([1, 1, 2]), self.rng.choice(CHANNELS), *self.each(*sides)
        )
        kinds = [self.dense, self.plain, self.depthwise, self.pointwise] * 2 + [self.join] * 2
        kinds += [self.transposed, self.pool, self.norm, self.residual, self.move, self.gate]
        values = [self.example]
        while len(self.steps) < steps:
            try:
                step = self.rng.choice(kinds)(values)
                with torch.no_grad():
                    result = step(values)
            except (RuntimeError, ValueError):
                continue
            if 0 < result.numel() < 150_000:
                self.steps.append(step)
                values.append(result)
        self.outputs = sorted({steps, self.rng.choice([steps, self.rng.randint(1, steps)])})
        self.eval()

    def forward(self, x):
        values = [x]
        for step in self.steps:
            values.append(step(values))
        return [values[n] for n in self.outputs]

    def each(self, *choices):
        return tuple(self.rng.choice(choices) for _ in range(self.rank))

    def layer(self, layer):
        self.layers.append(randomised(layer))
        activation = self.rng.choice([torch.relu, F.relu6, F.gelu, F.silu, torch.clone])
        return lambda values: activation(layer(values[-1]))

    def convolution(self, values, outputs, window, kind="Conv", **options):
        kind = getattr(nn, f"{kind}{self.rank}d")
        return self.layer(kind(values[-1].shape[1], outputs, window, **options))

    def dense(self, values):
        padding = self.each(1, 1, 1, 0, 2)
        return self.convolution(values, self.rng.choice(CHANNELS[4:]), 3, padding=padding)

    def pointwise(self, values):
        return self.convolution(values, self.rng.choice(CHANNELS), 1)

    def plain(self, values, **options):
        groups = self.rng.choice([1, 1, 2, 4])
        options |= {"stride": self.each(1, 2, 3), "padding": self.each(0, 1, 3), "groups": groups}
        options["dilation"] = self.each(1, 1, 1, 2)
        outputs = groups * self.rng.choice(CHANNELS[:6])
        return self.convolution(values, outputs, self.each(1, 2, 3, 4, 6), **options)

    def transposed(self, values):
        return self.plain(values, kind="ConvTranspose", output_padding=self.each(0, 0, 1))

    def depthwise(self, values):
        channels = values[-1].shape[1]
        options = {"stride": self.each(1, 1, 2), "dilation": self.each(1, 1, 1, 2)}
        options |= {"padding": self.each(0, 1, 1, 3), "groups": channels}
        kind = self.rng.choice(["Conv", "Conv", "Conv", "ConvTranspose"])
        return self.convolution(values, channels, self.each(1, 3, 3, 7, 13), kind, **options)

    def pool(self, values):
        kind = getattr(nn, f"{self.rng.choice(['Max', 'Avg'])}Pool{self.rank}d")
        options = self.each(2, 3), self.each(1, 2), self.each(0, 1)
        return self.layer(kind(*options, ceil_mode=self.rng.random() < 0.3))

    def norm(self, values):
        channels = values[-1].shape[1]
        if self.rng.random() < 0.5 or values[-1][0, 0].numel() < 9:
            return self.layer(getattr(nn, f"BatchNorm{self.rank}d")(channels))
        return self.layer(nn.GroupNorm(self.rng.choice([1, 4]), channels, eps=0.01))

    def join(self, values):
        alike = [n for n, x in enumerate(values) if x.shape[2:] == values[-1].shape[2:]]
        parts = [len(values) - 1, *self.rng.choices(alike, k=self.rng.choice([1, 1, 2]))]
        self.rng.shuffle(parts)
        return lambda values: torch.cat([values[n] for n in parts], 1)

    def residual(self, values):
        other = self.rng.choice([n for n, x in enumerate(values) if x.shape == values[-1].shape])
        return lambda values: values[-1] + values[other]

    def gate(self, values):
        pixels = list(range(2, 2 + self.rank))
        return lambda values: values[-1] * values[-1].mean(pixels, keepdim=True).sigmoid()

    def move(self, values):
        move = self.rng.choice(
            [
                lambda x: F.pad(x, (0, 1, 2, -1)),
                lambda x: F.pad(x, (1, 1), value=0.5),
                lambda x: F.interpolate(x, scale_factor=2.0),
                lambda x: x[:, 1:],
                lambda x: x[:, :, 1:-1],
                lambda x: x.flip(2),
                lambda x: x.transpose(2, -1),
                lambda x: x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2),
                lambda x: x.softmax(1),
            ]
        )
        return lambda values: move(values[-1])
