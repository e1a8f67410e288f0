"""A module of your own, on any batch and picture size."""

import torch
from torch import nn

import stepwell

layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)
model = stepwell.accelerate(nn.Sequential(*layers).eval())

with torch.no_grad():
    for shape in [(1, 3, 32, 32), (8, 3, 48, 64)]:  # only the first call compiles
        print(model(torch.randn(shape)).shape)
