"""Models for the tests of the tools that look inside a compilation."""

from pathlib import Path

import torch
from support import randomised
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.norm = nn.Linear(24, 24), nn.BatchNorm1d(24)

    def forward(self, x):
        y = self.fc(x)
        y = self.norm(y)
        return y.relu()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(24, 5)

    def forward(self, x):
        x = self.head(self.blocks(x))
        return x.softmax(-1)


def line_of(function, number):
    """As remarks and profiles spell it. The first line of the body is 1."""
    return f"{Path(function.__code__.co_filename).name}:{function.__code__.co_firstlineno + number}"


FC, NORM, RELU = (line_of(Block.forward, number) for number in (1, 2, 3))
HEAD, SOFTMAX = (line_of(Net.forward, number) for number in (1, 2))
BATCH = [{0: "batch"}]
# It ends a script, a string and a line, in each of the languages that names are written into.
HOSTILE = '</script><img src=x onerror="hit=1">\\"\n// -----\n$data é\x1b[2J<!--'
# PyTorch writes the names of modules and inputs into Python, so they cannot have quotes.
HOSTILE_NAME = "</script><img src=x onerror=hit=1> // ----- $data é\x1b[2J<!--"


def net():
    torch.manual_seed(0)
    return randomised(Net()), torch.randn(7, 24)


def hostile_net():
    """Such text is in its class, a submodule, an input, an assertion and a line of its Python."""

    def forward(self, inputs):
        y = next(self.children())(inputs[HOSTILE_NAME])  # </script><img src=x>
        torch._assert_async((y >= 0).all(), HOSTILE)
        return y

    model = type(HOSTILE, (nn.Module,), {"forward": forward})()
    model.add_module(HOSTILE_NAME, Block())
    return randomised(model), {HOSTILE_NAME: torch.randn(7, 24)}
