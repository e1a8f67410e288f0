"""Gives formulas for two operators of your own, whose NumPy code cannot be traced."""

import numpy as np
import torch

import stepwell
from stepwell.passes import Expr, KernelBuilder, Scalar, Tensor, formula, pointwise_formula


@torch.library.custom_op("example::softsign", mutates_args=())
def softsign(x: torch.Tensor, knee: float) -> torch.Tensor:
    return torch.from_numpy(x.numpy() / (np.abs(x.numpy()) + knee))


@torch.library.custom_op("example::manhattan", mutates_args=())
def manhattan(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.abs(x.numpy()[:, None] - y.numpy()).sum(-1))


softsign.register_fake(lambda x, knee: torch.empty_like(x))
manhattan.register_fake(lambda x, y: x.new_empty(x.shape[0], y.shape[0]))


@pointwise_formula("example::softsign")
def softsign_formula(x: Scalar, knee: float) -> Scalar:
    return x / (abs(x) + knee)


@formula("example::manhattan")
def manhattan_formula(b: KernelBuilder, x: Tensor, y: Tensor) -> Tensor:
    def distance(i: Expr, j: Expr) -> Scalar:
        return b.sum(x.shape[1:], lambda k: abs(x[i, k] - y[j, k]), x.dtype)

    return b.define(distance)


def model(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return softsign(manhattan(x, y), 20.0)


inputs = torch.randn(4, 24), torch.randn(9, 24)
f = stepwell.compile(model, inputs, dynamic_shapes=[{0: "rows"}, None])
print(f.stages["import"], f.stages["select-schedules"], f.verify(*inputs), sep="\n")
