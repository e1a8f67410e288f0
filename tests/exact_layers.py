"""Layers and inputs whose numbers bf16 and int8 both hold exactly, so that nothing may be lost.

For int8, that takes the fixture `exact_numbers`.
"""

import torch
from support import Model
from torch import nn


def whole_bytes(*shape, along=-1):
    """Each group that could share a scale has 127 in it."""
    numbers = torch.randint(-127, 128, shape).float()
    marked = numbers.movedim(along, 0)[::16]
    marked.copy_(torch.randint(2, marked.shape) * 254 - 127)
    return numbers


def exact(layer):
    """With another scale for each output channel."""
    shape = layer.weight.shape
    scales = 2.0 ** torch.randint(-17, -13, (shape[0], *[1] * (len(shape) - 1)))
    layer.weight.data = whole_bytes(*shape, along=1) * scales
    return layer.eval()


def in_four_bits(layer):
    """Each 32 input channels take all of 16 evenly spaced bytes. Some reach to 127."""
    outputs, channels, *window = layer.weight.shape
    groups = outputs, channels // 32, 1, *window
    codes, steps = torch.randint(16, (*groups[:2], 32, *window)), torch.randint(1, 17, groups)
    codes[:, :, 3], codes[:, :, 20] = 0, 15
    lows = 127 - 15 * steps - (torch.rand(groups) * (254 - 15 * steps)).long()
    lows[:, 0] = 127 - 15 * steps[:, 0]
    scales = 2.0 ** torch.randint(-17, -13, (outputs, *[1] * (len(window) + 1)))
    scales[::2] *= -1
    layer.weight.data = (codes * steps + lows).flatten(1, 2) * scales
    return layer.eval()


def rows(count, depth):
    return whole_bytes(count, depth) * 2.0 ** torch.randint(-3, 3, (count, 1))


def image(batch, channels, *sides):
    pixels = 2.0 ** torch.randint(-3, 3, (batch, 1, *sides))
    return whole_bytes(batch, channels, *sides, along=1) * pixels


def linear_and_convolution():
    parts = {"fc": exact(nn.Linear(200, 37)), "conv": exact(nn.Conv2d(20, 19, 3, padding=1))}
    return Model(lambda m, x, y: (m.fc(x), m.conv(y)), **parts), (rows(7, 200), image(1, 20, 5, 6))
